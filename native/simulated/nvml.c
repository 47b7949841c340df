/* A libnvidia-ml.so.1 for simulated cards, compiled against NVIDIA's header. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#include "nvml_handles.h"
#include "state.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sim_machine machine;
static unsigned users;
/* Set by the first user alone. */
static bool has_no_card;
/* Holds the locks that say which cards are attached. */
static int attachments = -1;

/* A handle is the card's slot plus one, so it stays good when the table is read again. */
static nvmlDevice_t handle_of(const struct sim_card *card) {
    return (nvmlDevice_t)(uintptr_t)(card->slot + 1);
}

/* As with a real driver, a card can't be reset until each process that has had a handle to it has
 * shut NVML down. Needs the lock. */
static void attach(const struct sim_card *card) {
    char path[PATH_MAX];
    if (attachments < 0 && sim_find_firmware("faults", path))
        attachments = open(path, O_RDONLY | O_CLOEXEC);
    struct flock byte = {.l_type = F_RDLCK, .l_start = card->minor, .l_len = 1};
    if (attachments >= 0)
        fcntl(attachments, F_OFD_SETLK, &byte);
}

void sim_reload(void) {
    pthread_mutex_lock(&lock);
    sim_load(&machine);
    pthread_mutex_unlock(&lock);
}

static nvmlReturn_t find(nvmlDevice_t handle, const void *output, struct sim_card *card) {
    pthread_mutex_lock(&lock);
    nvmlReturn_t result = users ? NVML_ERROR_INVALID_ARGUMENT : NVML_ERROR_UNINITIALIZED;
    for (unsigned i = 0; users && output && i < machine.count; i++) {
        if (handle_of(&machine.cards[i]) == handle) {
            *card = machine.cards[i];
            result = card->state == SIM_LOST ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
        }
    }
    pthread_mutex_unlock(&lock);
    return result;
}

bool sim_peek(nvmlDevice_t handle, struct sim_card *card) {
    nvmlReturn_t result = find(handle, card, card);
    return result == NVML_SUCCESS || result == NVML_ERROR_GPU_IS_LOST;
}

nvmlReturn_t sim_card_of(nvmlDevice_t handle, const void *output, struct sim_card *card) {
    nvmlReturn_t result;
    while ((result = find(handle, output, card)) == NVML_SUCCESS && card->faults.hung) {
        usleep(100000);
        sim_reload();
    }
    return result;
}

nvmlReturn_t sim_refusal(const struct sim_card *card, const char *call) {
    nvmlReturn_t result = NVML_SUCCESS;
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; i < machine.refusal_count; i++) {
        const struct sim_refusal *each = &machine.refusals[i];
        size_t length = strlen(each->call);
        if (each->minor == card->minor && strncmp(each->call, call, length) == 0 &&
            (!call[length] || call[length] == '_'))
            result = (nvmlReturn_t)each->error;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

static nvmlReturn_t give_handle(nvmlDevice_t handle, nvmlDevice_t *device) {
    WITH_CARD(handle, device);
    pthread_mutex_lock(&lock);
    attach(&card);
    pthread_mutex_unlock(&lock);
    *device = handle;
    return NVML_SUCCESS;
}

bool sim_has_cgroup_limits(void) {
    pthread_mutex_lock(&lock);
    bool has = machine.cgroup_limits;
    pthread_mutex_unlock(&lock);
    return has;
}

bool sim_is_private(const struct sim_card *card) {
    pthread_mutex_lock(&lock);
    bool may_monitor = machine.may_monitor;
    pthread_mutex_unlock(&lock);
    return card->mig_mode && !card->is_instance && !may_monitor;
}

bool sim_may_configure(void) {
    pthread_mutex_lock(&lock);
    bool may = machine.may_configure;
    pthread_mutex_unlock(&lock);
    return may;
}

struct sim_layout sim_layout_of(const struct sim_card *gpu) {
    struct sim_layout layout = {0};
    pthread_mutex_lock(&lock);
    if (gpu->minor < SIM_MIG_GPUS)
        layout = machine.layouts[gpu->minor];
    pthread_mutex_unlock(&lock);
    return layout;
}

nvmlReturn_t sim_handle_at(unsigned slot, nvmlDevice_t *handle) {
    nvmlReturn_t result = give_handle(handle_of(&(struct sim_card){.slot = slot}), handle);
    return result == NVML_ERROR_INVALID_ARGUMENT ? NVML_ERROR_NOT_FOUND : result;
}

unsigned sim_slots_of(const struct sim_card *card, unsigned slots[1 + SIM_MAX_INSTANCES]) {
    unsigned count = 0;
    pthread_mutex_lock(&lock);
    for (const struct sim_card *each = machine.cards; each < machine.cards + machine.count; each++)
        if (count <= SIM_MAX_INSTANCES &&
            (card->is_instance ? each->slot == card->slot : each->minor == card->minor))
            slots[count++] = each->slot;
    pthread_mutex_unlock(&lock);
    return count;
}

static uint64_t used_of(const struct sim_card *card) {
    unsigned slots[1 + SIM_MAX_INSTANCES];
    uint64_t used = 0;
    for (unsigned count = sim_slots_of(card, slots); count--;)
        used += sim_used(slots[count]);
    return used;
}

/* NVML counts and numbers GPUs, and not their instances. Needs the lock. */
static const struct sim_card *gpu_at(unsigned index) {
    for (unsigned i = 0; !has_no_card && i < machine.count; i++)
        if (!machine.cards[i].is_instance && !index--)
            return &machine.cards[i];
    return NULL;
}

nvmlReturn_t sim_index_of(const struct sim_card *gpu, unsigned *index) {
    const struct sim_card *each;
    pthread_mutex_lock(&lock);
    for (*index = 0; (each = gpu_at(*index)) && each->minor != gpu->minor;)
        ++*index;
    pthread_mutex_unlock(&lock);
    return each ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

static nvmlReturn_t copy_text(const char *text, char *output, unsigned length) {
    if (!output)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (strlen(text) >= length)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(output, text);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    pthread_mutex_lock(&lock);
    bool loaded = sim_load(&machine);
    if (!users)
        has_no_card = machine.all_or_none && flags & NVML_INIT_FLAG_NO_ATTACH;
    users += loaded;
    for (unsigned i = 0; loaded && !(flags & NVML_INIT_FLAG_NO_ATTACH) && i < machine.count; i++)
        attach(&machine.cards[i]);
    pthread_mutex_unlock(&lock);
    return loaded ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    pthread_mutex_lock(&lock);
    bool was_open = users > 0;
    users -= was_open;
    if (!users && attachments >= 0) {
        close(attachments);
        attachments = -1;
    }
    pthread_mutex_unlock(&lock);
    return was_open ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
}

const char *nvmlErrorString(nvmlReturn_t result) {
    switch (result) {
    case NVML_SUCCESS:
        return "Success";
    case NVML_ERROR_DRIVER_NOT_LOADED:
        return "Driver Not Loaded";
    case NVML_ERROR_NOT_SUPPORTED:
        return "Not Supported";
    case NVML_ERROR_NO_PERMISSION:
        return "Insufficient Permissions";
    case NVML_ERROR_GPU_IS_LOST:
        return "GPU is lost";
    default:
        return "Unknown Error";
    }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    pthread_mutex_lock(&lock);
    nvmlReturn_t result =
        users ? copy_text(machine.driver_version, version, length) : NVML_ERROR_UNINITIALIZED;
    pthread_mutex_unlock(&lock);
    return result;
}

/* Reads the table again, so that a running program sees a card fail or recover. */
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    nvmlReturn_t result = NVML_SUCCESS;
    pthread_mutex_lock(&lock);
    if (!users)
        result = NVML_ERROR_UNINITIALIZED;
    else if (!count)
        result = NVML_ERROR_INVALID_ARGUMENT;
    else if (!sim_load(&machine))
        result = NVML_ERROR_DRIVER_NOT_LOADED;
    else
        for (*count = 0; gpu_at(*count);)
            ++*count;
    pthread_mutex_unlock(&lock);
    return result;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    pthread_mutex_lock(&lock);
    const struct sim_card *gpu = gpu_at(index);
    nvmlDevice_t handle = gpu ? handle_of(gpu) : NULL;
    pthread_mutex_unlock(&lock);
    return give_handle(handle, device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    nvmlDevice_t handle = NULL;
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; uuid && !has_no_card && i < machine.count; i++)
        if (strcmp(machine.cards[i].uuid, uuid) == 0)
            handle = handle_of(&machine.cards[i]);
    pthread_mutex_unlock(&lock);
    if (!handle)
        return NVML_ERROR_NOT_FOUND;
    return give_handle(handle, device);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    WITH_CARD(device, uuid);
    return copy_text(card.uuid, uuid, length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    WITH_CARD(device, name);
    return copy_text(card.model, name, length);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor_number) {
    WITH_GPU(device, minor_number);
    *minor_number = card.minor;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    WITH_GPU(device, pci);
    *pci = (nvmlPciInfo_t){.domain = card.domain, .bus = card.bus, .device = card.device};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, card.domain, card.bus,
             card.device);
    return NVML_SUCCESS;
}

/* Version 1 counts what the driver keeps as used. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    WITH_CARD(device, memory);
    if (sim_is_private(&card))
        return NVML_ERROR_NO_PERMISSION;
    uint64_t used = used_of(&card);
    memory->free = card.usable_mib * MIB - used;
    memory->used = card.reserved_mib * MIB + used;
    memory->total = memory->free + memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    WITH_CARD(device, memory);
    if (sim_is_private(&card))
        return NVML_ERROR_NO_PERMISSION;
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    memory->used = used_of(&card);
    memory->free = card.usable_mib * MIB - memory->used;
    memory->reserved = card.reserved_mib * MIB;
    memory->total = card.usable_mib * MIB + memory->reserved;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected,
                                       unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    WITH_WHOLE_GPU(device, corrected && uncorrected && pending ? failed : NULL);
    *corrected = 0;
    *pending = card.faults.remap_pending;
    *failed = card.state == SIM_FAULTY;
    *uncorrected = *pending + *failed;
    return NVML_SUCCESS;
}
