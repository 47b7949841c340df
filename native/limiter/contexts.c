/* Contexts, and what grows them. Their size can only be learnt afterwards, so one that takes the
 * container past its limit is undone. */
#include "books.h"
#include "compute.h"

/* By card: its primary context, once that has been charged. */
static _Atomic(CUcontext) primaries[MAX_CARDS];

CUresult current_context(unsigned *card, CUcontext *context) {
    *card = 0;
    *context = NULL;
    REAL(cuCtxGetCurrent)(context);
    /* The usual case, which saves each allocation a call. */
    if (books_has_context(0) && *context == primaries[0] && limits->card_count == 1)
        return CUDA_SUCCESS;
    TRY(card_of_current(card));
    /* A forked child has its parent's handle, and no context. */
    size_t free_bytes, total;
    if (books_has_context(*card) || REAL(cuMemGetInfo_v2)(&free_bytes, &total))
        return CUDA_SUCCESS;
    books_try(*card, PLAIN, 0);
    books_add_context(*card, *context, 0);
    /* Most likely a primary context that came back to life after a reset. */
    if (!primaries[*card])
        primaries[*card] = *context;
    return watcher_start(*card);
}

struct opening {
    unsigned card;
    int lock;
    uint64_t reserved;
};

/* One at a time, so that of many processes that start together, those that fit succeed. */
static CUresult begin_opening(CUdevice device, struct opening *opening) {
    TRY(card_of_device(device, &opening->card));
    TRY(watcher_start(opening->card));
    opening->lock = share_lock_start(opening->card);
    opening->reserved = usage->cards[opening->card].context_bytes;
    return CUDA_SUCCESS;
}

static CUresult opened(const struct opening *opening, CUresult result, CUcontext *context,
                       bool primary) {
    unsigned card = opening->card;
    if (result) {
        books_settle(card, PLAIN, opening->reserved, 0);
        return result;
    }
    uint64_t cost = books_add_context(card, *context, opening->reserved);
    if (cost && (!opening->reserved || cost < opening->reserved))
        usage->cards[card].context_bytes = cost;
    if (primary)
        primaries[card] = *context;
    if (books_within_limit(card, "a context"))
        return CUDA_SUCCESS;
    if (primary)
        cuDevicePrimaryCtxRelease_v2(device_of_card(card));
    else
        cuCtxDestroy_v2(*context);
    *context = NULL;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult end_opening(const struct opening *opening, CUresult result) {
    share_unlock_start(opening->lock);
    return result;
}

#define MAKE(context, primary, call)                                                               \
    end_opening(&opening, books_reserve(opening.card, PLAIN, opening.reserved)                     \
                              ? CUDA_ERROR_OUT_OF_MEMORY                                           \
                              : opened(&opening, call, context, primary))

#define OPEN(device, context, call)                                                                \
    struct opening opening;                                                                        \
    TRY(begin_opening(device, &opening));                                                          \
    return MAKE(context, false, call)

static bool primary_is_active(CUdevice device) {
    unsigned flags;
    int active = 0;
    REAL(cuDevicePrimaryCtxGetState)(device, &flags, &active);
    return active;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    struct opening opening;
    TRY(card_of_device(device, &opening.card));
    if (primaries[opening.card] && primary_is_active(device))
        return REAL(cuDevicePrimaryCtxRetain)(context, device);
    /* Another thread may be making it, and nothing may use it before it has been charged. */
    TRY(begin_opening(device, &opening));
    if (!primary_is_active(device))
        return MAKE(context, true, REAL(cuDevicePrimaryCtxRetain)(context, device));
    CUresult result = REAL(cuDevicePrimaryCtxRetain)(context, device);
    if (!result)
        primaries[opening.card] = *context;
    return end_opening(&opening, result);
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    OPEN(device, context, REAL(cuCtxCreate_v2)(context, flags, device));
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
                        unsigned flags, CUdevice device) {
    OPEN(device, context, REAL(cuCtxCreate_v3)(context, affinities, count, flags, device));
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device) {
    OPEN(device, context, REAL(cuCtxCreate_v4)(context, parameters, flags, device));
}

/* The lanes are held throughout, so that the watcher never touches a context that has gone. */
static CUresult close_primary(CUresult (*close)(CUdevice), CUdevice device) {
    unsigned card;
    if (!primary_is_active(device) || card_of_device(device, &card))
        return close(device);
    lanes_hold();
    CUresult result = close(device);
    bool gone = !primary_is_active(device);
    CUcontext context = gone ? atomic_exchange(&primaries[card], NULL) : NULL;
    lanes_release(context);
    if (gone)
        books_drop_context(card, context);
    return result;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return close_primary(REAL(cuDevicePrimaryCtxRelease), device);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    return close_primary(REAL(cuDevicePrimaryCtxRelease_v2), device);
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
    return close_primary(REAL(cuDevicePrimaryCtxReset), device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    return close_primary(REAL(cuDevicePrimaryCtxReset_v2), device);
}

static CUresult close_context(CUresult (*close)(CUcontext), CUcontext context) {
    unsigned card;
    if (!context)
        return close(context);
    CUresult unknown = card_of_context(context, &card);
    lanes_hold();
    CUresult result = close(context);
    lanes_release(result ? NULL : context);
    if (!result && !unknown)
        books_drop_context(card, context);
    return result;
}

CUresult cuCtxDestroy(CUcontext context) { return close_context(REAL(cuCtxDestroy), context); }
CUresult cuCtxDestroy_v2(CUcontext context) {
    return close_context(REAL(cuCtxDestroy_v2), context);
}

/* It may leave the context alive. Its blocks are then found again as unseen memory. */
CUresult cuCtxDetach(CUcontext context) { return close_context(REAL(cuCtxDetach), context); }

/* A green context retains its device's primary one, which it may thereby make or end. Holding that
 * across these two calls moves both moments into the wrappers above. */
CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc resources, CUdevice device,
                          unsigned flags) {
    CUcontext primary;
    TRY(cuDevicePrimaryCtxRetain(&primary, device));
    CUresult result = REAL(cuGreenCtxCreate)(green, resources, device, flags);
    cuDevicePrimaryCtxRelease_v2(device);
    return result;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
    unsigned card;
    CUcontext context = NULL, primary;
    bool held = !REAL(cuCtxFromGreenCtx)(&context, green) && !card_of_context(context, &card) &&
                !cuDevicePrimaryCtxRetain(&primary, device_of_card(card));
    lanes_hold();
    CUresult result = REAL(cuGreenCtxDestroy)(green);
    lanes_release(result ? NULL : context);
    if (held)
        cuDevicePrimaryCtxRelease_v2(device_of_card(card));
    return result;
}

static bool growth_fits(const char *what) {
    unsigned card;
    CUcontext context;
    return current_context(&card, &context) || books_within_limit(card, what);
}

static void remeasure_current(void) {
    unsigned card;
    if (!card_of_current(&card))
        books_measure(card, 0);
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    size_t old;
    bool grows = !REAL(cuCtxGetLimit)(&old, limit) && value > old;
    TRY(REAL(cuCtxSetLimit)(limit, value));
    if (!grows || growth_fits("a larger stack or heap"))
        return CUDA_SUCCESS;
    REAL(cuCtxSetLimit)(limit, old);
    remeasure_current();
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult loaded(CUresult result, CUmodule *module) {
    if (result || growth_fits("a module"))
        return result;
    REAL(cuModuleUnload)(*module);
    *module = NULL;
    remeasure_current();
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    return loaded(REAL(cuModuleLoad)(module, path), module);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return loaded(REAL(cuModuleLoadData)(module, image), module);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
    return loaded(REAL(cuModuleLoadDataEx)(module, image, count, options, values), module);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
    return loaded(REAL(cuModuleLoadFatBinary)(module, image), module);
}
