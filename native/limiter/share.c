#define _GNU_SOURCE
#include "share.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

const struct limits *limits;
struct usage *usage;
struct progress *progress;
struct marks *marks;
uint64_t usage_device;
unsigned own_slot;

static char folder[PATH_MAX];
static bool opened;
static _Atomic bool joined;
static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;

void say(const char *format, ...) {
    char line[PATH_MAX + 256] = "gpuallot: ";
    size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    va_end(arguments);
    length = strlen(line);
    line[length++] = '\n';
    if (write(STDERR_FILENO, line, length) < 0)
        return;
}

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

void sleep_ns(uint64_t nanoseconds) {
    nanosleep(&(struct timespec){(time_t)(nanoseconds / 1000000000), nanoseconds % 1000000000},
              NULL);
}

int open_beside(const char *name, int flags) {
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, flags | O_CLOEXEC | O_NONBLOCK);
}

bool lock_bytes(int file, short type, uint64_t start, uint64_t length) {
    struct flock lock = {.l_type = type, .l_start = (off_t)start, .l_len = (off_t)length};
    return fcntl(file, SET_FILE_LOCK, &lock) == 0;
}

static void *refuse_file(const char *name, const char *problem) {
    say("CUDA is closed to this process, because %s/%s can't be used: %s", folder, name, problem);
    return NULL;
}

static void *if_ours(const char *name, char *start, const char *magic) {
    if (memcmp(start, magic, 8) == 0 && *(uint32_t *)(start + 8) == LAYOUT_VERSION)
        return start;
    return refuse_file(name, "it is not in this limiter's format");
}

/* Copied, since a process dies if a file that it has mapped is cut short. */
static const struct limits *read_limits(void) {
    static _Alignas(
        struct limits) char copy[sizeof *limits + MAX_CARDS * sizeof *limits->cards + 1];
    int file = open_beside("limits", O_RDONLY);
    ssize_t size = file < 0 ? -1 : read(file, copy, sizeof copy);
    const char *problem = size < 0 ? strerror(errno) : "it is cut short";
    if (file >= 0)
        close(file);
    if (size < (ssize_t)sizeof *limits)
        return refuse_file("limits", problem);
    const struct limits *found = if_ours("limits", copy, LIMITS_MAGIC);
    if (found && (!found->card_count ||
                  (size_t)size != sizeof *found + found->card_count * sizeof *found->cards))
        return refuse_file("limits", "it has the wrong size");
    return found;
}

/* Any number of processes may do this at once, even while one that was quicker uses the file. It
 * is not done to books that a process has lost, whose memory would then count for nothing. */
static bool make_whole(int file, off_t size) {
    struct flock lock = {.l_type = F_WRLCK, .l_len = SLOTS};
    struct {
        char magic[8];
        uint32_t version;
    } head = {.version = LAYOUT_VERSION};
    memcpy(head.magic, USAGE_MAGIC, sizeof head.magic);
    /* With its room taken now, no write to the mapping can meet a full disk. */
    if (lseek(file, 0, SEEK_END) < size && !fcntl(file, GET_FILE_LOCK, &lock) &&
        lock.l_type == F_UNLCK && pwrite(file, &head, sizeof head, 0) == sizeof head &&
        fallocate(file, 0, 0, size) && errno == EOPNOTSUPP)
        return !ftruncate(file, size);
    return lseek(file, 0, SEEK_END) >= size;
}

static struct usage *map_usage(void) {
    size_t each = sizeof *usage->cards + sizeof *progress + sizeof *marks;
    size_t size = sizeof *usage + limits->card_count * each;
    int file = open_beside("usage", O_RDWR);
    if (file < 0)
        return refuse_file("usage", strerror(errno));
    struct stat status;
    /* Before 2.33, glibc has no symbol for this call. */
    if (!syscall(SYS_fstat, file, &status))
        usage_device = status.st_dev;
    bool whole = make_whole(file, (off_t)size);
    int protection = PROT_READ | PROT_WRITE;
    char *start = whole ? mmap(NULL, size, protection, MAP_SHARED, file, 0) : MAP_FAILED;
    const char *problem = whole ? strerror(errno) : "it is cut short";
    close(file);
    if (start == MAP_FAILED)
        return refuse_file("usage", problem);
    return if_ours("usage", start, USAGE_MAGIC);
}

static void before_fork(void) { pthread_mutex_lock(&joining); }
static void in_parent(void) { pthread_mutex_unlock(&joining); }

static void in_child(void) {
    joining = FRESH_MUTEX;
    joined = false;
    books_forget();
    probe_forget();
    pools_forget();
    graphs_forget();
    virtual_forget();
    lanes_forget();
    captures_forget();
    board_forget();
    meter_forget();
    holds_forget();
    background_forget();
    watcher_forget();
}

static void open_files(void) {
    Dl_info self;
    if (dladdr(folder, &self) && realpath(self.dli_fname, folder))
        *strrchr(folder, '/') = '\0';
    if (!(limits = read_limits()) || !(usage = map_usage()))
        return;
    progress = (struct progress *)&usage->cards[limits->card_count];
    marks = (struct marks *)&progress[limits->card_count];
    pthread_atfork(before_fork, in_parent, in_child);
    opened = true;
}

CUresult share_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_files);
    return opened ? CUDA_SUCCESS : CUDA_ERROR_NOT_PERMITTED;
}

static void clear_slot(unsigned slot) {
    usage->host_pids[slot] = 0;
    for (unsigned card = 0; card < limits->card_count; card++)
        usage->cards[card].held_bytes[slot] = 0;
}

void share_announce(void) {
    uint32_t count = usage->slot_count;
    while (count <= own_slot &&
           !atomic_compare_exchange_weak(&usage->slot_count, &count, own_slot + 1))
        ;
}

static const char *take_slot(int file) {
    for (own_slot = 0; !lock_bytes(file, F_WRLCK, own_slot, 1); own_slot++) {
        if (errno != EAGAIN && errno != EACCES)
            return strerror(errno);
        if (own_slot + 1 == SLOTS)
            return "too many of the container's processes use CUDA";
    }
    /* A mapping keeps the lock when the file is closed, and this one isn't inherited. So the lock
     * lasts exactly as long as the address space: no fork, exec or stray close can mislead it. */
    void *anchor = mmap(NULL, 1, PROT_NONE, MAP_SHARED, file, 0);
    if (anchor == MAP_FAILED || madvise(anchor, 1, MADV_DONTFORK))
        return strerror(errno);
    clear_slot(own_slot);
    share_announce();
    return NULL;
}

CUresult share_join(void) {
    if (joined)
        return CUDA_SUCCESS;
    TRY(share_open());
    HOLD(joining);
    if (joined)
        return CUDA_SUCCESS;
    int file = open_beside("usage", O_RDWR);
    const char *problem = file < 0 ? strerror(errno) : take_slot(file);
    if (file >= 0)
        close(file);
    if (problem)
        say("CUDA is closed to this process, which has no place in %s/usage: %s", folder, problem);
    joined = !problem;
    return problem ? CUDA_ERROR_NOT_PERMITTED : CUDA_SUCCESS;
}

uint64_t share_held(unsigned card) {
    uint64_t held = 0;
    /* Its own slot counts even in a file that has just been emptied and mended. */
    unsigned count = (unsigned)least(most(usage->slot_count, own_slot + 1), SLOTS);
    for (unsigned slot = 0; slot < count; slot++)
        held += usage->cards[card].held_bytes[slot];
    return held;
}

void share_reap(void) {
    int file = open_beside("usage", O_RDWR);
    if (file < 0)
        return;
    for (unsigned slot = 0; slot < least(usage->slot_count, SLOTS); slot++) {
        if (lock_bytes(file, F_WRLCK, slot, 1)) {
            clear_slot(slot);
            lock_bytes(file, F_UNLCK, slot, 1);
        }
    }
    close(file);
}

void share_note_peak(unsigned card, uint64_t held) {
    uint64_t limit = limits->cards[card].memory_bytes;
    if (least(held, limit) <= marks[card].peak_bytes)
        return;
    /* What processes held when they ended would count otherwise. */
    if (usage->slot_count > 1)
        share_reap();
    /* In whole MiB, so that a run of small blocks seldom comes this far. */
    raise_to(&marks[card].peak_bytes, (least(share_held(card), limit) + MIB - 1) / MIB * MIB);
}

/* The peak that this process last gave the agent. */
static _Atomic uint64_t reported_peaks[MAX_CARDS];

static void report_marks(int file, unsigned card) {
    struct marks *own = &marks[card];
    off_t place = (char *)own - (char *)usage;
    uint64_t peak_bytes = own->peak_bytes, launches = own->launches;
    struct marks all = {0};
    if (pread(file, &all, sizeof all, place) < 0)
        return;
    raise_to(&all.peak_bytes, peak_bytes);
    raise_to(&all.wanted_bytes, own->wanted_bytes);
    all.launches += launches;
    if (pwrite(file, &all, sizeof all, place) == sizeof all) {
        own->launches -= launches;
        reported_peaks[card] = peak_bytes;
    }
}

void share_report(unsigned card) {
    struct usage_card *used = &usage->cards[card];
    bool is_news = used->refusals || used->throttled_ns || marks[card].launches ||
                   marks[card].peak_bytes > reported_peaks[card];
    int file = is_news ? open_beside("counters", O_RDWR) : -1;
    if (file < 0)
        return;
    /* What isn't moved now, for want of the lock or of room, is moved next time. */
    if (lock_bytes(file, F_WRLCK, SLOTS + card, 1)) {
        off_t place = (char *)&used->refusals - (char *)usage;
        uint64_t refusals = used->refusals, throttled_ns = used->throttled_ns, sums[2] = {0};
        bool known = pread(file, sums, sizeof sums, place) >= 0;
        sums[0] += refusals;
        sums[1] += throttled_ns;
        if (known && pwrite(file, sums, sizeof sums, place) == sizeof sums) {
            used->refusals -= refusals;
            used->throttled_ns -= throttled_ns;
        }
        report_marks(file, card);
    }
    share_unlock_start(file);
}

int share_lock_start(unsigned card) {
    int file = open_beside("usage", O_RDWR);
    uint64_t deadline = now_ns() + limits->start_patience_ns;
    while (file >= 0 && !lock_bytes(file, F_WRLCK, SLOTS + card, 1) && now_ns() < deadline)
        sleep_ns(2 * MILLISECOND);
    return file;
}

void share_unlock_start(int file) {
    if (file >= 0) {
        /* Closing isn't enough, since a child may have been forked meanwhile. */
        lock_bytes(file, F_UNLCK, SLOTS, MAX_CARDS);
        close(file);
    }
}
