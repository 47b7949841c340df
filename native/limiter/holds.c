/* When launches are held.
 *
 * The ranks of a collective wait for each other on their cards, and pay for the wait. So a debt on
 * one capped card holds all of the container's. Even then one rank may have launched a step that
 * another has not, and would wait through the whole hold. So while a held card stays busy with no
 * new launch, its idle siblings are let on, one launch at a time, until they have caught up. */
#include <string.h>

#include "compute.h"

/* How long a hold outlasts a process that is killed or stopped during it. */
#define NOTICE_NS (100 * MILLISECOND)
/* A card that is busy for longer than this after its last launch is not soon to be freed. */
#define HURRY_NS (500 * MILLISECOND)

struct hold {
    /* When launches were, or will be, held for the card's own debt; 0 if they aren't. And when
     * the debt, as last seen, will have been repaid. */
    _Atomic uint64_t from, repaid_at;
    _Atomic bool pass, hurry;
    /* The rest is the watcher's. */
    bool announced;
    uint64_t idle_since, next_grace_ns;
};

static struct hold holds[MAX_CARDS];

void holds_forget(void) { memset(holds, 0, sizeof holds); }

/* A share with no reservation makes way at once. Catching up has a price, so several cards are held
 * more seldom and for longer. */
static uint64_t overdraft(unsigned card) {
    /* Its only debt is to its own ceiling. */
    if (is_background(card))
        return limits->overdraft_ns;
    if (!is_reserved(card))
        return 0;
    if (limits->card_count == 1)
        return limits->overdraft_ns;
    return least(limits->joint_lead_ns * 100 / limits->cards[card].share, limits->patience_ns / 2);
}

static uint64_t own_wait(unsigned card, uint64_t now) {
    struct hold *hold = &holds[card];
    uint64_t debt = meter_debt(card, now), from = hold->from;
    /* Another of the container's processes may have run up a new debt since the old one ended. */
    if (from && (!debt || now >= hold->repaid_at))
        hold->from = from = 0;
    hold->repaid_at = now + debt;
    /* The sample that ran up the debt also pays for the half tick after it. */
    if (!from && debt > overdraft(card))
        hold->from = from = now + limits->tick_ns / 2;
    return from && now >= from ? debt : 0;
}

/* Only a card that has had its own share joins in. One with no cap pays nothing for waiting, one
 * that is behind can afford to, and either may have work that waits for no sibling. */
static uint64_t joint_wait(unsigned card, uint64_t now) {
    uint64_t until = 0;
    if (!is_capped(card) || usage->cards[card].share_spent + overdraft(card) / 2 < now)
        return 0;
    for (unsigned other = 0; other < limits->card_count; other++)
        if (other != card && is_capped(other))
            until = most(until, progress[other].held_until);
    return least(excess(until, now), NOTICE_NS);
}

uint64_t holds_wait(unsigned card, uint64_t now) {
    uint64_t own = own_wait(card, now);
    return own ? own : joint_wait(card, now);
}

bool holds_take_pass(unsigned card) {
    return holds[card].pass && atomic_exchange(&holds[card].pass, false);
}

bool holds_hurry(unsigned card) { return holds[card].hurry; }

static bool is_held_and_busy(unsigned card, uint64_t since, uint64_t now) {
    return progress[card].busy_at > since &&
           (progress[card].held_until > now || joint_wait(card, now));
}

/* The grace of a sibling that has outlasted it, and was still busy after this card was not; or 0.
 */
static uint64_t outlasted_grace(unsigned card, uint64_t idle_since, uint64_t now) {
    uint64_t shortest = 0;
    for (unsigned other = 0; idle_since && other < limits->card_count; other++) {
        uint64_t grace_ns = progress[other].grace_ns;
        if (other != card && is_held_and_busy(other, idle_since, now) &&
            excess(progress[other].busy_at, progress[other].launched_at) > grace_ns)
            shortest = shortest ? least(shortest, grace_ns) : grace_ns;
    }
    return shortest;
}

static void catch_up(unsigned card, const struct activity *activity, uint64_t now) {
    struct hold *hold = &holds[card];
    if (activity->busy || activity->launches)
        hold->idle_since = 0;
    else if (!hold->idle_since)
        /* Not `now`, which was read before the look that found it idle. */
        hold->idle_since = now_ns();
    if (!holds_wait(card, now)) {
        hold->pass = hold->hurry = false;
        hold->next_grace_ns = 0;
        return;
    }
    uint64_t grace_ns = outlasted_grace(card, hold->idle_since, now);
    /* A sibling whose work never ends doesn't lift this card's cap. */
    hold->pass = grace_ns && meter_debt(card, now) < limits->patience_ns + 3 * overdraft(card);
    /* The sibling may only be running long kernels of its own, and two such would let each other on
     * in turn for good. So what is launched for a sibling's sake gets four times its grace. */
    if (hold->pass)
        hold->next_grace_ns = least(4 * grace_ns, limits->max_debt_ns);
    bool lively = activity->busy;
    for (unsigned other = 0; other < limits->card_count; other++)
        lively |= is_held_and_busy(other, now - 2 * limits->tick_ns, now);
    hold->hurry = lively && excess(now, progress[card].launched_at) < HURRY_NS;
}

bool holds_tick(unsigned card, const struct activity *activity, uint64_t now) {
    struct hold *hold = &holds[card];
    uint64_t wait = own_wait(card, now);
    if (limits->card_count > 1) {
        if (wait || hold->announced)
            progress[card].held_until = wait ? now + NOTICE_NS : 0;
        hold->announced = wait;
        catch_up(card, activity, now);
        if (activity->launches) {
            progress[card].grace_ns = most(hold->next_grace_ns, limits->batch_ns);
            progress[card].launched_at = now;
        }
        if (activity->busy)
            progress[card].busy_at = now;
    }
    return hold->from;
}
