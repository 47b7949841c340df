/* Stream-ordered memory. A pool keeps what is freed, so it is the pool that is charged, for as
 * much as the driver says that it holds. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "books.h"
#include "compute.h"

#define WORTH_A_WAIT (32 * MIB)
/* A pool grows by multiples of this. */
#define STEP (32 * MIB)
#define MANY ((CUstream)UINTPTR_MAX)

struct pool {
    /* NULL for a card's pool of graph memory, and once it has been destroyed. */
    CUmemoryPool handle;
    unsigned card;
    enum kind kind;
    bool for_graphs;
    uint64_t charged, used;
    /* The stream of its frees since the last wait for the card; MANY if there were several. */
    CUstream freed_on;
    struct pool *next;
};

/* Held across the driver's calls, so that a pool's size changes for one reason at a time. Making
 * room for a pool measures the process, which comes back here. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct pool *pools;
/* Keeps the lock off the path of programs that have no use for pools. */
static _Atomic bool any_charged;

void pools_forget(void) {
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pools = NULL;
    any_charged = false;
}

static struct pool *add(CUmemoryPool handle, unsigned card, enum kind kind) {
    struct pool *pool = malloc(sizeof *pool);
    if (pool) {
        *pool = (struct pool){handle, card, kind, .for_graphs = !handle, .next = pools};
        pools = pool;
    }
    return pool;
}

static struct pool *find(CUmemoryPool handle) {
    struct pool *pool = pools;
    while (pool && (!handle || pool->handle != handle))
        pool = pool->next;
    return pool;
}

static uint64_t size_of(const struct pool *pool) {
    cuuint64_t bytes = 0;
    if (pool->card == MAX_CARDS)
        return 0;
    if (!pool->handle && !pool->for_graphs)
        return pool->used ? pool->charged : 0;
    CUstreamCaptureMode mode = captures ? relax() : CU_STREAM_CAPTURE_MODE_RELAXED;
    if (pool->for_graphs)
        REAL(cuDeviceGetGraphMemAttribute)(device_of_card(pool->card),
                                           CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes);
    else
        REAL(cuMemPoolGetAttribute)(pool->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
    if (mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        unrelax(mode);
    return most(bytes, pool->used);
}

/* Closes a reservation, with the pool's true size. */
static void settle(struct pool *pool, uint64_t reserved, uint64_t size) {
    books_settle(pool->card, pool->kind, pool->charged + reserved, size);
    pool->charged = size;
    if (size && !any_charged)
        any_charged = true;
}

static void refresh(struct pool *pool) {
    uint64_t size = size_of(pool);
    if (size != pool->charged && books_try(pool->card, pool->kind, 0))
        settle(pool, 0, size);
}

void pools_refresh(void) {
    if (!any_charged)
        return;
    HOLD(lock);
    bool any = false;
    for (struct pool **link = &pools, *pool; (pool = *link);) {
        if (pool->charged)
            refresh(pool);
        any |= pool->charged > 0;
        if (pool->handle || pool->for_graphs || pool->used) {
            link = &pool->next;
        } else {
            *link = pool->next;
            free(pool);
        }
    }
    any_charged = any;
}

/* True if a pool still holds much more than is in use. */
static bool trim(unsigned card, bool waited) {
    bool slack = false;
    HOLD(lock);
    CUstreamCaptureMode mode = relax();
    for (struct pool *pool = pools; pool; pool = pool->next) {
        if (pool->card != card || !pool->charged)
            continue;
        if (pool->for_graphs)
            REAL(cuDeviceGraphMemTrim)(device_of_card(card));
        else if (pool->handle)
            REAL(cuMemPoolTrimTo)(pool->handle, 0);
        refresh(pool);
        if (waited || !pool->charged)
            pool->freed_on = NULL;
        slack |= pool->charged >= pool->used + WORTH_A_WAIT;
    }
    unrelax(mode);
    return slack;
}

/* A block that was freed on a stream can't be trimmed until something has waited for that. */
void pools_trim(unsigned card) {
    unsigned current;
    if (trim(card, false) && !card_of_current(&current) && current == card &&
        captures_wait_for_context())
        trim(card, true);
}

/* Reserves what the pool must grow by in order to hold `bytes`. */
static bool reserve(struct pool *pool, uint64_t bytes, bool insist, uint64_t *reserved) {
    if (bytes > pool->charged && !insist)
        books_prepare(pool->card, round_up(bytes - pool->charged, STEP));
    *reserved = round_up(excess(bytes, pool->charged), STEP);
    return (insist ? books_insist : books_try)(pool->card, pool->kind, *reserved);
}

/* A pool may grow by more than was reserved, because its free room is in pieces. */
static bool settle_growth(struct pool *pool, uint64_t reserved, bool insist) {
    settle(pool, reserved, size_of(pool));
    return share_held(pool->card) <= limits->cards[pool->card].memory_bytes ||
           (insist && books_within_limit(pool->card, "a pool's growth"));
}

/* Makes `attempt`, a call that reads `insist`, at most twice. What one that failed has made a
 * pool take is given back, with the lock free, since that may wait for the card. */
#define TWICE(card, attempt)                                                                       \
    for (bool insist = false;; insist = true) {                                                    \
        CUresult result = attempt;                                                                 \
        if (result == CUDA_ERROR_OUT_OF_MEMORY && card < MAX_CARDS)                                \
            pools_trim(card);                                                                      \
        if (result != CUDA_ERROR_OUT_OF_MEMORY || insist)                                          \
            return result;                                                                         \
    }

/* `card` is MAX_CARDS unless the caller knows it. */
static struct pool *pool_of(CUmemoryPool handle, unsigned card) {
    struct pool *known = find(handle);
    int count = (int)limits->card_count;
    if (known)
        return known;
    REAL(cuDeviceGetCount)(&count);
    for (CUdevice device = 0; card == MAX_CARDS && device < count; device++) {
        CUmemoryPool own;
        if (!REAL(cuDeviceGetDefaultMemPool)(&own, device) && own == handle &&
            card_of_device(device, &card))
            return NULL;
    }
    return add(handle, card, PLAIN);
}

struct request {
    CUdeviceptr *address;
    size_t bytes;
    CUmemoryPool pool;
    /* The driver's twins are both reached through one call, by naming the stream. */
    CUstream stream;
    /* The program left the choice of the pool to the driver. */
    bool unnamed;
    unsigned card;
};

static CUresult ask_driver(const struct request *it) {
    return it->unnamed
               ? REAL(cuMemAllocAsync)(it->address, it->bytes, it->stream)
               : REAL(cuMemAllocFromPoolAsync)(it->address, it->bytes, it->pool, it->stream);
}

static CUresult allocate_once(struct request *request, bool insist) {
    uint64_t reserved, bytes = request->bytes;
    CUdeviceptr *address = request->address;
    CUstream stream = request->stream;
    HOLD(lock);
    struct pool *pool = pool_of(request->pool, request->card);
    if (!pool)
        return CUDA_ERROR_NOT_PERMITTED;
    if ((request->card = pool->card) == MAX_CARDS)
        return ask_driver(request);
    /* The driver may grow the pool rather than reuse what another stream has freed. */
    bool doubtful = !insist && pool->freed_on && pool->freed_on != stream;
    if (!reserve(pool, (doubtful ? pool->charged : pool->used) + least(bytes, 1ULL << 62), insist,
                 &reserved))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = ask_driver(request);
    pool->used += result ? 0 : bytes;
    if (!settle_growth(pool, reserved, insist && !result) && !result) {
        REAL(cuMemFreeAsync)(*address, stream);
        *address = 0;
        pool->used -= bytes;
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (!result && books_try(pool->card, POOLED, 0))
        books_enter(ADDRESSES, (struct block){*address, bytes, (uintptr_t)pool,
                                              (uint16_t)pool->card, POOLED, 0});
    return result;
}

static CUresult allocate(struct request request) {
    TWICE(request.card, allocate_once(&request, insist));
}

/* In a capture these only add a node, which graphs.c finds later. */
TWINS(cuMemAllocFromPoolAsync,
      (CUdeviceptr * address, size_t bytes, CUmemoryPool pool, CUstream stream), {
          if (!pool || !bytes || (captures && is_capturing(STREAM(stream))))
              return real(address, bytes, pool, stream);
          TRY(share_join());
          return allocate((struct request){address, bytes, pool, STREAM(stream), false, MAX_CARDS});
      })

TWINS(cuMemAllocAsync, (CUdeviceptr * address, size_t bytes, CUstream stream), {
    unsigned card;
    CUcontext context;
    CUmemoryPool pool;
    if (!bytes || (captures && is_capturing(STREAM(stream))))
        return real(address, bytes, stream);
    TRY(card_of_stream(STREAM(stream), &card, &context));
    if (!REAL(cuDeviceGetMemPool)(&pool, device_of_card(card)))
        return allocate((struct request){address, bytes, pool, STREAM(stream), true, card});
    /* With no pool to charge, the block is. */
    struct block block;
    TRY(blocks_reserve(&block, card, context, PLAIN, bytes));
    return blocks_conclude(real(address, bytes, stream), ADDRESSES, block, address);
})

void pools_freed(const struct block *block, CUstream stream) {
    HOLD(lock);
    struct pool *pool = (struct pool *)(uintptr_t)block->owner;
    pool->used -= block->bytes;
    if (stream)
        pool->freed_on = !pool->freed_on || pool->freed_on == stream ? stream : MANY;
    if (!pool->handle)
        refresh(pool);
}

static CUresult fit_graph_once(unsigned card, uint64_t bytes, CUgraphExec graph, CUstream upload,
                               bool insist) {
    uint64_t reserved;
    HOLD(lock);
    struct pool *pool = pools;
    while (pool && !(pool->for_graphs && pool->card == card))
        pool = pool->next;
    if ((!pool && !(pool = add(NULL, card, PLAIN))) || !reserve(pool, bytes, insist, &reserved))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = REAL(cuGraphUpload)(graph, upload);
    /* A graph that has its memory already is never refused. */
    bool grew = size_of(pool) > pool->charged;
    bool fits = settle_growth(pool, reserved, insist && grew && !result);
    bool refused = result ? result == CUDA_ERROR_OUT_OF_MEMORY : grew && !fits;
    return refused ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult pools_fit_graph(unsigned card, uint64_t bytes, CUgraphExec graph, CUstream upload) {
    TWICE(card, fit_graph_once(card, bytes, graph, upload, insist))
}

static CUresult note(CUmemoryPool handle, const CUmemLocation *location, CUmemAllocationType type) {
    unsigned card;
    bool managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;
    TRY(card_of_location(location, &card));
    if (managed && card == MAX_CARDS && card_of_current(&card))
        card = 0;
    HOLD(lock);
    bool known = find(handle) || add(handle, card, managed ? MANAGED : PLAIN);
    return known ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    TRY(share_join());
    TRY(REAL(cuMemPoolCreate)(pool, properties));
    CUresult result = note(*pool, &properties->location, properties->allocType);
    if (result)
        REAL(cuMemPoolDestroy)(*pool);
    return result;
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location,
                                CUmemAllocationType type) {
    TRY(share_join());
    TRY(REAL(cuMemGetDefaultMemPool)(pool, location, type));
    return note(*pool, location, type);
}

CUresult cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    TRY(share_join());
    TRY(REAL(cuMemGetMemPool)(pool, location, type));
    return note(*pool, location, type);
}

/* Blocks that are still in use outlive their pool, and keep it charged. */
CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    HOLD(lock);
    TRY(REAL(cuMemPoolDestroy)(handle));
    struct pool *pool = find(handle);
    if (pool) {
        pool->handle = NULL;
        refresh(pool);
        any_charged = true;
    }
    return CUDA_SUCCESS;
}

static CUresult refreshed(CUresult result) {
    pools_refresh();
    return result;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
    return refreshed(REAL(cuMemPoolTrimTo)(pool, keep));
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    return refreshed(REAL(cuDeviceGraphMemTrim)(device));
}
