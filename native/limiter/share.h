/* The container's share: its files, its cards, and this process's slot among the others. */
#ifndef GPUALLOT_SHARE_H
#define GPUALLOT_SHARE_H

#include <pthread.h>

#include "driver.h"
#include "layout.h"

#define MIB (1024ULL * 1024ULL)
#define MILLISECOND 1000000ULL
/* Locks that belong to an open file and not to a process. Old headers lack the names. */
#define GET_FILE_LOCK 36
#define SET_FILE_LOCK 37

/* A card is its index in `limits->cards`. */
extern const struct limits *limits;
extern struct usage *usage;
extern struct progress *progress;
extern struct marks *marks;
/* The number of the file system that `usage` is on. */
extern uint64_t usage_device;
/* Set by share_join. */
extern unsigned own_slot;

/* Each of these fails, saying why, rather than let the process run without limits. */
CUresult share_open(void);
CUresult share_join(void);

/* cards.c. These fail only with the share closed, or for a device outside the grant. */
CUresult card_of_device(CUdevice device, unsigned *card);
CUresult card_of_current(unsigned *card);
CUresult card_of_context(CUcontext context, unsigned *card);
/* The context is NULL if the stream has none that can be found. */
CUresult card_of_stream(CUstream stream, unsigned *card, CUcontext *context);
/* Gives MAX_CARDS for memory that is not on a card. */
CUresult card_of_location(const CUmemLocation *location, unsigned *card);
CUdevice device_of_card(unsigned card);

/* What all the container's processes hold on a card. */
uint64_t share_held(unsigned card);
/* Clears the slots of processes that have gone. */
void share_reap(void);
/* Raises the card's peak to `held`, which share_held has just given, if that is more. */
void share_note_peak(unsigned card, uint64_t held);
/* Makes this process's slot count for the others. */
void share_announce(void);
/* Where the usage is the container's own, moves a card's counters to where the agent reads them. */
void share_report(unsigned card);

/* Lets one process at a time make a context. The lock dies with its holder, and one who merely
 * stalls is not waited for past the patience. */
int share_lock_start(unsigned card);
void share_unlock_start(int lock);

int open_beside(const char *name, int flags);
bool lock_bytes(int file, short type, uint64_t start, uint64_t length);
uint64_t now_ns(void);
void sleep_ns(uint64_t nanoseconds);
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A forked child has none of its parent's memory, work or threads. Each file that keeps such
 * state has a function that forgets it, without freeing what another thread may have been using. */
void books_forget(void);
void probe_forget(void);
void pools_forget(void);
void graphs_forget(void);
void virtual_forget(void);
void lanes_forget(void);
void captures_forget(void);
void board_forget(void);
void meter_forget(void);
void holds_forget(void);
void background_forget(void);
void watcher_forget(void);

static inline void unlock_at_return(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }

/* Holds a mutex to the end of the block. */
#define HOLD(mutex)                                                                                \
    __attribute__((cleanup(unlock_at_return), unused)) pthread_mutex_t *held_##mutex =             \
        (pthread_mutex_lock(&(mutex)), &(mutex))

#define FRESH_MUTEX ((pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER)

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t most(uint64_t a, uint64_t b) { return a > b ? a : b; }
/* How far `a` is above `b`. */
static inline uint64_t excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

static inline void raise_to(_Atomic uint64_t *mark, uint64_t value) {
    uint64_t old = *mark;
    while (old < value && !atomic_compare_exchange_weak(mark, &old, value))
        ;
}

#endif
