/* What this process holds on each card.
 *
 * Room is reserved before the driver is asked, and given back after the driver has freed it, so
 * the books are never below the truth. What the driver takes unasked (contexts, code, stacks,
 * padding) is measured: it is what NVML shows for the process beyond the books. */
#ifndef GPUALLOT_BOOKS_H
#define GPUALLOT_BOOKS_H

#include "share.h"
#include "table.h"

#define PAGE (2 * MIB)

/* NVML doesn't put managed memory down to a process. A pool pays for its own blocks. */
enum kind { PLAIN, MANAGED, POOLED };
enum space { ADDRESSES, ARRAYS, SPACES };

/* A reservation that succeeds must be closed by books_settle or books_enter. The first function
 * is quick. The second reclaims what it can first, and counts and explains a refusal. */
bool books_try(unsigned card, enum kind kind, uint64_t bytes);
bool books_insist(unsigned card, enum kind kind, uint64_t bytes);
/* Measures the process, if it is about to grow by enough for what has gone unseen to matter. */
void books_prepare(unsigned card, uint64_t bytes);
/* All three in turn, with a trim of the pools before the last resort. */
CUresult books_reserve(unsigned card, enum kind kind, uint64_t bytes);
void books_settle(unsigned card, enum kind kind, uint64_t reserved, uint64_t taken);
/* For memory that went with no reservation. `books_unsettled` counts the calls that are under way
 * and may free some so, since a measurement made meanwhile would come out too low. */
void books_refund(unsigned card, uint64_t bytes);
extern _Atomic unsigned books_unsettled;

/* Closes a reservation of the block's size, and remembers the block. */
void books_enter(enum space space, struct block block);
/* Takes a block out before the driver frees it, since its address may be used again at once. It
 * is then a reservation again. */
bool books_withdraw(enum space space, uint64_t key, struct block *block);

/* Closes a reservation for a new context. Returns what the context turned out to cost, or 0. */
uint64_t books_add_context(unsigned card, CUcontext context, uint64_t reserved);
void books_drop_context(unsigned card, CUcontext context);
bool books_has_context(unsigned card);
/* What one context for each of the container's processes takes, as far as this one can tell. */
uint64_t books_overhead(unsigned card);

/* What the container may still take. */
uint64_t books_room(unsigned card);
void books_measure(unsigned card, uint64_t max_age_ns);
/* Measures, and says whether the container is within its limit. If not, that is a refusal. */
bool books_within_limit(unsigned card, const char *what);

/* probe.c: this process as NVML sees it. */
void probe_identify(unsigned card, CUcontext context);
/* `unpublished` is what NVML shows for the container's other processes beyond their books. */
bool probe_bytes(unsigned card, uint64_t *bytes, uint64_t *unpublished);

/* contexts.c: the current context, counted even if it was made by a call that we don't know. */
CUresult current_context(unsigned *card, CUcontext *context);

/* blocks.c: the two halves of an allocation. `key` is where the driver put its address or handle.
 */
CUresult blocks_reserve(struct block *block, unsigned card, CUcontext context, enum kind kind,
                        uint64_t bytes);
CUresult blocks_conclude(CUresult result, enum space space, struct block block, const void *key);

/* pools.c */
void pools_refresh(void);
void pools_trim(unsigned card);
/* `stream` is NULL for a free that has been waited for. */
void pools_freed(const struct block *block, CUstream stream);
/* Graphs on a card share one pool. `upload` maps a graph's memory there, and runs nothing.
 * It fails only for want of memory. */
CUresult pools_fit_graph(unsigned card, uint64_t bytes, CUgraphExec graph, CUstream upload);

/* graphs.c: makes room for a graph's own allocations before it is uploaded or launched. */
CUresult graphs_fit(CUgraphExec graph, CUstream stream);

static inline uint64_t round_up(uint64_t bytes, uint64_t unit) {
    return bytes > UINT64_MAX - unit ? UINT64_MAX : (bytes + unit - 1) / unit * unit;
}

#endif
