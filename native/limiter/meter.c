/* Turn what the watcher sees into the container's charges and debts. Only the watcher ticks. */
#include <string.h>

#include "compute.h"

/* A longer gap means that the process was stopped, and its work has long since run out. */
#define LONGEST_GAP_NS (200 * MILLISECOND)
#define AWAKE_NS (100 * MILLISECOND)
/* Work that outlasts this for each neighbour, with no new launch, fills its turns on the card. */
#define LONG_WORK_NS (4 * MILLISECOND)
#define MEMORY_NS (200 * MILLISECOND)
#define SPELL_NS (60 * MILLISECOND)
/* How long after a reservation has claimed time its neighbours keep their queues short. */
#define TIGHT_NS (10000 * MILLISECOND)
/* A busy reservation claims nothing while it is held, so it takes this long to know an idle one. */
#define LISTEN_NS (1000 * MILLISECOND)
#define SOLO_VALID_NS (2000 * MILLISECOND)
/* With no price yet, a process pays for an equal part, and tells its neighbours that it takes next
 * to none. Both err on the safe side; and once they are held, it is alone and learns its price. */
#define UNPRICED 0.0
#define TRACE 0.001

/* Busy time and launches of late: in the spell that is under way and the one before it, and in the
 * first of those alone. Older ones count for nothing, since a few would outweigh the present if the
 * program's kernels have grown a hundredfold. */
struct pace {
    double ns, launches, spell_ns, spell_launches;
};

struct meter {
    uint64_t ticked, launched, active, company, solo, backlogged, tight_until;
    double part;
    bool was_busy, saw_reserved_busy;
    struct pace alone, among_others;
};

struct gauge gauges[MAX_CARDS];
static const struct activity idle;
static struct meter meters[MAX_CARDS];

void meter_forget(void) {
    memset(gauges, 0, sizeof gauges);
    memset(meters, 0, sizeof meters);
}

static bool bursts(unsigned card) {
    return limits->cards[card].ceiling > limits->cards[card].share;
}

uint64_t meter_debt(unsigned card, uint64_t now) {
    if (is_background(card))
        return excess(usage->cards[card].ceiling_spent, now);
    if (!is_reserved(card))
        return gauges[card].owed_ns;
    struct usage_card *used = &usage->cards[card];
    bool yields = !bursts(card) || gauges[card].claimed;
    return excess(most(yields ? used->share_spent : 0, used->ceiling_spent), now);
}

/* Time at `percent` costs that much more of the clock. Unspent time is banked, up to a point. */
static void spend(_Atomic uint64_t *spent, uint64_t used_ns, unsigned percent, uint64_t now,
                  uint64_t bank_ns, uint64_t max_debt_ns) {
    uint64_t old = *spent, next, oldest = excess(now, bank_ns * 100 / percent);
    do {
        uint64_t from = old ? most(old, oldest) : now;
        next = most(old, least(from + used_ns * 100 / percent, now + max_debt_ns));
    } while (!atomic_compare_exchange_weak(spent, &old, next));
}

static void charge_ceiling(unsigned card, uint64_t used_ns, uint64_t now) {
    unsigned ceiling = limits->cards[card].ceiling;
    if (bursts(card) && ceiling < 100)
        spend(&usage->cards[card].ceiling_spent, used_ns, ceiling, now, limits->bank_ns,
              limits->max_debt_ns);
}

/* `waited` says that the process has had work since the last charge. Whatever it didn't spend
 * meanwhile was taken by others, and more of that may be made good than of time left unused. */
static void charge(unsigned card, uint64_t used_ns, bool waited, uint64_t now) {
    const struct limits_card *share = &limits->cards[card];
    struct usage_card *used = &usage->cards[card];
    /* Time that nobody else wants runs up no debt. */
    bool idle_time = bursts(card) && !gauges[card].claimed;
    spend(&used->share_spent, used_ns, share->share, now,
          waited ? limits->lost_ns : limits->bank_ns, idle_time ? 0 : limits->max_debt_ns);
    charge_ceiling(card, used_ns, now);
}

/* A share with no reservation owes the time for which it has work beside a reservation that has
 * some too. It repays that by standing back while the reservation has none, so one that is seldom
 * busy doesn't keep the card idle. And it owes nothing once every reservation has had its part. */
static void owe(unsigned card, const struct activity *activity, const struct survey *survey,
                uint64_t elapsed_ns, uint64_t now) {
    struct meter *meter = &meters[card];
    if (gauges[card].unmetered)
        meter->tight_until = 0;
    else if (survey->reserved || !meter->tight_until)
        meter->tight_until = now + (survey->reserved ? TIGHT_NS : LISTEN_NS);
    gauges[card].loose = now >= meter->tight_until;
    uint64_t owed_ns = survey->reserved ? gauges[card].owed_ns : 0;
    /* Twice in a row, since the short gaps between a program's kernels are of no use to others. */
    bool spare = !survey->reserved_busy && !meter->saw_reserved_busy;
    if (survey->reserved_busy && activity->busy)
        owed_ns = least(owed_ns + elapsed_ns, limits->max_debt_ns);
    else if (spare && (activity->held || !activity->busy))
        owed_ns = excess(owed_ns, elapsed_ns);
    meter->saw_reserved_busy = survey->reserved_busy;
    gauges[card].owed_ns = owed_ns;
}

double meter_split(const double *wants, unsigned count) {
    double level = 1.0 / count, unclaimed = 1;
    for (unsigned i = 0; i < count; i++)
        unclaimed -= wants[i];
    /* They all have work, so the card isn't idle. It is switching between them, or their prices are
     * out of date; and were that time free, none of them would be held and learn better. */
    if (unclaimed > 0)
        return wants[0] + unclaimed / count;
    /* Those who want less than an equal part leave the rest to the others. */
    for (unsigned round = 0; round < count && wants[0] > level; round++) {
        double left = 1;
        unsigned hungry = 0;
        for (unsigned i = 0; i < count; i++) {
            left -= wants[i] <= level ? wants[i] : 0;
            hungry += wants[i] > level;
        }
        if (left / hungry <= level)
            break;
        level = left / hungry;
    }
    return wants[0] < level ? wants[0] : level;
}

static void add_to_pace(struct pace *pace, uint64_t busy_ns, uint64_t launches) {
    pace->ns += (double)busy_ns;
    pace->launches += (double)launches;
    pace->spell_ns += (double)busy_ns;
    pace->spell_launches += (double)launches;
    if (pace->spell_ns > SPELL_NS)
        *pace = (struct pace){.ns = pace->spell_ns, .launches = pace->spell_launches};
}

/* A program that waits for each short kernel is nearly always busy beside a neighbour, yet uses
 * little of its turns. Its launches are then priced at what they took when it was alone. */
static double wanted_part(struct meter *meter, const struct activity *activity, uint64_t busy_ns,
                          unsigned count, uint64_t now) {
    if (count > 1)
        meter->company = now;
    /* A busy neighbour may be missed for a tick or two. */
    bool alone = now - meter->company > LONG_WORK_NS;
    if (alone || count > 1)
        add_to_pace(alone ? &meter->alone : &meter->among_others, busy_ns, activity->launches);
    if (alone && activity->launches)
        meter->solo = now;
    if (activity->launches || !activity->busy)
        meter->launched = now;
    if (activity->backlogged || now - meter->launched > LONG_WORK_NS * count)
        meter->backlogged = now;
    if (now - meter->backlogged < MEMORY_NS)
        return 1;
    if (now - meter->solo > SOLO_VALID_NS || meter->alone.ns < LONG_WORK_NS ||
        meter->among_others.ns < LONG_WORK_NS)
        return UNPRICED;
    double price = meter->alone.ns / meter->alone.launches;
    double want = price * meter->among_others.launches / meter->among_others.ns;
    /* Near an equal part the estimate is only noise, and it would err on one side. */
    return want * (count > 1 ? count : 2) < 0.75 ? want : 1;
}

static struct notice notice_of(unsigned card, const struct activity *activity, double want,
                               bool held, uint64_t now) {
    const struct meter *meter = &meters[card];
    struct notice notice = {.want = activity->busy ? want + TRACE : 0};
    if (is_background(card))
        return notice;
    bool entitled =
        !is_reserved(card) || (bursts(card) ? usage->cards[card].share_spent < now : !held);
    /* Work that a held reservation still has in flight is paid for, so others stay out of its way.
     */
    bool draining = held && activity->busy && now - meter->launched < LONGEST_GAP_NS;
    notice.claim = draining || (entitled && now - meter->active < limits->claim_ns);
    /* A launch may have been let by, and not be counted yet. */
    notice.present =
        !held && now < most(meter->active, gauges[card].admitted_at) + limits->claim_ns;
    return notice;
}

bool meter_tick(unsigned card, const struct activity *activity, uint64_t now) {
    struct meter *meter = &meters[card];
    struct survey survey = {.count = 1};
    /* As if it were idle, which takes back what it has posted and forgives its debt. */
    bool unmetered = gauges[card].unmetered;
    activity = unmetered ? &idle : activity;
    bool active = activity->busy || activity->launches || activity->held || activity->backlogged;
    bool was_awake = now - meter->active < AWAKE_NS || meter->was_busy;
    /* Work may have begun or ended anywhere in the gap, so each end stands for half of it. */
    uint64_t half = least(now - meter->ticked, was_awake ? LONGEST_GAP_NS : limits->tick_ns) / 2;
    if (active)
        meter->active = now;
    /* A share with no reservation keeps up with its neighbours while it is idle too: its debt
     * stands until they have had their part, and its first launches may fill a whole queue. */
    bool owes = gauges[card].owed_ns;
    if (active || was_awake || (!is_reserved(card) && !unmetered)) {
        board_survey(card, now, &survey);
        gauges[card].claimed = survey.claimed;
    }
    double want = wanted_part(meter, activity, activity->busy ? 2 * half : 0, survey.count, now);
    survey.wants[0] = survey.count == 1 || want == UNPRICED ? 1 : want;
    double part = activity->busy ? meter_split(survey.wants, survey.count) : 0;
    uint64_t used_ns = (uint64_t)((double)half * (part + meter->part));
    gauges[card].used_ns += used_ns;
    if (is_background(card))
        charge_ceiling(card, used_ns, now);
    else if (!is_reserved(card))
        owe(card, activity, &survey, 2 * half, now);
    else if (used_ns && is_capped(card))
        charge(card, used_ns, meter->was_busy, now);
    meter->part = part;
    meter->was_busy = activity->busy;
    meter->ticked = now;
    bool in_debt = holds_tick(card, activity, now), held = in_debt || holds_wait(card, now);
    /* Two shares with no reservation are held and freed together, so may never learn their prices.
     * A reservation isn't to pay for that doubt. */
    want = want == UNPRICED && !is_reserved(card) ? 1 : want;
    struct notice notice = notice_of(card, activity, want, held, now);
    board_post(card, notice, now);
    /* The container's other cards hear of a debt only from a watcher that is awake. */
    bool awake = now - meter->active < AWAKE_NS || owes || (in_debt && limits->card_count > 1);
    /* A foreground launch that the board doesn't yet tell of takes the slow path, which tells. */
    bool stops = is_background(card) ? background_hear(card, &survey, now) : !notice.present;
    gauges[card].shut = !unmetered && (!awake || held || stops);
    return awake;
}
