#include "books.h"

#include <inttypes.h>
#include <string.h>

/* Two processes can each see the other's reservation, and both step back. */
#define ATTEMPTS 3
/* A process that grows is measured first, unless it just was and takes this small a part of the
 * room. The part allows for blocks that take several times their size. */
#define JUST_NS (20 * MILLISECOND)
#define SMALL_PART 16

struct account {
    uint64_t plain, managed, unseen, first_context;
    /* Open reservations; and all that `plain` has ever risen, and changed. They tell a measurement
     * what happened while it ran. */
    uint64_t open, risen, changes;
    uint64_t measured_at;
    /* The least that `plain` and `managed` have come to since then. */
    uint64_t lowest;
    /* What NVML showed for the container's other processes, and they had not yet found. */
    uint64_t unpublished;
    _Atomic unsigned contexts;
};

_Atomic unsigned books_unsettled;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct account accounts[MAX_CARDS];
static struct table tables[SPACES];

void books_forget(void) {
    lock = FRESH_MUTEX;
    books_unsettled = 0;
    memset(accounts, 0, sizeof accounts);
    memset(tables, 0, sizeof tables);
}

static uint64_t held(unsigned card) {
    return accounts[card].plain + accounts[card].managed + accounts[card].unseen;
}

static void publish(unsigned card, memory_order order) {
    atomic_store_explicit(&usage->cards[card].held_bytes[own_slot], held(card), order);
}

static void change(unsigned card, enum kind kind, uint64_t from, uint64_t to, memory_order order) {
    struct account *account = &accounts[card];
    if (kind == POOLED || from == to)
        return;
    *(kind == MANAGED ? &account->managed : &account->plain) += to - from;
    account->risen += kind == PLAIN ? excess(to, from) : 0;
    account->lowest = least(account->lowest, account->plain + account->managed);
    account->changes++;
    publish(card, order);
}

static uint64_t room(unsigned card) {
    return excess(limits->cards[card].memory_bytes, share_held(card) + accounts[card].unpublished);
}

uint64_t books_room(unsigned card) {
    HOLD(lock);
    return room(card);
}

static bool is_stale(unsigned card, uint64_t bytes, uint64_t left) {
    const struct account *account = &accounts[card];
    uint64_t growth = account->plain + account->managed - account->lowest + least(bytes, left);
    return growth > left / SMALL_PART ||
           (growth >= PAGE && now_ns() - account->measured_at > JUST_NS);
}

static bool take(unsigned card, enum kind kind, uint64_t bytes, uint64_t left) {
    uint64_t limit = limits->cards[card].memory_bytes;
    if (bytes) {
        /* The smallest block may need a new page. */
        if (most(bytes, PAGE) > left)
            return false;
        /* Write, then read: of two processes that race, at least one sees the other. */
        change(card, kind, 0, bytes, memory_order_seq_cst);
        uint64_t all = share_held(card);
        if (all > limit) {
            change(card, kind, bytes, 0, memory_order_release);
            return false;
        }
        share_note_peak(card, all);
    }
    accounts[card].open++;
    /* Even with no bytes: a pool may have shrunk unnoticed, and be about to grow back. */
    accounts[card].changes++;
    return true;
}

bool books_try(unsigned card, enum kind kind, uint64_t bytes) {
    HOLD(lock);
    return take(card, kind, bytes, bytes ? room(card) : 0);
}

void books_prepare(unsigned card, uint64_t bytes) {
    pthread_mutex_lock(&lock);
    bool stale = is_stale(card, bytes, room(card));
    pthread_mutex_unlock(&lock);
    if (stale)
        books_measure(card, 0);
}

/* Said once, since frameworks find their limits by running into them. */
static void refuse(unsigned card, const char *what, uint64_t bytes) {
    static _Atomic bool told;
    /* A size may be any number, and the sum must not wrap. */
    raise_to(&marks[card].wanted_bytes, share_held(card) + least(bytes, UINT64_MAX / 2));
    usage->cards[card].refusals++;
    share_report(card);
    if (atomic_exchange(&told, true))
        return;
    const struct limits_card *share = &limits->cards[card];
    uint64_t held_mib = share_held(card) / MIB, limit_mib = share->memory_bytes / MIB;
    if (what)
        say("refused %s: with it this container holds %" PRIu64 " MiB of %.96s, and its share is "
            "%" PRIu64 " MiB",
            what, held_mib, share->name, limit_mib);
    else
        say("refused %" PRIu64 " MiB more: this container holds %" PRIu64 " MiB of %.96s, and its "
            "share is %" PRIu64 " MiB",
            (uint64_t)(round_up(bytes, MIB) / MIB), held_mib, share->name, limit_mib);
}

bool books_insist(unsigned card, enum kind kind, uint64_t bytes) {
    for (unsigned attempt = 0; attempt < ATTEMPTS; attempt++) {
        if (attempt)
            sleep_ns(20000 * (1 + own_slot % 8));
        share_reap();
        books_measure(card, 0);
        if (books_try(card, kind, bytes))
            return true;
    }
    refuse(card, NULL, bytes);
    return false;
}

CUresult books_reserve(unsigned card, enum kind kind, uint64_t bytes) {
    pthread_mutex_lock(&lock);
    uint64_t left = room(card);
    bool taken = !is_stale(card, bytes, left) && take(card, kind, bytes, left);
    pthread_mutex_unlock(&lock);
    if (taken)
        return CUDA_SUCCESS;
    books_measure(card, 0);
    if (books_try(card, kind, bytes))
        return CUDA_SUCCESS;
    /* The driver does the same before it gives up. */
    pools_trim(card);
    return books_insist(card, kind, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void books_settle(unsigned card, enum kind kind, uint64_t reserved, uint64_t taken) {
    HOLD(lock);
    change(card, kind, reserved, taken, memory_order_release);
    accounts[card].open--;
}

void books_refund(unsigned card, uint64_t bytes) {
    HOLD(lock);
    change(card, PLAIN, bytes, 0, memory_order_release);
}

void books_enter(enum space space, struct block block) {
    HOLD(lock);
    accounts[block.card].open--;
    /* With no place in the table the block stays charged for good, which is the safe side. */
    struct block *place = table_place(&tables[space], block.key);
    if (place) {
        /* An address that is given out again was freed in some way that we don't see. */
        change(place->card, place->kind, place->bytes, 0, memory_order_release);
        *place = block;
    }
}

bool books_withdraw(enum space space, uint64_t key, struct block *block) {
    HOLD(lock);
    struct block *found = table_find(&tables[space], key);
    if (!found)
        return false;
    *block = *found;
    table_remove(&tables[space], found);
    accounts[block->card].open++;
    return true;
}

bool books_has_context(unsigned card) { return accounts[card].contexts > 0; }

uint64_t books_overhead(unsigned card) {
    uint64_t others = 0, each = usage->cards[card].context_bytes;
    each = each ? each : limits->context_bytes;
    for (unsigned slot = 0; slot < least(usage->slot_count, SLOTS); slot++)
        others += slot == own_slot ? 0 : least(usage->cards[card].held_bytes[slot], each);
    HOLD(lock);
    return others + accounts[card].unseen / most(accounts[card].contexts, 1);
}

/* Some sandboxes show all of a container's processes to NVML as one. */
static uint64_t held_under_same_pid(unsigned card) {
    uint64_t bytes = 0;
    for (unsigned slot = 0; slot < least(usage->slot_count, SLOTS); slot++)
        if (slot != own_slot && usage->host_pids[slot] == usage->host_pids[own_slot])
            bytes += usage->cards[card].held_bytes[slot];
    return bytes;
}

/* True if NVML answered and nothing moved meanwhile. */
static bool measure(unsigned card) {
    struct account *account = &accounts[card];
    uint64_t seen, unpublished = 0;
    pthread_mutex_lock(&lock);
    uint64_t plain = account->plain, risen = account->risen, changes = account->changes;
    bool still = !account->open;
    account->measured_at = now_ns();
    account->lowest = account->plain + account->managed;
    pthread_mutex_unlock(&lock);
    bool answered = probe_bytes(card, &seen, &unpublished);
    /* A pool that has shrunk unnoticed would make the rest look smaller than it is. */
    pools_refresh();
    HOLD(lock);
    still = still && !account->open && !books_unsettled && changes == account->changes;
    account->unpublished = unpublished;
    if (answered) {
        /* While allocations come and go, only a lower bound can be had. */
        uint64_t unseen = excess(seen, plain + account->risen - risen + held_under_same_pid(card));
        /* Should the books ever be ahead of the driver, the context is there all the same. */
        unseen = most(unseen, account->first_context);
        account->unseen = still ? unseen : most(unseen, account->unseen);
    } else if (!usage->host_pids[own_slot]) {
        account->unseen = account->contexts * limits->context_bytes;
    }
    /* Again, in case the file has been emptied and mended. */
    if (account->contexts)
        share_announce();
    publish(card, memory_order_release);
    share_note_peak(card, share_held(card));
    return answered && still;
}

void books_measure(unsigned card, uint64_t max_age_ns) {
    pthread_mutex_lock(&lock);
    bool due = now_ns() - accounts[card].measured_at >= max_age_ns;
    pthread_mutex_unlock(&lock);
    if (due)
        measure(card);
}

bool books_within_limit(unsigned card, const char *what) {
    uint64_t limit = limits->cards[card].memory_bytes;
    measure(card);
    if (share_held(card) > limit)
        share_reap();
    if (share_held(card) <= limit)
        return true;
    refuse(card, what, 0);
    return false;
}

uint64_t books_add_context(unsigned card, CUcontext context, uint64_t reserved) {
    struct account *account = &accounts[card];
    probe_identify(card, context);
    pthread_mutex_lock(&lock);
    bool first = !account->contexts++ && !account->plain;
    /* A guess, which stands until the process is still enough to be measured. */
    account->unseen += reserved ? reserved : limits->context_bytes;
    account->changes++;
    change(card, PLAIN, reserved, 0, memory_order_release);
    account->open--;
    pthread_mutex_unlock(&lock);
    bool exact = measure(card);
    HOLD(lock);
    return exact && first ? (account->first_context = account->unseen) : 0;
}

/* What was allocated under a green context bears that one's name, and lasts as long as the primary
 * one. So a card's last context takes all with it. */
static bool ends_with(const struct block *block, unsigned card, CUcontext context) {
    return block->kind != POOLED && block->card == card &&
           (block->owner == (uintptr_t)context || !accounts[card].contexts);
}

void books_drop_context(unsigned card, CUcontext context) {
    pthread_mutex_lock(&lock);
    accounts[card].contexts -= accounts[card].contexts > 0;
    for (struct table *table = tables; table < tables + SPACES; table++) {
        for (size_t i = 0; i < table->size; i++) {
            struct block *block = &table->blocks[i];
            while (block->key && ends_with(block, card, context)) {
                change(block->card, block->kind, block->bytes, 0, memory_order_release);
                table_remove(table, block);
            }
        }
    }
    accounts[card].first_context = 0;
    accounts[card].changes++;
    pthread_mutex_unlock(&lock);
    measure(card);
}
