/* All that the agent and the limiter share. src/gpuallot/limiter/layout.py is the other side.
 *
 * The agent makes one folder for each container with a share, and the limiter looks beside itself:
 *
 *   libgpuallot.so  the limiter
 *   limits          read-only: a `struct limits`
 *   usage           writable by the container's processes: a `struct usage`, and then
 *                   a `struct progress` for each card, and a `struct marks` for each
 *   card0, ...      read-only and empty: one file for each card, the same for all its tenants
 *
 * Where the hook has given a container a `usage` of its own, the agent's is there as `counters`.
 * That is never mapped, and only its refusals, throttled times and marks are written.
 *
 * A folder keeps the limiter that it was made with, so these two formats never meet another
 * release's. The locks on a card's file do; board.c gives their meaning. */
#ifndef GPUALLOT_LAYOUT_H
#define GPUALLOT_LAYOUT_H

#include <stdint.h>

#define LIMITS_MAGIC "GPUALLOT"
#define USAGE_MAGIC "GPUUSAGE"
#define LAYOUT_VERSION 3
#define MAX_CARDS 128
/* The most processes of one container that can use CUDA at once. */
#define SLOTS 1024
#define TENANT_BITS 28

struct limits_card {
    uint8_t uuid[16];
    /* The same UUID as NVML spells it. */
    char name[96];
    uint64_t memory_bytes;
    /* Percent. A share of 0 reserves nothing. A ceiling above the share allows bursts. */
    uint32_t share, ceiling;
    /* 1 if it yields to all other shares. Its share is then 0, and a ceiling of 0 is none. */
    uint64_t background;
};

/* layout.py gives the meaning and the value of each setting. */
struct limits {
    char magic[8];
    uint32_t version, card_count;
    /* Tells this container's locks on a card's file from its neighbours'. */
    uint32_t tenant;
    uint32_t batch_launches;
    uint64_t batch_ns, tick_ns, bank_ns, overdraft_ns, max_debt_ns, claim_ns, patience_ns;
    uint64_t lost_ns, joint_lead_ns, loose_batch_ns, loose_launches, background_batch_ns;
    uint64_t measure_ns, start_patience_ns, context_bytes;
    struct limits_card cards[];
};

/* No total is kept, and no lock guards this: each process writes its own slot, so that it can die
 * at any instruction. A slot counts while its process holds a lock on that byte of the file. */
struct usage_card {
    /* The times, on the monotonic clock, up to which compute has been used at each rate. */
    _Atomic uint64_t share_spent, ceiling_spent;
    /* The least that a context has been seen to cost. */
    _Atomic uint64_t context_bytes;
    _Atomic uint64_t refusals, throttled_ns;
    _Atomic uint64_t held_bytes[SLOTS];
};

struct usage {
    char magic[8];
    uint32_t version;
    /* No slot from here on has ever been taken. */
    _Atomic uint32_t slot_count;
    /* What NVML calls each slot's process; 0 where that isn't known. */
    _Atomic uint32_t host_pids[SLOTS];
    struct usage_card cards[];
};

/* What the container's processes on other cards need to know of this one. */
struct progress {
    _Atomic uint64_t held_until, busy_at, launched_at;
    /* How long the card may stay busy after that launch before it is taken to wait for another. */
    _Atomic uint64_t grace_ns;
};

/* What the agent's samples would miss. */
struct marks {
    /* The most that the container has held, and the most that a refusal kept it from holding. */
    _Atomic uint64_t peak_bytes, wanted_bytes;
    /* Every process that launches adds to it, but may exit before it has added them all. */
    _Atomic uint64_t launches;
};

#endif
