/* Ask NVML how much of a card this process holds.
 *
 * NVML names processes by their PIDs on the host, which a container can't know. So the process
 * signals: it allocates a few random sizes, and looks for the one entry that follows them all.
 * Comparing lists from before and after making a context would pick up another pod's process. */
#include <string.h>

#include "books.h"

#define ROUNDS 8
#define ROUNDS_TO_AGREE 2
#define MAX_PROCESSES 512

struct list {
    unsigned count;
    nvmlProcessInfo_t all[MAX_PROCESSES];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool started, failed;
static nvmlDevice_t handles[MAX_CARDS];
/* Too large for the stacks that some programs give their threads. */
static struct list before, during, suspects;

void probe_forget(void) {
    lock = FRESH_MUTEX;
    started = failed = false;
    memset(handles, 0, sizeof handles);
}

static bool read_list(unsigned card, struct list *list) {
    if (!started) {
        started = true;
        failed = REAL(nvmlInit_v2)();
    }
    if (failed || (!handles[card] &&
                   REAL(nvmlDeviceGetHandleByUUID)(limits->cards[card].name, &handles[card])))
        return false;
    list->count = MAX_PROCESSES;
    nvmlReturn_t result =
        REAL(nvmlDeviceGetComputeRunningProcesses_v3)(handles[card], &list->count, list->all);
    if (result == NVML_ERROR_FUNCTION_NOT_FOUND)
        result =
            REAL(nvmlDeviceGetComputeRunningProcesses_v2)(handles[card], &list->count, list->all);
    return result == NVML_SUCCESS;
}

static uint64_t bytes_of(const struct list *list, unsigned pid) {
    for (unsigned i = 0; i < list->count; i++)
        if (list->all[i].pid == pid && list->all[i].usedGpuMemory != ~0ULL)
            return list->all[i].usedGpuMemory;
    return 0;
}

/* Keeps the suspects whose memory rises when ours does. */
static bool signal_once(unsigned card, uint64_t bytes, bool afresh) {
    CUdeviceptr block;
    if (!read_list(card, &before) || REAL(cuMemAlloc_v2)(&block, bytes))
        return false;
    bool listed = read_list(card, &during);
    REAL(cuMemFree_v2)(block);
    if (afresh)
        suspects = before;
    unsigned kept = 0;
    for (unsigned i = 0; listed && i < suspects.count; i++) {
        unsigned pid = suspects.all[i].pid;
        uint64_t rise = excess(bytes_of(&during, pid), bytes_of(&before, pid));
        if (rise >= bytes && rise <= bytes + PAGE && (!kept || suspects.all[0].pid != pid))
            suspects.all[kept++] = suspects.all[i];
    }
    suspects.count = kept;
    return listed;
}

void probe_identify(unsigned card, CUcontext context) {
    HOLD(lock);
    if (usage->host_pids[own_slot] || REAL(cuCtxPushCurrent_v2)(context))
        return;
    CUstreamCaptureMode mode = relax();
    for (unsigned round = 0, agreed = 0; round < ROUNDS; round++) {
        if (!signal_once(card, 2 * PAGE * (1 + now_ns() / 64 % 8), agreed == 0))
            break;
        agreed = suspects.count ? agreed + 1 : 0;
        if (agreed >= ROUNDS_TO_AGREE && suspects.count == 1) {
            usage->host_pids[own_slot] = suspects.all[0].pid;
            break;
        }
    }
    unrelax(mode);
    if (!usage->host_pids[own_slot])
        say("NVML doesn't show this process, so each context is taken to hold %u MiB",
            (unsigned)(limits->context_bytes / MIB));
    REAL(cuCtxPopCurrent_v2)(&context);
}

static uint64_t beyond_books(unsigned card, const struct list *list) {
    uint64_t bytes = 0;
    for (unsigned slot = 0; slot < least(usage->slot_count, SLOTS); slot++) {
        unsigned pid = usage->host_pids[slot];
        if (pid && pid != usage->host_pids[own_slot])
            bytes += excess(bytes_of(list, pid), usage->cards[card].held_bytes[slot]);
    }
    return bytes;
}

bool probe_bytes(unsigned card, uint64_t *bytes, uint64_t *unpublished) {
    HOLD(lock);
    if (!usage->host_pids[own_slot] || !read_list(card, &during))
        return false;
    *bytes = bytes_of(&during, usage->host_pids[own_slot]);
    /* A block that was freed just after one reading is not in the next. */
    *unpublished = beyond_books(card, &during);
    if (*unpublished && read_list(card, &during))
        *unpublished = least(*unpublished, beyond_books(card, &during));
    return true;
}
