/* The streams that this process launches on: whether each has work, and when it may have more. */
#include <string.h>

#include "books.h"
#include "compute.h"

#define MAX_LANES 256
#define SHORTEST_WAIT_NS 40000
#define FIRST_LOOSE_BATCH 4
#define FREE_BATCH 16
/* A debt counts as being paid if it falls by a quarter of this in this time. */
#define PROGRESS_NS (100 * MILLISECOND)

/* Launches between two events. */
struct batch {
    CUevent end;
    bool in_flight;
    uint64_t first, size, used_before_ns, closed_at;
    /* A launch has had to wait for it. */
    bool awaited;
};

struct record {
    struct lane lane;
    /* NULL for a free record. */
    CUcontext context;
    pthread_t thread;
    /* Its stream was destroyed with work in flight. */
    bool orphan;
    /* A launch has waited in vain: the work in flight may be waiting for the program. */
    bool stalled;
    uint64_t drained_at;
    /* Its batch is a long one, which lasts only until the watcher next looks. */
    bool sprints;

    struct batch batches[2];
    unsigned filling;
    uint64_t size, due;
    /* Launches up to the first go whatever the debt. The second is how many the last such spell
     * had: it doubles only while no batch ends, so that a long queue doesn't buy a longer one. */
    uint64_t excused, excuse;
    /* In a background share: the launches that its batches have been told of. */
    uint64_t tallied;

    /* Follows the last launch, where the watcher can't ask after the stream itself. */
    CUevent tail;
    bool has_tail, pending;
    uint64_t seen;
};

struct lane *_Atomic lane_hints[LANE_HINTS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct record records[MAX_LANES];
static unsigned record_count;
static struct activity waits[MAX_CARDS];

void lanes_forget(void) {
    lock = FRESH_MUTEX;
    memset(records, 0, record_count * sizeof *records);
    memset(waits, 0, sizeof waits);
    record_count = 0;
}

/* Field by field, since the hot path may be reading the lane. */
static void clear(struct record *record) {
    record->lane.stream = NULL;
    record->lane.allowed = 0;
    memset((char *)record + sizeof record->lane, 0, sizeof *record - sizeof record->lane);
}

static void retire(struct record *record) {
    CUevent events[] = {record->batches[0].end, record->batches[1].end, record->tail};
    for (unsigned i = 0; i < sizeof events / sizeof *events; i++)
        if (events[i])
            REAL(cuEventDestroy_v2)(events[i]);
    clear(record);
}

void lanes_hold(void) { pthread_mutex_lock(&lock); }

void lanes_release(CUcontext gone) {
    for (unsigned i = 0; gone && i < record_count; i++)
        if (records[i].context == gone)
            clear(&records[i]);
    pthread_mutex_unlock(&lock);
}

static bool mark(struct record *record, CUevent *event, CUstream stream) {
    CUcontext popped;
    if (!*event && !REAL(cuCtxPushCurrent_v2)(record->context)) {
        REAL(cuEventCreate)(event, CU_EVENT_DISABLE_TIMING);
        REAL(cuCtxPopCurrent_v2)(&popped);
    }
    return *event && !REAL(cuEventRecord)(*event, stream);
}

static bool is_quiet(const struct record *record) {
    return !record->pending && record->seen == record->lane.launched;
}

static struct record *find(CUstream stream, CUcontext key_context) {
    for (struct record *record = records; record < records + record_count; record++)
        if (record->lane.stream == stream && record->lane.key_context == key_context &&
            (stream != CU_STREAM_PER_THREAD || pthread_equal(record->thread, pthread_self())))
            return record;
    return NULL;
}

/* NULL while every record is taken by a stream that has work. */
static struct record *vacancy(void) {
    static unsigned hand;
    for (unsigned i = 0; i < record_count; i++)
        if (!records[i].context)
            return &records[i];
    if (record_count < MAX_LANES)
        return &records[record_count++];
    for (unsigned tries = 0; tries < MAX_LANES; tries++) {
        struct record *record = &records[hand++ % MAX_LANES];
        if (is_quiet(record)) {
            retire(record);
            return record;
        }
    }
    return NULL;
}

static struct record *record_of(CUstream stream, CUcontext context, unsigned card) {
    CUcontext key_context = is_default_stream(stream) ? context : NULL;
    struct record *record = find(stream, key_context);
    if (!record && (record = vacancy())) {
        record->context = context;
        record->thread = pthread_self();
        record->size = gauges[card].loose ? FIRST_LOOSE_BATCH : 1;
        record->seen = record->tallied = record->batches[0].first = record->lane.launched;
        record->batches[0].used_before_ns = gauges[card].used_ns;
        record->due =
            is_reserved(card) && !is_capped(card) ? UINT64_MAX : record->seen + record->size;
        /* Its thread may have other cards to feed, which a wait here would leave idle. */
        record->lane.drained = limits->card_count > 1;
        record->lane.card = card;
        record->lane.key_context = key_context;
        record->lane.stream = stream;
        /* The process may exit before the watcher next looks. */
        marks[card].launches++;
    }
    /* Another thread's default stream has the same handle, so that one never takes the hot path. */
    if (record && stream != CU_STREAM_PER_THREAD)
        lane_hints[lane_hint(stream, key_context)] = &record->lane;
    return record;
}

/* The size of the next batch follows how long this one took, and at most doubles. */
static uint64_t size_after(const struct batch *batch, unsigned card) {
    if (!gauges[card].loose) {
        uint64_t took_ns = most(gauges[card].used_ns - batch->used_before_ns, 1);
        return least(batch->size * limits->batch_ns / took_ns, limits->batch_launches);
    }
    /* With no meter there is only the clock, which tells nothing of a batch that ended unseen. */
    uint64_t took_ns = batch->awaited ? most(now_ns() - batch->closed_at, 1) : 1;
    return least(batch->size * limits->loose_batch_ns / took_ns, limits->loose_launches);
}

/* A program that lets its queue run empty now and then bounds it by itself, and may have a use for
 * the time by which it is ahead. One that never does would only wait in the driver instead. */
static bool runs_free(struct record *record, uint64_t now) {
    if (atomic_exchange(&record->lane.drained, false))
        record->drained_at = now;
    return gauges[record->lane.card].loose &&
           (record->stalled || now - record->drained_at < limits->patience_ns);
}

/* Ends the full batch, and begins another once the one before it has run. */
static bool next_batch(struct record *record, CUstream stream, bool regardless) {
    struct batch *full = &record->batches[record->filling],
                 *older = &record->batches[!record->filling];
    unsigned card = record->lane.card;
    uint64_t launched = record->lane.launched, used_ns = gauges[card].used_ns, now = now_ns();
    record->stalled |= regardless;
    bool free = runs_free(record, now);
    if (!full->size) {
        full->size = launched - full->first;
        full->in_flight = !free && mark(record, &full->end, stream);
        full->closed_at = now;
    }
    if (free) {
        /* Few, so that the queue is soon short again if a reservation wants the card. */
        record->size = FREE_BATCH;
    } else if (older->in_flight) {
        if (!regardless && REAL(cuEventQuery)(older->end) == CUDA_ERROR_NOT_READY) {
            older->awaited = true;
            return false;
        }
        record->excuse *= regardless;
        record->size = most(1, least(size_after(older, card), 2 * older->size));
        /* One thread may launch a whole step on this card before the card that it waits for. */
        if (record->stalled && limits->card_count > 1)
            record->size = most(record->size, limits->batch_launches);
    }
    *older = (struct batch){older->end, .first = launched, .used_before_ns = used_ns};
    record->filling = !record->filling;
    /* Between a framework's launches this code leaves the caches, and then takes microseconds. */
    record->sprints = free && !regardless && gauges[card].unmetered;
    record->due = launched + (regardless        ? record->excuse
                              : record->sprints ? limits->loose_launches
                                                : record->size);
    return true;
}

/* A card's streams have one batch between them. What is left of it goes to the last to ask. */
static enum verdict judge_background(struct record *record, uint64_t debt, bool regardless) {
    unsigned card = record->lane.card;
    uint64_t launches = 0, allowance;
    for (struct record *each = records; each < records + record_count; each++) {
        if (each->context && each->lane.card == card) {
            each->lane.allowed = 0;
            uint64_t launched = each->lane.launched;
            launches += launched - each->tallied;
            each->tallied = launched;
        }
    }
    enum verdict verdict = background_judge(card, launches, debt, regardless, &allowance);
    record->lane.allowed = record->tallied + allowance;
    return verdict;
}

static enum verdict judge(struct record *record, CUstream stream, uint64_t debt, bool regardless) {
    if (is_background(record->lane.card))
        return judge_background(record, debt, regardless);
    uint64_t launched = record->lane.launched;
    if (regardless) {
        record->excuse = most(1, least(2 * record->excuse, limits->batch_launches));
        record->excused = launched + record->excuse;
    }
    if (launched >= record->due && !next_batch(record, stream, regardless))
        return BACKLOGGED;
    record->lane.allowed = record->due;
    return debt && launched >= record->excused && !holds_take_pass(record->lane.card) ? HELD : GO;
}

struct wait {
    enum verdict last;
    uint64_t began, progressed, checked, debt;
};

/* Work in flight may itself be waiting for this launch, as a kernel that polls a flag does. So a
 * launch that sees no progress for long enough goes ahead, and its time is still charged. */
static bool is_hopeless(struct wait *wait, enum verdict verdict, uint64_t debt, uint64_t now) {
    bool due = now - wait->checked >= PROGRESS_NS;
    if (verdict != wait->last || (verdict == HELD && due && debt + PROGRESS_NS / 4 <= wait->debt))
        wait->progressed = now;
    if (verdict != wait->last || due) {
        wait->checked = now;
        wait->debt = debt;
    }
    wait->last = verdict;
    return now - wait->progressed >= limits->patience_ns;
}

/* How long a launch sleeps before it asks again. */
static uint64_t pause_for(unsigned card, enum verdict verdict, uint64_t debt, uint64_t waited_ns) {
    uint64_t pause = verdict == HELD ? debt : waited_ns / 4;
    /* With no second batch, the card is idle from the end of the first until that is noticed. */
    if (is_background(card))
        pause = verdict == HELD ? most(debt, limits->tick_ns) : waited_ns / 32;
    else if (holds_hurry(card))
        pause = HURRIED_NS;
    return most(SHORTEST_WAIT_NS, least(pause, limits->tick_ns * (verdict == HELD ? 2 : 1)));
}

CUresult lanes_admit(CUstream stream, struct lane **lane) {
    unsigned card;
    CUcontext context;
    *lane = NULL;
    if (is_capturing(stream))
        return CUDA_SUCCESS;
    TRY(card_of_stream(stream, &card, &context));
    if (!context)
        return CUDA_SUCCESS;
    TRY(watcher_start(card));
    struct wait wait = {.last = GO, .began = now_ns()};
    bool regardless = false;
    for (uint64_t now = wait.began;;) {
        uint64_t debt = holds_wait(card, now);
        CUstreamCaptureMode mode = relax();
        pthread_mutex_lock(&lock);
        struct record *record = record_of(stream, context, card);
        enum verdict verdict = record ? judge(record, stream, debt, regardless)
                               : regardless || gauges[card].loose ? GO
                                                                  : BACKLOGGED;
        waits[card].backlogged |= verdict == BACKLOGGED;
        waits[card].held |= verdict == HELD;
        pthread_mutex_unlock(&lock);
        unrelax(mode);
        /* Before the launch, so that no background batch begins after it. */
        if (verdict == GO && !gauges[card].unmetered && !is_background(card)) {
            atomic_store_explicit(&gauges[card].admitted_at, now, memory_order_relaxed);
            board_announce(card, now);
        }
        if (!gauges[card].unmetered)
            watcher_wake();
        if (verdict == GO) {
            *lane = record ? &record->lane : NULL;
            return CUDA_SUCCESS;
        }
        regardless = is_hopeless(&wait, verdict, debt, now);
        sleep_ns(pause_for(card, verdict, debt, now - wait.began));
        uint64_t before = now;
        now = now_ns();
        usage->cards[card].throttled_ns += verdict == HELD ? now - before : 0;
    }
}

static bool needs_tail(const struct record *record) {
    return captures || record->orphan || record->lane.stream == CU_STREAM_PER_THREAD;
}

void lanes_count(struct lane *lane, CUstream stream) {
    struct record *record = (struct record *)lane;
    HOLD(lock);
    if (lane->stream == stream && needs_tail(record) && !gauges[lane->card].unmetered) {
        CUstreamCaptureMode mode = relax();
        record->has_tail = mark(record, &record->tail, stream);
        unrelax(mode);
    }
    lane->launched++;
}

static bool has_work(struct record *record) {
    CUstream stream = record->lane.stream;
    if (needs_tail(record)) {
        bool busy = record->has_tail && REAL(cuEventQuery)(record->tail) == CUDA_ERROR_NOT_READY;
        /* After a capture, the stream itself is asked again. */
        record->pending = busy || (!record->orphan && stream != CU_STREAM_PER_THREAD);
        return busy;
    }
    CUcontext popped;
    bool pushed = is_default_stream(stream) && !REAL(cuCtxPushCurrent_v2)(record->context);
    record->pending = !is_capturing(stream) && REAL(cuStreamQuery)(stream) == CUDA_ERROR_NOT_READY;
    if (pushed)
        REAL(cuCtxPopCurrent_v2)(&popped);
    return record->pending;
}

bool lanes_have_work(unsigned card) {
    for (struct record *record = records; record < records + record_count; record++)
        if (record->context && record->lane.card == card && !is_quiet(record) && has_work(record))
            return true;
    return false;
}

static void end_sprint(struct record *record) {
    record->sprints = false;
    record->due = least(record->due, record->lane.launched + FREE_BATCH);
    record->lane.allowed = least(record->lane.allowed, record->due);
}

void lanes_look(struct activity *by_card) {
    HOLD(lock);
    memcpy(by_card, waits, limits->card_count * sizeof *waits);
    memset(waits, 0, limits->card_count * sizeof *waits);
    for (struct record *record = records; record < records + record_count; record++) {
        if (!record->context)
            continue;
        if (record->sprints)
            end_sprint(record);
        struct activity *activity = &by_card[record->lane.card];
        uint64_t launches = record->lane.launched - record->seen;
        record->seen += launches;
        record->pending |= launches > 0;
        activity->launches += launches;
        /* One busy stream settles it, unless records are running out. */
        if (record->pending && (!activity->busy || record->orphan || record_count == MAX_LANES)) {
            bool busy = has_work(record);
            activity->busy |= busy;
            record->lane.drained |= !busy;
        }
        /* The watcher may have taken the program's processor, and a short kernel ended since. */
        activity->busy |= launches && record->lane.awaited;
        if (record->orphan && !record->pending)
            retire(record);
    }
}

static CUresult destroy_stream(CUresult (*destroy)(CUstream), CUstream stream) {
    pthread_mutex_lock(&lock);
    struct record *record = is_default_stream(stream) ? NULL : find(stream, NULL);
    if (record) {
        CUstreamCaptureMode mode = relax();
        record->has_tail =
            !is_quiet(record) && !is_capturing(stream) && mark(record, &record->tail, stream);
        record->orphan = record->pending = true;
        record->lane.stream = NULL;
        if (!record->has_tail)
            retire(record);
        unrelax(mode);
    }
    pthread_mutex_unlock(&lock);
    return destroy(stream);
}

CUresult cuStreamDestroy(CUstream stream) { return destroy_stream(REAL(cuStreamDestroy), stream); }

CUresult cuStreamDestroy_v2(CUstream stream) {
    return destroy_stream(REAL(cuStreamDestroy_v2), stream);
}
