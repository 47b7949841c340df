/* The simulated NVML, run from a folder that has a driver's layout. Built with sanitizers. */
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <nvml.h>
#include <pthread.h>
#include <string.h>

#include "../simulated/cards.h"

#define HEADER "gpuallot-simulated 1 580.65.06\n"
#define ROW "0 100 5 ok 0000:01:00.0 GPU-0 A card\n"

static struct sim_machine machine;

static bool parses(const char *text) {
    FILE *table = fmemopen((void *)text, strlen(text), "r");
    bool parsed = sim_parse(table, &machine);
    fclose(table);
    return parsed;
}

static void test_the_table(void) {
    static char many[sizeof HEADER + (SIM_MAX_CARDS + 1) * sizeof ROW] = HEADER, wide[900];
    assert(parses(HEADER ROW) && machine.count == 1);
    assert(strcmp(machine.cards[0].model, "A card") == 0);
    assert(!parses("gpuallot-simulated 2 580\n" ROW));
    assert(!parses(HEADER "0 100 5 odd 0000:01:00.0 GPU-0 A card\n"));
    assert(!parses(HEADER "0 100\n"));
    for (int i = 0; i <= SIM_MAX_CARDS; i++)
        strcat(many, ROW);
    assert(!parses(many));
    snprintf(wide, sizeof wide, HEADER "0 1 0 ok 0000:01:00.0 GPU-0 %0700d\n", 0);
    assert(parses(wide) && strlen(machine.cards[0].model) == 95);
}

static void befalls(const char *text) {
    FILE *faults = fmemopen((void *)text, strlen(text), "r");
    sim_parse_faults(faults, &machine);
    fclose(faults);
}

static void test_faults(void) {
    const struct sim_card *card = &machine.cards[0];
    assert(parses(HEADER ROW));
    befalls("\nGPU-0\nGPU-1 lost\nGPU-0 odd 99999999999999999999999\n");
    assert(card->state == SIM_OK && !card->faults.xid_count);
    for (int i = 0; i < 3 * SIM_KEPT_XIDS; i++)
        befalls("GPU-0 xid 94\n");
    befalls("GPU-0 remap-failed\nGPU-0 ecc-uncorrected\nGPU-0 wants-reboot\nGPU-0 reset\n");
    assert(card->state == SIM_FAULTY && card->faults.wants_reboot);
    assert(!card->faults.ecc && card->faults.ecc_ever == 1);
    befalls("GPU-0 repair 7\n");
    assert(card->state == SIM_OK && !card->faults.wants_reboot && card->faults.loaded_ms == 7);
}

static void test_instances(void) {
#define INSTANCE(index) "instance " #index " 3 0 0 1 1 14 1 1 0 0 0 9728 MIG-0 1g.10gb\n"
    assert(!parses(HEADER INSTANCE(0)) && !parses(HEADER "mig\n"));
    assert(!parses(HEADER ROW INSTANCE(0)) && !parses(HEADER ROW "mig\n" INSTANCE(8)));
    assert(parses(HEADER ROW "mig\n" INSTANCE(7) "1 100 5 ok 0000:02:00.0 GPU-1 A card\n"));
    assert(machine.count == 3 && strcmp(machine.cards[1].model, "A card MIG 1g.10gb") == 0);
    befalls("GPU-0 xid 48 3\nGPU-0 lost\n");
    const struct sim_xid *xid = machine.cards[0].faults.xids;
    assert(xid->gpu_instance == 3 && xid->compute_instance == SIM_NO_INSTANCE);
    assert(machine.cards[1].state == SIM_LOST && machine.cards[2].state == SIM_OK);
    assert(!parses(HEADER ROW "partition 15 0 0 1\n") && !parses(HEADER ROW "partition 1 0 99 1\n"));
    assert(!parses(HEADER ROW "profile 18 1 1 127 14 1 0 0 0 0 9728 1g.10gb\n"));
    assert(parses(HEADER ROW "profile 2 3 4 17 42 3 2 0 0 0 40192 3g.40gb\npartition 1 2 4 4\n"));
    assert(machine.layouts[0].profiles[2].mib == 40192 && machine.layouts[0].partitions[1].exists);
}

static void *use_the_library(void *unused) {
    for (int round = 0; round < 50; round++) {
        unsigned count;
        char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
        nvmlDevice_t device;
        nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
        assert(nvmlInit_v2() == NVML_SUCCESS);
        assert(nvmlDeviceGetCount_v2(&count) == NVML_SUCCESS && count == 2);
        assert(nvmlDeviceGetHandleByIndex_v2(1, &device) == NVML_ERROR_GPU_IS_LOST);
        assert(nvmlDeviceGetHandleByIndex_v2(2, &device) == NVML_ERROR_INVALID_ARGUMENT);
        assert(nvmlDeviceGetHandleByIndex_v2(0, &device) == NVML_SUCCESS);
        assert(nvmlDeviceGetUUID(device, uuid, 4) == NVML_ERROR_INSUFFICIENT_SIZE);
        assert(nvmlDeviceGetUUID(device, NULL, 96) == NVML_ERROR_INVALID_ARGUMENT);
        assert(nvmlDeviceGetUUID(device, uuid, sizeof uuid) == NVML_SUCCESS);
        assert(nvmlDeviceGetMemoryInfo_v2(device, &memory) == NVML_SUCCESS);
        assert(memory.total == 143810ULL << 20 && memory.reserved == 450ULL << 20);
        assert(nvmlShutdown() == NVML_SUCCESS);
    }
    return unused;
}

int main(void) {
    pthread_t threads[4];
    unsigned count;
    test_the_table();
    test_faults();
    test_instances();
    for (int i = 0; i < 4; i++)
        assert(pthread_create(&threads[i], NULL, use_the_library, NULL) == 0);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    assert(nvmlDeviceGetCount_v2(&count) == NVML_ERROR_UNINITIALIZED);
    puts("ok");
    return 0;
}
