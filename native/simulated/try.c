/* cuda-try: a small CUDA program for the tour, the self-test, the tests and the benchmark. It is
 * linked to the driver by name alone, and takes its steps from the command line, in order:
 *
 *   info                          the card's total and free memory, by CUDA and by NVML
 *   take ROUTE MIB                allocate, by one of the routes of try_routes.h
 *   free                          free the latest block
 *   churn ROUTE MIB TIMES         take and free; with 0 TIMES, until SIGUSR1
 *   busy CARDS SECONDS WORK SYNC  keep cards such as 0,1 busy, waiting after every SYNC launches
 *                                 (0: never). WORK is a kernel's length: nanoseconds on a
 *                                 simulated card, steps of a loop on a real one.
 *   serve TIMES PAUSE KERNELS WORK SYNC
 *                                 TIMES requests of that many kernels, each after an idle spell of
 *                                 about PAUSE ms. Prints the milliseconds that each took.
 *   time-launches TIMES           nanoseconds of this thread's CPU time for one empty launch
 *   time-pairs ROUTE TIMES LIVE   the same for one take and free, beside LIVE other blocks
 *   wait                          until a line or the end of the input
 *   sleep                         for good
 *
 * `cuda-try cards` lists the UUIDs of CUDA's devices instead, and makes no context on any. */
#define _GNU_SOURCE
#include <cuda.h>
#include <err.h>
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "try_routes.h"

#define MAX_CARDS 16
#define UUID_TEXT 37

/* It counts its own steps, and no clock, so time spent off the card isn't taken for work. Each step
 * needs the last and the result is stored, or the driver's compiler would drop the loop. */
static const char SPIN[] = ".version 6.0\n.target sm_50\n.address_size 64\n"
                           ".visible .global .u32 result;\n"
                           ".visible .entry spin(.param .u64 work) {\n"
                           "  .reg .pred more; .reg .u64 left; .reg .u32 value;\n"
                           "  ld.param.u64 left, [work];\n"
                           "  cvt.u32.u64 value, left;\n"
                           "again:\n"
                           "  mad.lo.u32 value, value, value, 12345; sub.u64 left, left, 1;\n"
                           "  setp.gt.s64 more, left, 0; @more bra again;\n"
                           "  st.global.u32 [result], value;\n"
                           "  ret;\n}\n";

struct job {
    pthread_t thread;
    int card;
    double seconds;
    uint64_t work, sync, kernels;
};

static atomic_bool told_to_stop;
static struct block latest;

static double seconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void use_card(int card) {
    CUcontext context;
    MUST(cuDevicePrimaryCtxRetain(&context, card));
    MUST(cuCtxSetCurrent(context));
}

static CUfunction load_kernel(void) {
    CUmodule module;
    CUfunction kernel;
    MUST(cuModuleLoadData(&module, SPIN));
    MUST(cuModuleGetFunction(&kernel, module, "spin"));
    return kernel;
}

static CUresult launch(CUfunction kernel, uint64_t work) {
    return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&work}, NULL);
}

/* A refusal leaves the latest block as it was. */
static CUresult take(const struct route *route, size_t bytes) {
    struct block block = {.route = route, .bytes = bytes};
    TRY(route->take(&block));
    latest = block;
    return CUDA_SUCCESS;
}

static void give_back(void) {
    if (!latest.route)
        errx(2, "there is no block to free");
    latest.route->give_back(&latest);
    latest.route = NULL;
}

/* As NVML spells it after `GPU-` or `MIG-`. */
static void write_uuid(CUdevice device, char text[UUID_TEXT]) {
    CUuuid uuid;
    MUST(cuDeviceGetUuid(&uuid, device));
    for (unsigned i = 0; i < sizeof uuid.bytes; i++)
        text += sprintf(text, i >= 4 && i <= 10 && i % 2 == 0 ? "-%02x" : "%02x",
                        (unsigned char)uuid.bytes[i]);
}

static void list_cards(void) {
    int count;
    char uuid[UUID_TEXT];
    MUST(cuDeviceGetCount(&count));
    for (CUdevice device = 0; device < count; device++) {
        write_uuid(device, uuid);
        puts(uuid);
    }
}

/* Of a partitioned GPU, NVML tells a container only about its instances. */
static nvmlDevice_t first_instance(nvmlDevice_t gpu) {
    unsigned count = 0;
    nvmlDevice_t instance;
    nvmlDeviceGetMaxMigDeviceCount(gpu, &count);
    for (unsigned index = 0; index < count; index++)
        if (!nvmlDeviceGetMigDeviceHandleByIndex(gpu, index, &instance))
            return instance;
    return gpu;
}

/* NVML numbers cards in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES. */
static nvmlDevice_t card_in_nvml(void) {
    nvmlDevice_t device;
    char name[sizeof "GPU-" + UUID_TEXT] = "GPU-";
    write_uuid(0, name + strlen(name));
    if (nvmlInit())
        errx(1, "NVML doesn't answer");
    if (!nvmlDeviceGetHandleByUUID(memcpy(name, "MIG", 3), &device) ||
        !nvmlDeviceGetHandleByUUID(memcpy(name, "GPU", 3), &device))
        return device;
    /* A simulated card's name may be any text. */
    if (nvmlDeviceGetHandleByIndex(0, &device))
        errx(1, "NVML has no card");
    return first_instance(device);
}

static void info(char **words) {
    size_t free_bytes, total;
    nvmlMemory_t memory;
    (void)words;
    MUST(cuMemGetInfo(&free_bytes, &total));
    nvmlReturn_t result = nvmlDeviceGetMemoryInfo(card_in_nvml(), &memory);
    if (result && result != NVML_ERROR_NOT_SUPPORTED)
        errx(1, "NVML error %d from nvmlDeviceGetMemoryInfo", result);
    printf("CUDA: %llu of %llu MiB free; ", free_bytes / MIB, total / MIB);
    if (result)
        puts("NVML: not supported");
    else
        printf("NVML: %llu of %llu\n", memory.free / MIB, memory.total / MIB);
}

static void take_step(char **words) {
    CUresult result = take(route_named(words[0]), strtoull(words[1], NULL, 10) * MIB);
    if (result != CUDA_ERROR_OUT_OF_MEMORY)
        MUST(result);
    printf("%s MiB: %s\n", words[1], result ? "out of memory" : "allocated");
}

static void free_step(char **words) {
    (void)words;
    give_back();
    MUST(cuCtxSynchronize());
}

static void stop_churning(int signal_number) { told_to_stop = signal_number != 0; }

static void churn(char **words) {
    unsigned long done = 0, times = strtoul(words[2], NULL, 10);
    signal(SIGUSR1, stop_churning);
    for (; times ? done < times : !told_to_stop; done++) {
        MUST(take(route_named(words[0]), strtoull(words[1], NULL, 10) * MIB));
        free_step(NULL);
        if (!times)
            usleep(1000);
    }
    printf("took and freed %s MiB %lu times\n", words[1], done);
}

static void *keep_busy(void *argument) {
    struct job *job = argument;
    use_card(job->card);
    CUfunction kernel = load_kernel();
    double began = seconds_on(CLOCK_MONOTONIC);
    while (seconds_on(CLOCK_MONOTONIC) - began < job->seconds) {
        MUST(launch(kernel, job->work));
        if (++job->kernels && job->sync && job->kernels % job->sync == 0)
            MUST(cuCtxSynchronize());
    }
    MUST(cuCtxSynchronize());
    job->seconds = seconds_on(CLOCK_MONOTONIC) - began;
    return NULL;
}

static void busy(char **words) {
    struct job jobs[MAX_CARDS], *end = jobs;
    for (char *card = strtok(words[0], ","); card && end < jobs + MAX_CARDS;
         card = strtok(NULL, ",")) {
        *end = (struct job){.card = atoi(card), .seconds = atof(words[1])};
        end->work = strtoull(words[2], NULL, 10);
        end->sync = strtoull(words[3], NULL, 10);
        if (pthread_create(&end->thread, NULL, keep_busy, end))
            errx(1, "no thread");
        end++;
    }
    for (struct job *job = jobs; job < end; job++) {
        pthread_join(job->thread, NULL);
        printf("card %d: %lu kernels in %.4f s\n", job->card, job->kernels, job->seconds);
    }
}

static void serve(char **words) {
    CUfunction kernel = load_kernel();
    unsigned long kernels = strtoul(words[2], NULL, 10), sync = strtoul(words[4], NULL, 10);
    unsigned seed = 1;
    for (unsigned long times = strtoul(words[0], NULL, 10); times; times--) {
        /* Within a tenth, so as not to fall in step with a neighbour. */
        usleep((unsigned)(atof(words[1]) * (900 + rand_r(&seed) % 201)));
        double began = seconds_on(CLOCK_MONOTONIC);
        for (unsigned long count = 1; count <= kernels; count++) {
            MUST(launch(kernel, strtoull(words[3], NULL, 10)));
            if (count == kernels || (sync && count % sync == 0))
                MUST(cuCtxSynchronize());
        }
        printf("served in %.3f ms\n", (seconds_on(CLOCK_MONOTONIC) - began) * 1e3);
    }
}

static void time_launches(char **words) {
    CUfunction kernel = load_kernel();
    unsigned long times = strtoul(words[0], NULL, 10);
    double began = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    for (unsigned long i = 0; i < times; i++)
        MUST(launch(kernel, 0));
    printf("%.2f ns\n", (seconds_on(CLOCK_THREAD_CPUTIME_ID) - began) * 1e9 / (double)times);
}

static void time_pairs(char **words) {
    const struct route *route = route_named(words[0]);
    unsigned long times = strtoul(words[1], NULL, 10);
    for (unsigned long live = strtoul(words[2], NULL, 10); live; live--)
        MUST(take(route, 4096));
    double began = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    for (unsigned long i = 0; i < times; i++) {
        MUST(take(route, 4096));
        give_back();
    }
    printf("%.2f ns\n", (seconds_on(CLOCK_THREAD_CPUTIME_ID) - began) * 1e9 / (double)times);
}

static void wait_for_line(char **words) {
    (void)words;
    for (int next = 0; next != EOF && next != '\n';)
        next = getchar();
}

static void sleep_for_good(char **words) {
    while (words)
        pause();
}

static const struct {
    const char *name;
    int words;
    void (*run)(char **words);
} steps[] = {
    {"info", 0, info},
    {"take", 2, take_step},
    {"free", 0, free_step},
    {"churn", 3, churn},
    {"busy", 4, busy},
    {"serve", 5, serve},
    {"time-launches", 1, time_launches},
    {"time-pairs", 3, time_pairs},
    {"wait", 0, wait_for_line},
    {"sleep", 0, sleep_for_good},
};

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    MUST(cuInit(0));
    if (count == 2 && strcmp(words[1], "cards") == 0) {
        list_cards();
        return 0;
    }
    use_card(0);
    for (int at = 1; at < count;) {
        size_t step = 0;
        while (step < sizeof steps / sizeof *steps && strcmp(steps[step].name, words[at]))
            step++;
        if (step == sizeof steps / sizeof *steps || at + steps[step].words >= count)
            errx(2, "%s is not a step, or lacks its words", words[at]);
        steps[step].run(words + at + 1);
        at += 1 + steps[step].words;
    }
    return 0;
}
