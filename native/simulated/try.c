/* cuda-try: a small CUDA program for the tour, the tests and the benchmark. It is linked to the
 * driver by name alone, and takes its steps from the command line, in order:
 *
 *   info                          the card's total and free memory, by CUDA and by NVML
 *   take ROUTE MIB                allocate; ROUTE is plain, ordered or pool
 *   free                          free the latest block
 *   churn ROUTE MIB TIMES         take and free; with 0 TIMES, until SIGUSR1
 *   busy CARDS SECONDS WORK SYNC  keep cards such as 0,1 busy, waiting after every SYNC launches
 *                                 (0: never). WORK is a kernel's length: nanoseconds on a
 *                                 simulated card, clock steps on a real one.
 *   time-launches TIMES           nanoseconds of this thread's CPU time for one empty launch
 *   time-pairs ROUTE TIMES LIVE   the same for one take and free, beside LIVE other blocks
 *   wait                          until a line or the end of the input
 *   sleep                         for good */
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

#define MIB (1024ULL * 1024ULL)
#define MAX_CARDS 16
#define MUST(call) must(call, #call)

/* It counts its own steps, and no clock, so time spent off the card isn't taken for work. */
static const char SPIN[] = ".version 6.0\n.target sm_50\n.address_size 64\n"
                           ".visible .entry spin(.param .u64 work) {\n"
                           "  .reg .pred more; .reg .u64 left; .reg .u32 tick;\n"
                           "  ld.param.u64 left, [work];\n"
                           "again:\n"
                           "  mov.u32 tick, %clock; sub.u64 left, left, 1;\n"
                           "  setp.gt.s64 more, left, 0; @more bra again;\n"
                           "  ret;\n}\n";

struct job {
    pthread_t thread;
    int card;
    double seconds;
    uint64_t work, sync, kernels;
};

static atomic_bool told_to_stop;
static CUdeviceptr latest;
static bool latest_is_plain;

static void must(CUresult result, const char *what) {
    if (result != CUDA_SUCCESS)
        errx(1, "CUDA error %d from %s", result, what);
}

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

static CUresult take(const char *route, size_t bytes) {
    static CUmemoryPool pool;
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    if ((latest_is_plain = strcmp(route, "plain") == 0))
        return cuMemAlloc(&latest, bytes);
    if (strcmp(route, "ordered") == 0)
        return cuMemAllocAsync(&latest, bytes, NULL);
    if (strcmp(route, "pool") != 0)
        errx(2, "%s is not a route", route);
    if (!pool)
        MUST(cuMemPoolCreate(&pool, &properties));
    return cuMemAllocFromPoolAsync(&latest, bytes, pool, NULL);
}

static void give_back(void) {
    MUST(latest_is_plain ? cuMemFree(latest) : cuMemFreeAsync(latest, NULL));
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

static void info(char **words) {
    size_t free_bytes, total;
    nvmlDevice_t device;
    nvmlMemory_t memory;
    (void)words;
    MUST(cuMemGetInfo(&free_bytes, &total));
    if (nvmlInit() || nvmlDeviceGetHandleByIndex(0, &device) ||
        nvmlDeviceGetMemoryInfo(first_instance(device), &memory))
        errx(1, "NVML doesn't answer");
    printf("CUDA: %llu of %llu MiB free; NVML: %llu of %llu\n", free_bytes / MIB, total / MIB,
           memory.free / MIB, memory.total / MIB);
}

static void take_step(char **words) {
    CUresult result = take(words[0], strtoull(words[1], NULL, 10) * MIB);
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
        MUST(take(words[0], strtoull(words[1], NULL, 10) * MIB));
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

static void time_launches(char **words) {
    CUfunction kernel = load_kernel();
    unsigned long times = strtoul(words[0], NULL, 10);
    double began = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    for (unsigned long i = 0; i < times; i++)
        MUST(launch(kernel, 0));
    printf("%.2f ns\n", (seconds_on(CLOCK_THREAD_CPUTIME_ID) - began) * 1e9 / (double)times);
}

static void time_pairs(char **words) {
    unsigned long times = strtoul(words[1], NULL, 10);
    for (unsigned long live = strtoul(words[2], NULL, 10); live; live--)
        MUST(take(words[0], 4096));
    double began = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    for (unsigned long i = 0; i < times; i++) {
        MUST(take(words[0], 4096));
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
    {"time-launches", 1, time_launches},
    {"time-pairs", 3, time_pairs},
    {"wait", 0, wait_for_line},
    {"sleep", 0, sleep_for_good},
};

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    MUST(cuInit(0));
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
