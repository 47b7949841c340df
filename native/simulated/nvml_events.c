/* Xids, as events. An event set hears of those that come after a card was registered with it. */
#define _GNU_SOURCE
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "nvml_handles.h"
#include "state.h"

#define XID_REMAP_FAILED 64
#define XID_OFF_THE_BUS 79

struct heard {
    nvmlDevice_t device;
    unsigned xid_count;
    enum sim_health state;
};

struct nvmlEventSet_st {
    pthread_mutex_t lock;
    int changes;
    struct heard cards[SIM_MAX_CARDS];
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    char path[PATH_MAX];
    if (!set)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (!sim_find_firmware("gsp_simulated.bin", path))
        return NVML_ERROR_DRIVER_NOT_LOADED;
    if (!(*set = calloc(1, sizeof **set)))
        return NVML_ERROR_MEMORY;
    pthread_mutex_init(&(*set)->lock, NULL);
    /* Without inotify, each wait still reads the files once. */
    (*set)->changes = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    inotify_add_watch((*set)->changes, dirname(path), IN_MODIFY | IN_MOVED_TO);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
    if (!set)
        return NVML_ERROR_INVALID_ARGUMENT;
    close(set->changes);
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
    WITH_GPU(device, types);
    *types = nvmlEventTypeXidCriticalError;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
    WITH_GPU(device, set);
    if (types != nvmlEventTypeXidCriticalError)
        return NVML_ERROR_NOT_SUPPORTED;
    pthread_mutex_lock(&set->lock);
    set->cards[card.minor] = (struct heard){device, card.faults.xid_count, card.state};
    pthread_mutex_unlock(&set->lock);
    return NVML_SUCCESS;
}

/* The next Xid that this set has not heard of, or 0. A card that fails says so, as real ones do. */
static struct sim_xid next_xid(struct heard *heard) {
    struct sim_card card;
    struct sim_xid xid = {0, SIM_NO_INSTANCE, SIM_NO_INSTANCE};
    if (!heard->device || !sim_peek(heard->device, &card))
        return xid;
    if (heard->xid_count + SIM_KEPT_XIDS < card.faults.xid_count)
        heard->xid_count = card.faults.xid_count - SIM_KEPT_XIDS;
    if (heard->xid_count < card.faults.xid_count)
        return card.faults.xids[heard->xid_count++ % SIM_KEPT_XIDS];
    bool changed = heard->state != card.state;
    heard->xid_count = card.faults.xid_count;
    heard->state = card.state;
    if (changed && card.state != SIM_OK)
        xid.number = card.state == SIM_LOST ? XID_OFF_THE_BUS : XID_REMAP_FAILED;
    return xid;
}

static bool take(nvmlEventSet_t set, nvmlEventData_t *data) {
    struct sim_xid xid = {0};
    pthread_mutex_lock(&set->lock);
    for (unsigned i = 0; i < SIM_MAX_CARDS && !xid.number; i++)
        if ((xid = next_xid(&set->cards[i])).number)
            *data = (nvmlEventData_t){set->cards[i].device, nvmlEventTypeXidCriticalError,
                                      xid.number, xid.gpu_instance, xid.compute_instance};
    pthread_mutex_unlock(&set->lock);
    return xid.number;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned timeout_ms) {
    if (!set || !data)
        return NVML_ERROR_INVALID_ARGUMENT;
    uint64_t deadline = sim_now() + timeout_ms * 1000000ULL;
    while (!take(set, data)) {
        char news[4096];
        uint64_t now = sim_now();
        struct pollfd changes = {set->changes, POLLIN, 0};
        if (now >= deadline)
            return NVML_ERROR_TIMEOUT;
        poll(&changes, 1, (int)((deadline - now) / 1000000 + 1));
        if (read(set->changes, news, sizeof news) > 0 || set->changes < 0)
            sim_reload();
    }
    return NVML_SUCCESS;
}
