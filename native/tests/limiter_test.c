/* The limiter's own sources, linked into one program over the simulated driver. Built with
 * sanitizers. It runs beside the files of a share of two cards: 4096 MiB of each, with 50% of
 * the second, and the first in the background. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../limiter/books.h"
#include "../limiter/compute.h"

#define MUST(call) assert((call) == CUDA_SUCCESS)
#define THREADS 4
#define KEYS 3000

/* The caller compares this with what it wrote. */
static void print_layout(void) {
    const uint64_t *settings = &limits->batch_ns;
    printf("%u", limits->batch_launches);
    for (; settings <= &limits->context_bytes; settings++)
        printf(" %lu", *settings);
    const struct limits_card *last = &limits->cards[limits->card_count - 1];
    printf("\n%lu %lu %lu %lu", limits->tick_ns, limits->bank_ns, limits->patience_ns,
           limits->measure_ns);
    printf("\n%s %u %lu %u %u", last->name, last->uuid[15], last->memory_bytes, last->share,
           last->ceiling);
    printf("\n%zu\n", (size_t)((char *)&marks[limits->card_count] - (char *)usage));
}

static void test_the_table_against_an_array(void) {
    static uint64_t model[KEYS];
    struct table table = {0};
    unsigned seed = 1;
    for (uint64_t step = 1; step < 300000; step++) {
        uint64_t index = (uint64_t)rand_r(&seed) % (step < 150000 ? KEYS : KEYS / 50);
        uint64_t key = (index + 1) << (index % 2 ? 9 : 38);
        struct block *found = table_find(&table, key);
        assert(found ? found->bytes == model[index] : !model[index]);
        if (found && rand_r(&seed) % 2) {
            table_remove(&table, found);
            model[index] = 0;
        } else {
            table_place(&table, key)->bytes = model[index] = step;
        }
    }
    size_t count = 0;
    for (unsigned i = 0; i < KEYS; i++)
        count += model[i] != 0;
    assert(count == table.count && !table_place(&table, 0));
    free(table.blocks);
}

/* The parts add up to the card. Those who want more than they get have the same, and what nobody
 * wants is shared equally. */
static void test_splitting_a_card(void) {
    unsigned seed = 2;
    for (int round = 0; round < 2000; round++) {
        double wants[8], turned[8], wanted = 0, given = 0, level = 0;
        unsigned count = 1 + (unsigned)rand_r(&seed) % 8;
        for (unsigned i = 0; i < count; i++)
            wanted += wants[i] = rand_r(&seed) % 3 ? (1 + rand_r(&seed) % 30) / 63.0 : 1;
        for (unsigned own = 0; own < count; own++) {
            for (unsigned i = 0; i < count; i++)
                turned[i] = wants[(own + i) % count];
            double part = meter_split(turned, count);
            if (wanted < 1 + 1e-9)
                assert(fabs(part - wants[own] - (1 - wanted) / count) < 1e-9);
            else
                assert(part > 0 && part <= wants[own]);
            assert(part >= wants[own] || level == 0 || fabs(part - level) < 1e-9);
            level = part < wants[own] ? part : level;
            given += part;
        }
        assert(fabs(given - 1) < 1e-9);
    }
}

/* A batch fits its time, unless one kernel doesn't, and never more than doubles. */
static void test_sizing_a_background_batch(void) {
    unsigned seed = 3;
    for (int round = 0; round < 2000; round++) {
        uint64_t kernel_ns = 1ULL << rand_r(&seed) % 30, size = 1;
        for (int batch = 0; batch < 10; batch++) {
            uint64_t next = background_size(size, size, size * kernel_ns, 0);
            assert(next >= 1 && next <= 2 * size && next <= limits->batch_launches);
            assert(next == 1 || next * kernel_ns <= limits->background_batch_ns);
            size = next;
        }
        assert(size == limits->batch_launches ||
               (size + 1) * kernel_ns > limits->background_batch_ns);
        assert(background_size(size, size, 3 * size * kernel_ns, 2) == size);
    }
}

/* As a limiter of any release posts it, from a descriptor of its own. */
static struct survey survey_beside(uint64_t said, uint64_t age_ns) {
    struct survey survey = {0};
    uint64_t now = now_ns(), time = (now - age_ns) >> 27 & 0x3fff;
    int file = open_beside("card0", O_RDONLY);
    assert(lock_bytes(file, F_RDLCK, 1 << 24, 1 + (time << 7 | said)));
    board_survey(0, now, &survey);
    close(file);
    return survey;
}

static void test_whom_a_background_share_yields_to(void) {
    assert(survey_beside(0, 0).foreground && survey_beside(63, 0).foreground);
    assert(survey_beside(1 << 21 | 64, 0).foreground);
    assert(!survey_beside(63, 2000 * MILLISECOND).foreground);
    struct survey peer = survey_beside(1 << 22 | 63, 0);
    assert(!peer.foreground && peer.background_count == 1 && peer.count == 2);
}

static size_t free_bytes(void) {
    size_t room, total;
    MUST(cuMemGetInfo_v2(&room, &total));
    assert(total == 4096 * MIB);
    return room;
}

static void use_card(CUdevice device) {
    CUcontext context;
    MUST(cuDevicePrimaryCtxRetain(&context, device));
    MUST(cuCtxSetCurrent(context));
}

static _Atomic int holders[2], refusals;

/* Only one block of 2000 MiB fits on a card. */
static void hold_briefly(CUdevice device, CUresult result) {
    assert(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY);
    refusals += result != CUDA_SUCCESS;
    if (!result) {
        assert(++holders[device] == 1);
        usleep(200);
        holders[device]--;
    }
}

static void allocate_by_every_route(CUdevice device, CUstream stream) {
    CUdeviceptr address;
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp where = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, {device}}};
    CUresult result;
    hold_briefly(device, result = cuMemAlloc_v2(&address, 2000 * MIB));
    if (!result)
        MUST(cuMemFree_v2(address));
    hold_briefly(device, result = cuMemAllocAsync(&address, 2000 * MIB, stream));
    if (!result)
        MUST(cuMemFreeAsync(address, stream));
    hold_briefly(device, result = cuMemCreate(&handle, 2000 * MIB, &where, 0));
    if (!result)
        MUST(cuMemRelease(handle));
}

static void launch(CUfunction kernel, CUstream stream, int times) {
    uint64_t work = 20000;
    for (int i = 0; i < times; i++)
        MUST(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&work}, NULL));
}

static void replay_a_graph(CUfunction kernel, CUstream stream) {
    CUgraph graph;
    CUgraphExec made;
    CUdeviceptr address;
    MUST(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    MUST(cuMemAllocAsync(&address, MIB, stream));
    launch(kernel, stream, 3);
    MUST(cuMemFreeAsync(address, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphInstantiateWithFlags(&made, graph, 0));
    /* Another thread's pool may be over the limit for a moment, until that is undone. */
    CUresult result = cuGraphLaunch(made, stream);
    assert(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY);
    refusals += result != CUDA_SUCCESS;
    MUST(cuGraphExecDestroy(made));
    MUST(cuGraphDestroy(graph));
}

static void *do_everything(void *argument) {
    CUdevice device = (CUdevice)(uintptr_t)argument % 2;
    CUmodule module;
    CUfunction kernel;
    use_card(device);
    MUST(cuModuleLoadData(&module, ""));
    MUST(cuModuleGetFunction(&kernel, module, "spin"));
    for (int round = 0; round < 60; round++) {
        CUstream stream;
        MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        allocate_by_every_route(device, stream);
        replay_a_graph(kernel, stream);
        launch(kernel, stream, 40);
        launch(kernel, round % 2 ? NULL : CU_STREAM_PER_THREAD, 40);
        if (round % 3 == 0)
            MUST(cuStreamSynchronize(stream));
        MUST(cuStreamDestroy_v2(stream));
    }
    MUST(cuModuleUnload(module));
    return NULL;
}

static void test_threads_at_once(void) {
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        assert(pthread_create(&threads[i], NULL, do_everything, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert(refusals > 0 &&
           usage->cards[0].refusals + usage->cards[1].refusals == (unsigned)refusals);
    for (CUdevice device = 0; device < 2; device++) {
        assert(marks[device].peak_bytes >= 2302 * MIB && marks[device].peak_bytes <= 4096 * MIB);
        assert(marks[device].launches > 0);
        use_card(device);
        MUST(cuCtxSynchronize());
        MUST(cuDeviceGraphMemTrim(device));
        books_measure((unsigned)device, 0);
        assert(free_bytes() == (4096 - 302) * MIB);
    }
}

/* More streams than there are lanes, in a context that is destroyed under the watcher. */
static void test_a_context_that_ends_with_work_in_flight(CUdevice device) {
    static CUstream streams[300];
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    MUST(cuModuleLoadData(&module, ""));
    MUST(cuModuleGetFunction(&kernel, module, "spin"));
    MUST(cuCtxCreate_v4(&context, NULL, 0, device));
    for (unsigned i = 0; i < 300; i++) {
        MUST(cuStreamCreate(&streams[i], 0));
        launch(kernel, streams[i], 2);
    }
    launch(kernel, NULL, 100);
    MUST(cuCtxDestroy_v2(context));
    usleep(20000);
    MUST(cuModuleUnload(module));
}

static void test_a_child_has_no_part_in_its_parent(void) {
    CUdeviceptr address;
    int status;
    if (!fork())
        _exit(cuMemAlloc_v2(&address, MIB) != CUDA_ERROR_NOT_INITIALIZED);
    assert(wait(&status) > 0 && status == 0);
}

int main(void) {
    MUST(cuInit(0));
    print_layout();
    test_the_table_against_an_array();
    test_splitting_a_card();
    test_sizing_a_background_batch();
    test_threads_at_once();
    test_whom_a_background_share_yields_to();
    for (CUdevice device = 0; device < 2; device++)
        test_a_context_that_ends_with_work_in_flight(device);
    test_a_child_has_no_part_in_its_parent();
    puts("ok");
    return 0;
}
