/* MIG's mode, profiles and GPU instances. A change is written to the table, so it outlasts the
 * process that made it, and every other sees it when it next counts the cards. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "nvml_handles.h"
#include "state.h"

#define ROW 256

/* Declares `card` and `layout`. */
#define WITH_LAYOUT(device, output)                                                                \
    WITH_GPU(device, output);                                                                      \
    if (!card.mig_mode || sim_is_private(&card))                                                   \
        return card.mig_mode ? NVML_ERROR_NO_PERMISSION : NVML_ERROR_NOT_SUPPORTED;                \
    struct sim_layout layout = sim_layout_of(&card)

/* Declares `gpu`, `id` and `partition` too. */
#define WITH_PARTITION(handle, output)                                                             \
    unsigned id = ((uintptr_t)handle - 1) % SIM_PARTITIONS;                                        \
    nvmlDevice_t gpu = NULL;                                                                       \
    sim_handle_at((unsigned)(((uintptr_t)handle - 1) / SIM_PARTITIONS), &gpu);                     \
    WITH_LAYOUT(gpu, output);                                                                      \
    const struct sim_partition *partition = &layout.partitions[id];                                \
    if (!partition->exists)                                                                        \
    return NVML_ERROR_INVALID_ARGUMENT

/* A profile's ID is not its constant, and a program must look it up. This goes both ways. */
static unsigned profile_id(unsigned kind) { return 100 - kind; }

static nvmlGpuInstance_t partition_handle(const struct sim_card *gpu, unsigned id) {
    return (nvmlGpuInstance_t)(uintptr_t)(gpu->minor * SIM_PARTITIONS + id + 1);
}

static const struct sim_profile *profile_of(const struct sim_layout *layout, unsigned kind) {
    return kind < SIM_KINDS && layout->profiles[kind].size ? &layout->profiles[kind] : NULL;
}

static unsigned mask_of(unsigned start, unsigned size) { return ((1U << size) - 1) << start; }

static bool instance_at(const struct sim_card *gpu, unsigned index, nvmlDevice_t *handle,
                        struct sim_card *card) {
    unsigned slot = SIM_MAX_CARDS + gpu->minor * SIM_MAX_INSTANCES + index;
    return !sim_handle_at(slot, handle) && sim_peek(*handle, card);
}

/* Takes the table's lock until `end`, and reads what others have changed. */
static int begin(void) {
    char path[PATH_MAX];
    int lock = sim_find_firmware("faults", path) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    flock(lock, LOCK_EX);
    sim_reload();
    return lock;
}

static nvmlReturn_t end(int lock, nvmlReturn_t result) {
    sim_reload();
    close(lock);
    return result;
}

/* Among a GPU's rows, leaves out those that begin with `drop`, and ends them with `add`. */
static nvmlReturn_t edit(const struct sim_card *gpu, const char *drop, const char *add) {
    char path[PATH_MAX], fresh[PATH_MAX + 8], line[1024];
    if (!sim_may_configure() || !sim_find_firmware("gsp_simulated.bin", path))
        return NVML_ERROR_NO_PERMISSION;
    snprintf(fresh, sizeof fresh, "%s.new", path);
    FILE *from = fopen(path, "re"), *to = from ? fopen(fresh, "we") : NULL;
    bool own = false;
    for (unsigned minor; to && fgets(line, sizeof line, from);) {
        if (sscanf(line, "%10u", &minor) == 1) {
            fputs(own ? add : "", to);
            own = minor == gpu->minor;
        }
        if (!own || !drop || strncmp(line, drop, strlen(drop)))
            fputs(line, to);
    }
    if (from)
        fclose(from);
    bool written = to && fputs(own ? add : "", to) >= 0;
    written &= to && !fclose(to);
    return written && !rename(fresh, path) ? NVML_SUCCESS : NVML_ERROR_NO_PERMISSION;
}

static bool has_partition(const struct sim_layout *layout, unsigned kind, bool any) {
    for (unsigned id = 0; id < SIM_PARTITIONS; id++)
        if (layout->partitions[id].exists && (any || layout->partitions[id].kind == kind))
            return true;
    return false;
}

/* An Ampere GPU changes its mode only at a reset. Later ones need only to be idle. */
static nvmlReturn_t set_mode(nvmlDevice_t device, unsigned mode, nvmlReturn_t *activation) {
    WITH_GPU(device, mode <= NVML_DEVICE_MIG_ENABLE ? activation : NULL);
    struct sim_layout layout = sim_layout_of(&card);
    unsigned current, pending, architecture;
    if ((found = nvmlDeviceGetMigMode(device, &current, &pending)) ||
        (found = nvmlDeviceGetArchitecture(device, &architecture)))
        return found;
    *activation = NVML_SUCCESS;
    if (mode == current)
        return edit(&card, "pending", "");
    if (sim_used(card.slot) || has_partition(&layout, 0, true))
        *activation = NVML_ERROR_IN_USE;
    else if (architecture == NVML_DEVICE_ARCH_AMPERE)
        *activation = NVML_ERROR_RESET_REQUIRED;
    if (*activation == NVML_ERROR_RESET_REQUIRED)
        return edit(&card, "pending", "pending\n");
    return edit(&card, *activation ? NULL : "mig", mode && !*activation ? "mig\n" : "");
}

nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t device, unsigned mode, nvmlReturn_t *activation) {
    int lock = begin();
    return end(lock, set_mode(device, mode, activation));
}

/* Of a profile that only the table's instances have, just the ID is simulated. */
nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t device, unsigned kind,
                                                 nvmlGpuInstanceProfileInfo_t *info) {
    WITH_LAYOUT(device, kind < SIM_KINDS ? info : NULL);
    const struct sim_profile *own = profile_of(&layout, kind);
    if (!own) {
        *info = (nvmlGpuInstanceProfileInfo_t){.id = profile_id(kind),
                                               .instanceCount = SIM_PARTITIONS};
        return has_partition(&layout, kind, false) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
    }
    const unsigned *engines = own->engines, count = (unsigned)__builtin_popcount(own->starts);
    *info = (nvmlGpuInstanceProfileInfo_t){profile_id(kind), 0,          own->slices, count,
                                           engines[0],       engines[1], engines[2],  engines[3],
                                           engines[4],       engines[5], own->mib};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned profile,
                                                           nvmlGpuInstancePlacement_t *placements,
                                                           unsigned *count) {
    WITH_LAYOUT(device, count);
    const struct sim_profile *own = profile_of(&layout, profile_id(profile));
    *count = 0;
    for (unsigned start = 0; own && start < SIM_MEMORY_SLICES; start++)
        if (own->starts >> start & 1 && ++*count && placements)
            placements[*count - 1] = (nvmlGpuInstancePlacement_t){start, own->size};
    return own ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned profile,
                                       nvmlGpuInstance_t *handles, unsigned *count) {
    WITH_LAYOUT(device, handles ? count : NULL);
    const struct sim_profile *own = profile_of(&layout, profile_id(profile));
    unsigned room = own ? (unsigned)__builtin_popcount(own->starts) : SIM_PARTITIONS;
    *count = 0;
    for (unsigned id = 0; id < SIM_PARTITIONS && *count < room; id++)
        if (layout.partitions[id].exists && layout.partitions[id].kind == profile_id(profile))
            handles[(*count)++] = partition_handle(&card, id);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned id,
                                          nvmlGpuInstance_t *handle) {
    WITH_LAYOUT(device, handle);
    if (id >= SIM_PARTITIONS || !layout.partitions[id].exists)
        return NVML_ERROR_NOT_FOUND;
    *handle = partition_handle(&card, id);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *info) {
    WITH_PARTITION(handle, info);
    *info = (nvmlGpuInstanceInfo_t){
        gpu, id, profile_id(partition->kind), {partition->start, partition->size}};
    return NVML_SUCCESS;
}

/* It takes the lowest free ID, so a program can't count on getting the same one twice. */
static nvmlReturn_t create_partition(nvmlDevice_t device, unsigned kind,
                                     const nvmlGpuInstancePlacement_t *place,
                                     nvmlGpuInstance_t *handle) {
    WITH_LAYOUT(device, place ? handle : NULL);
    const struct sim_profile *own = profile_of(&layout, kind);
    if (!own || place->size != own->size || place->start >= SIM_MEMORY_SLICES ||
        !(own->starts >> place->start & 1))
        return NVML_ERROR_INVALID_ARGUMENT;
    unsigned free = SIM_PARTITIONS, taken = 0;
    for (unsigned id = SIM_PARTITIONS; id--;) {
        const struct sim_partition *each = &layout.partitions[id];
        taken |= each->exists ? mask_of(each->start, each->size) : 0;
        free = each->exists ? free : id;
    }
    if (free == SIM_PARTITIONS || taken & mask_of(place->start, place->size))
        return NVML_ERROR_INSUFFICIENT_RESOURCES;
    char row[ROW];
    snprintf(row, sizeof row, "partition %u %u %u %u\n", free, kind, place->start, place->size);
    *handle = partition_handle(&card, free);
    return edit(&card, NULL, row);
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned profile,
                                                      const nvmlGpuInstancePlacement_t *place,
                                                      nvmlGpuInstance_t *handle) {
    int lock = begin();
    return end(lock, create_partition(device, profile_id(profile), place, handle));
}

/* A compute instance's handle is its MIG device's. `slices` 0 is any. */
static unsigned computes_in(const struct sim_card *gpu, unsigned id, unsigned slices,
                            nvmlComputeInstance_t *handles) {
    unsigned count = 0;
    for (unsigned index = 0; index < SIM_MAX_INSTANCES; index++) {
        nvmlDevice_t handle;
        struct sim_card card;
        if (instance_at(gpu, index, &handle, &card) && card.instance.gpu_instance == id &&
            (!slices || card.instance.compute_slices == slices))
            handles[count++] = (nvmlComputeInstance_t)handle;
    }
    return count;
}

static nvmlReturn_t destroy_partition(nvmlGpuInstance_t handle) {
    WITH_PARTITION(handle, handle);
    nvmlComputeInstance_t computes[SIM_MAX_INSTANCES];
    char row[ROW];
    snprintf(row, sizeof row, "partition %u ", id);
    return computes_in(&card, id, 0, computes) ? NVML_ERROR_IN_USE : edit(&card, row, "");
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle) {
    int lock = begin();
    return end(lock, destroy_partition(handle));
}

/* By NVML's COMPUTE_INSTANCE_PROFILE constants. */
static unsigned compute_slices(unsigned kind) {
    static const unsigned slices[] = {1, 2, 3, 4, 7, 8, 6};
    return kind < sizeof slices / sizeof *slices ? slices[kind] : 0;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t handle, unsigned kind,
                                                          unsigned engine_kind,
                                                          nvmlComputeInstanceProfileInfo_t *info) {
    WITH_PARTITION(handle, kind < NVML_COMPUTE_INSTANCE_PROFILE_COUNT && !engine_kind ? info : NULL);
    const struct sim_profile *own = profile_of(&layout, partition->kind);
    unsigned slices = compute_slices(kind), whole = own ? own->slices : SIM_MAX_INSTANCES;
    if (!slices || slices > whole)
        return NVML_ERROR_NOT_SUPPORTED;
    *info = (nvmlComputeInstanceProfileInfo_t){
        .id = profile_id(kind),
        .sliceCount = slices,
        .instanceCount = whole / slices,
        .multiprocessorCount = own ? own->engines[0] * slices / whole : 0};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t handle, unsigned profile,
                                                nvmlComputeInstance_t *handles, unsigned *count) {
    unsigned slices = compute_slices(profile_id(profile));
    WITH_PARTITION(handle, handles && slices ? count : NULL);
    *count = computes_in(&card, id, slices, handles);
    return NVML_SUCCESS;
}

/* Each has a UUID that no other had, although a real driver may give the same one again. */
static nvmlReturn_t create_compute(nvmlGpuInstance_t handle, unsigned slices,
                                   nvmlComputeInstance_t *compute) {
    WITH_PARTITION(handle, compute);
    const struct sim_profile *own = profile_of(&layout, partition->kind);
    if (!own || !slices || slices > own->slices)
        return NVML_ERROR_NOT_SUPPORTED;
    unsigned free = SIM_MAX_INSTANCES, taken = slices, ids = 0;
    for (unsigned index = SIM_MAX_INSTANCES; index--;) {
        nvmlDevice_t device;
        struct sim_card each;
        if (!instance_at(&card, index, &device, &each)) {
            free = index;
        } else if (each.instance.gpu_instance == id) {
            taken += each.instance.compute_slices;
            ids |= 1U << each.instance.compute_instance;
        }
    }
    if (free == SIM_MAX_INSTANCES || taken > own->slices)
        return NVML_ERROR_INSUFFICIENT_RESOURCES;
    char row[ROW], part[16] = "";
    const unsigned *has = own->engines;
    unsigned long long now = sim_now();
    if (slices < own->slices)
        snprintf(part, sizeof part, "%uc.", slices);
    snprintf(row, sizeof row,
             "instance %u %u %d %u %u %u %u %u %u %u %u %u %u MIG-%08x-0000-5000-%04llx-%012llx %s%s\n",
             free, id, __builtin_ctz(~ids), partition->kind, own->slices, slices,
             has[0] * slices / own->slices, has[1], has[2], has[3], has[4], has[5], own->mib,
             card.minor, now >> 48, now & 0xffffffffffff, part, own->name);
    if ((found = edit(&card, NULL, row)))
        return found;
    sim_reload();
    return instance_at(&card, free, (nvmlDevice_t *)compute, &card) ? NVML_SUCCESS
                                                                    : NVML_ERROR_UNKNOWN;
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned profile,
                                                  nvmlComputeInstance_t *compute) {
    int lock = begin();
    return end(lock, create_compute(handle, compute_slices(profile_id(profile)), compute));
}

static nvmlReturn_t destroy_compute(nvmlDevice_t device) {
    WITH_CARD(device, device);
    char row[ROW];
    snprintf(row, sizeof row, "instance %u ", card.instance.index);
    if (!card.is_instance)
        return NVML_ERROR_INVALID_ARGUMENT;
    return sim_used(card.slot) ? NVML_ERROR_IN_USE : edit(&card, row, "");
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t compute) {
    int lock = begin();
    return end(lock, destroy_compute((nvmlDevice_t)compute));
}
