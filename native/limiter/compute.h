/* The compute limit.
 *
 * A launch only counts itself. A thread, the watcher, looks about once a millisecond whether the
 * process has work on the card, and charges that time to the container (meter.c), divided among
 * all who have work there (board.c), since a card runs them in turns. A container in debt has its
 * launches held (holds.c), and one that reserved nothing runs into debt by being in the way of one
 * that did. So that a program can't queue far ahead of the charges, each stream may have two short
 * batches of launches in flight (lanes.c). A background share has one, and stands back while any
 * other share has work (background.c).
 *
 * NVML's utilisation is not used: it gives each sixth of a second to a single process. */
#ifndef GPUALLOT_COMPUTE_H
#define GPUALLOT_COMPUTE_H

#include "share.h"

/* What one process has done on a card since the watcher last looked. */
struct activity {
    uint64_t launches;
    bool busy;
    /* A launch is waiting for earlier ones to finish, or for the container's debt to be paid. */
    bool backlogged, held;
};

/* lanes.c: a lane is a stream that has been launched on. */
struct lane {
    /* The key. The context is NULL unless the stream is a default one. */
    _Atomic(CUstream) stream;
    _Atomic(CUcontext) key_context;
    _Atomic unsigned card;
    /* Launches pass without a lock while the first is below the second. */
    _Atomic uint64_t launched, allowed;
    /* Threads that last launched here, and are now waiting for the card. */
    _Atomic unsigned awaited;
    /* It has been waited for, or seen with no work, since its last batch began. */
    _Atomic bool drained;
};

#define LANE_HINTS 256

/* The lane that a key last had. */
extern struct lane *_Atomic lane_hints[LANE_HINTS];
/* The model keeps the library from needing glibc's loader, which musl couldn't supply. */
extern __thread struct lane *latest_lane __attribute__((tls_model("initial-exec")));
/* Stream captures in progress. */
extern _Atomic unsigned captures;
/* Waits for the current context, unless a capture is open. True if it did. */
bool captures_wait_for_context(void);

static inline unsigned lane_hint(CUstream stream, CUcontext context) {
    return (unsigned)((((uintptr_t)stream ^ (uintptr_t)context) * 0x9e3779b97f4a7c15) >> 56);
}

enum verdict { GO, BACKLOGGED, HELD };

/* Waits until a launch may go. Gives NULL for one that needs no counting. */
CUresult lanes_admit(CUstream stream, struct lane **lane);
/* Counts a launch that lanes_admit let by. */
void lanes_count(struct lane *lane, CUstream stream);
void lanes_look(struct activity *by_card);
/* Whether any stream has work on the card. Only for a caller that has the lanes' lock. */
bool lanes_have_work(unsigned card);
/* Between these the watcher calls nothing. `gone` is a context that ended meanwhile, or NULL. */
void lanes_hold(void);
void lanes_release(CUcontext gone);

/* meter.c */
struct gauge {
    /* Launches must take the slow path. */
    _Atomic bool shut;
    /* No share of the card has reserved compute or is background, so there is nothing to meter. */
    _Atomic bool unmetered;
    /* This container has reserved none, and no reservation has claimed time lately. Its queues
     * are then only kept from staying seconds long, since one may yet do so. */
    _Atomic bool loose;
    /* A neighbour wants time that is within its own share. */
    _Atomic bool claimed;
    /* This process's own time on the card. */
    _Atomic uint64_t used_ns;
    /* With no reservation: for how long it has been in the way of a neighbour's. */
    _Atomic uint64_t owed_ns;
    /* When a launch last took the slow path and was let by. */
    _Atomic uint64_t admitted_at;
};

extern struct gauge gauges[MAX_CARDS];

static inline bool is_reserved(unsigned card) { return limits->cards[card].share > 0; }

static inline bool is_capped(unsigned card) {
    return is_reserved(card) && limits->cards[card].share < 100;
}

static inline bool is_background(unsigned card) { return limits->cards[card].background; }

/* How long the card would take to repay what the container owes there. */
uint64_t meter_debt(unsigned card, uint64_t now);
/* True while there has been something to meter lately. */
bool meter_tick(unsigned card, const struct activity *activity, uint64_t now);
/* One's part of a card that is wanted for these fractions of the time, one's own first. */
double meter_split(const double *wants, unsigned count);

/* holds.c */
#define HURRIED_NS 40000

/* How long launches on the card must wait, as far as can be told now. */
uint64_t holds_wait(unsigned card, uint64_t now);
/* Whether one launch may go all the same, since another of the container's cards waits for it. */
bool holds_take_pass(unsigned card);
/* Such launches are being let by, or waited for, so the usual pauses would be too long. */
bool holds_hurry(unsigned card);
/* True if the card is held for its own debt, or about to be. */
bool holds_tick(unsigned card, const struct activity *activity, uint64_t now);

/* board.c */
#define MAX_NEIGHBOURS 64

struct survey {
    unsigned count;
    /* The first is left for this process. */
    double wants[1 + MAX_NEIGHBOURS];
    /* Some other container claims time; one that has reserved it does; and that one has work. */
    bool claimed, reserved, reserved_busy;
    /* A share that is not background has work, or had some a moment ago. */
    bool foreground;
    /* Background processes with work. */
    unsigned background_count;
};

/* What a process tells its neighbours. */
struct notice {
    /* 0 for a process with no work on the card. */
    double want;
    bool claim;
    /* It has work, or had some a moment ago and may launch more. */
    bool present;
};

void board_open(unsigned card);
/* Whether a neighbour has a reservation or is background, and so needs to know what this process
 * does. */
bool board_is_read(unsigned card);
void board_post(unsigned card, struct notice notice, uint64_t now);
/* Says that the process is present, if it says nothing yet. Any thread may call this. */
void board_announce(unsigned card, uint64_t now);
void board_survey(unsigned card, uint64_t now, struct survey *survey);

/* background.c */
/* Stands back until every neighbour can have seen this process ask for their messages. */
void background_arrive(unsigned card);
/* Takes note of what the board shows. True if the process has to stand back. */
bool background_hear(unsigned card, const struct survey *survey, uint64_t now);
/* The size of the batch after one of `size`, whose `launched` launches ran within `took_ns`. */
uint64_t background_size(uint64_t size, uint64_t launched, uint64_t took_ns, unsigned peers);
/* Whether a launch may go, given the launches on the card since the last call. `allowance` is how
 * many may, this one included. Only for a caller that has the lanes' lock. */
enum verdict background_judge(unsigned card, uint64_t launches, bool in_debt, bool regardless,
                              uint64_t *allowance);

/* watcher.c */
/* How long an idle process takes to notice a new neighbour, at most. */
#define DOZE_NS (250 * MILLISECOND)
CUresult watcher_start(unsigned card);
void watcher_wake(void);

#endif
