/* The limiter's one thread, in processes that have made a context. It ticks the meters while there
 * is work, measures memory now and then, and otherwise sleeps. */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "books.h"
#include "compute.h"

/* A neighbour with a reservation is charged as if it were alone, until this process notices it. */
#define BUSY_DOZE_NS (20 * MILLISECOND)

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static bool started;
static _Atomic bool watched[MAX_CARDS], stopping, working;
static _Atomic uint32_t dozing;

void watcher_forget(void) {
    starting = FRESH_MUTEX;
    started = working = false;
    memset(watched, 0, sizeof watched);
}

void watcher_wake(void) {
    if (dozing && atomic_exchange(&dozing, 0))
        syscall(SYS_futex, &dozing, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void settle_metering(unsigned card) {
    gauges[card].unmetered = !is_reserved(card) && !is_background(card) && !board_is_read(card);
}

static void look_around(void) {
    pools_refresh();
    for (unsigned card = 0; card < limits->card_count; card++) {
        if (watched[card]) {
            settle_metering(card);
            share_report(card);
        }
        if (books_has_context(card))
            books_measure(card, limits->measure_ns);
    }
}

/* What the watcher is to do until its next tick. */
struct rest {
    bool awake, hurried, unmetered_work;
};

static struct rest tick(uint64_t now) {
    struct activity by_card[MAX_CARDS];
    struct rest rest = {0};
    lanes_look(by_card);
    for (unsigned card = 0; card < limits->card_count; card++) {
        if (!watched[card])
            continue;
        marks[card].launches += by_card[card].launches;
        if (gauges[card].unmetered && (by_card[card].busy || by_card[card].launches)) {
            settle_metering(card);
            rest.unmetered_work = true;
        }
        rest.awake |= meter_tick(card, &by_card[card], now);
        rest.hurried |= holds_hurry(card);
    }
    return rest;
}

/* True if a launch ended it. */
static bool doze(long nanoseconds) {
    dozing = 1;
    syscall(SYS_futex, &dozing, FUTEX_WAIT_PRIVATE, 1, &(struct timespec){0, nanoseconds}, NULL, 0);
    return !atomic_exchange(&dozing, 0);
}

static void *watch(void *unused) {
    unsigned seed = (unsigned)now_ns();
    uint64_t looked = 0, woken = 0;
    relax();
    for (working = true; !stopping; working = true) {
        if (now_ns() - looked >= DOZE_NS) {
            looked = now_ns();
            look_around();
        }
        uint64_t now = now_ns();
        struct rest rest = tick(now);
        working = false;
        /* Whoever woke it may still be inside a slow first launch. */
        if (!rest.awake && now - woken >= DOZE_NS) {
            if (!doze(rest.unmetered_work ? BUSY_DOZE_NS : DOZE_NS))
                continue;
            woken = now_ns();
        }
        /* At random, so as not to fall in step with a program's own rhythm. */
        uint64_t pause_ns = limits->tick_ns / 2 + (uint64_t)rand_r(&seed) % limits->tick_ns;
        sleep_ns(rest.hurried ? HURRIED_NS : pause_ns);
    }
    working = false;
    return unused;
}

/* Registered after the driver's own exit handlers, so it runs before they take the driver apart. */
static void stop(void) {
    stopping = true;
    for (unsigned tries = 0; working && tries < 1000; tries++)
        sleep_ns(MILLISECOND);
    for (unsigned card = 0; card < limits->card_count; card++)
        share_report(card);
}

static int start_thread(void) {
    pthread_t thread;
    sigset_t all, old;
    /* The program's signals are for its own threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    int error = pthread_create(&thread, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    if (!error) {
        pthread_setname_np(thread, "gpuallot");
        pthread_detach(thread);
        atexit(stop);
    }
    return error;
}

CUresult watcher_start(unsigned card) {
    if (watched[card])
        return CUDA_SUCCESS;
    find_all();
    HOLD(starting);
    if (watched[card])
        return CUDA_SUCCESS;
    int error = started ? 0 : start_thread();
    if (error) {
        say("CUDA is closed to this process, which can't start a thread: %s", strerror(error));
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    started = true;
    board_open(card);
    background_arrive(card);
    settle_metering(card);
    gauges[card].loose = gauges[card].unmetered;
    watched[card] = true;
    return CUDA_SUCCESS;
}
