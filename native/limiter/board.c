/* How the tenants of a card tell each other what they are doing: by read locks on one empty,
 * read-only file. Such locks block nobody and die with their holder, and there is nothing that a
 * neighbour could corrupt or truncate.
 *
 * Byte 0 is locked by every process with a reservation or a background share, and asks the others
 * to post. A process with something to say locks a range that starts at its own place, and whose
 * length is the message:
 *
 *   start    (1 + tenant * SLOTS + slot) << 24
 *   length   1 + (background << 22 | reserved << 21 | time << 7 | claim << 6 | want in 63rds)
 *
 * The time is in units of 2^27 ns, modulo 2^14. `reserved` marks a claim that shares with no
 * reservation yield to. Background shares yield to any message that isn't marked `background`, even
 * one that holds only the time. Readers ignore the higher bits.
 *
 * Limiters of different releases share cards, so this meaning is fixed. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "compute.h"

#define PLACE_BITS 24
#define TIME_SHIFT 27
#define TIME_MASK 0x3fff
#define FULL 63
#define CLAIM 64
#define RESERVED (1 << 21)
#define BACKGROUND (1 << 22)
/* A message that is a second old is from a stopped process. */
#define STALE 8

/* Each descriptor plus one. */
static _Atomic int files[MAX_CARDS];
static _Atomic uint64_t posted[MAX_CARDS];
static pthread_mutex_t posting = PTHREAD_MUTEX_INITIALIZER;

void board_forget(void) {
    posting = FRESH_MUTEX;
    for (unsigned card = 0; card < MAX_CARDS; card++) {
        if (files[card])
            close(files[card] - 1);
        files[card] = 0;
        posted[card] = 0;
    }
}

void board_open(unsigned card) {
    char name[16];
    snprintf(name, sizeof name, "card%u", card);
    int file = open_beside(name, O_RDONLY);
    if (file >= 0 && (is_reserved(card) || is_background(card)))
        lock_bytes(file, F_RDLCK, 0, 1);
    files[card] = file + 1;
}

/* Some lock of another's in the range, if there is one. */
static bool find_lock(unsigned card, uint64_t start, uint64_t end, struct flock *lock) {
    *lock =
        (struct flock){.l_type = F_WRLCK, .l_start = (off_t)start, .l_len = (off_t)(end - start)};
    return start < end && !fcntl(files[card] - 1, GET_FILE_LOCK, lock) && lock->l_type != F_UNLCK;
}

bool board_is_read(unsigned card) {
    struct flock lock;
    return find_lock(card, 0, 1, &lock);
}

/* Containers with the same limits are different tenants where each has a tmpfs for its books. */
static uint64_t tenant(void) { return (limits->tenant ^ usage_device) & ((1U << TENANT_BITS) - 1); }

static void post(unsigned card, struct notice notice, uint64_t now) {
    uint64_t start = (1 + tenant() * SLOTS + own_slot) << PLACE_BITS;
    uint64_t said =
        notice.want > 0 ? most(1, least((uint64_t)(notice.want * FULL + 0.5), FULL)) : 0;
    said |= notice.claim ? CLAIM : 0;
    said |= notice.claim && is_reserved(card) ? RESERVED : 0;
    said |= said && is_background(card) ? BACKGROUND : 0;
    bool speaks = said || notice.present;
    uint64_t length = speaks ? 1 + ((now >> TIME_SHIFT & TIME_MASK) << 7 | said) : 0;
    if (length > posted[card])
        lock_bytes(files[card] - 1, F_RDLCK, start, length);
    else if (length < posted[card])
        lock_bytes(files[card] - 1, F_UNLCK, start + length, posted[card] - length);
    posted[card] = length;
}

void board_post(unsigned card, struct notice notice, uint64_t now) {
    HOLD(posting);
    post(card, notice, now);
}

void board_announce(unsigned card, uint64_t now) {
    if (posted[card])
        return;
    HOLD(posting);
    if (!posted[card])
        post(card, (struct notice){.present = true}, now);
}

/* The kernel gives the locks in no order, so each one found splits the range. */
static void read_range(unsigned card, uint64_t start, uint64_t end, uint64_t now, unsigned *budget,
                       struct survey *survey) {
    struct flock lock;
    while (*budget && find_lock(card, start, end, &lock)) {
        uint64_t place = (uint64_t)lock.l_start >> PLACE_BITS, message = (uint64_t)lock.l_len - 1;
        --*budget;
        /* One ahead allows for a neighbour that read the clock later. */
        if ((((now >> TIME_SHIFT) + 1 - (message >> 7)) & TIME_MASK) <= STALE) {
            if (message & FULL)
                survey->wants[survey->count++] = (double)(message & FULL) / FULL;
            survey->foreground |= !(message & BACKGROUND);
            survey->background_count += (message & BACKGROUND) != 0;
            if (message & CLAIM && (place - 1) / SLOTS != tenant()) {
                survey->claimed = true;
                survey->reserved |= (message & RESERVED) != 0;
                survey->reserved_busy |= message & RESERVED && message & FULL;
            }
        }
        read_range(card, start, place << PLACE_BITS, now, budget, survey);
        start = most(start, (place + 1) << PLACE_BITS);
    }
}

/* With no board, a container pays for all of its busy time, never bursts, and if it is
 * background always yields. */
void board_survey(unsigned card, uint64_t now, struct survey *survey) {
    unsigned budget = MAX_NEIGHBOURS;
    survey->count = 1;
    survey->claimed = survey->foreground = !files[card];
    read_range(card, 1ULL << PLACE_BITS, INT64_MAX, now, &budget, survey);
}
