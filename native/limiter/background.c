/* Background shares, which compute only while the card's other shares don't.
 *
 * A kernel can't be stopped, so a foreground share waits for whatever is queued. A process
 * therefore has one short batch of launches on a card, over all its streams. It begins the next
 * once that has run, and the board shows no foreground work. */
#include <string.h>

#include "compute.h"

/* Reading the board takes microseconds, which a batch of tiny kernels would feel. */
#define FRESH_NS 100000
/* An earlier release's limiter may post nothing in the gap between two kernels. */
#define QUIET_TICKS 2

/* What the board last showed. */
struct news {
    _Atomic uint64_t read_at, yield_until;
    /* Other background processes with work on the card. */
    _Atomic unsigned peers;
};

/* The lock of the lanes guards this. */
struct turn {
    /* In launches. `size` is 0 between two batches. */
    uint64_t size, launched, next_size;
    uint64_t began;
    /* It goes whatever the neighbours do, since a launch has waited for too long. */
    bool excused;
};

static struct news news[MAX_CARDS];
static struct turn turns[MAX_CARDS];

void background_forget(void) {
    memset(news, 0, sizeof news);
    memset(turns, 0, sizeof turns);
}

static void yield_for(unsigned card, uint64_t now, uint64_t nanoseconds) {
    news[card].yield_until = most(news[card].yield_until, now + nanoseconds);
}

void background_arrive(unsigned card) {
    yield_for(card, now_ns(), DOZE_NS + QUIET_TICKS * limits->tick_ns);
}

bool background_hear(unsigned card, const struct survey *survey, uint64_t now) {
    if (survey->foreground)
        yield_for(card, now, QUIET_TICKS * limits->tick_ns);
    news[card].peers = survey->background_count;
    news[card].read_at = now;
    return now < news[card].yield_until;
}

static bool must_yield(unsigned card, uint64_t now) {
    if (now < news[card].read_at + FRESH_NS)
        return now < news[card].yield_until;
    struct survey survey = {0};
    board_survey(card, now, &survey);
    return background_hear(card, &survey, now);
}

/* The clock can only overstate a batch's time on the card. Peers take their turns in that time, and
 * without allowing for them a process would cut its batches until it had no part of the card. */
uint64_t background_size(uint64_t size, uint64_t launched, uint64_t took_ns, unsigned peers) {
    uint64_t fitting = launched * limits->background_batch_ns * (1 + peers) / most(took_ns, 1);
    return most(1, least(fitting, least(2 * size, limits->batch_launches)));
}

enum verdict background_judge(unsigned card, uint64_t launches, bool in_debt, bool regardless,
                              uint64_t *allowance) {
    struct turn *turn = &turns[card];
    uint64_t now = now_ns();
    bool held = in_debt || must_yield(card, now);
    turn->launched += launches;
    if (turn->launched < turn->size && (!held || turn->excused)) {
        *allowance = turn->size - turn->launched;
        return GO;
    }
    /* The work in flight may be waiting for this launch. Only one goes, or a queue of long kernels
     * would grow faster than it runs. */
    if (lanes_have_work(card)) {
        *allowance = regardless;
        return regardless ? GO : BACKLOGGED;
    }
    if (turn->size)
        turn->next_size =
            background_size(turn->size, turn->launched, now - turn->began, news[card].peers);
    turn->size = turn->launched = *allowance = 0;
    if (held && !regardless)
        return HELD;
    turn->size = *allowance = most(1, turn->next_size);
    turn->began = now;
    turn->excused = held;
    return GO;
}
