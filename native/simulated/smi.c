/* The simulated driver's nvidia-smi: it lists the cards that NVML shows, as `nvidia-smi -L` does.
 * It is linked to the library by name alone, so it runs only where the loader can find that. */
#include <nvml.h>
#include <stdio.h>
#include <string.h>

static void list_instances(nvmlDevice_t device) {
    unsigned count = 0;
    nvmlDeviceGetMaxMigDeviceCount(device, &count);
    for (unsigned index = 0; index < count; index++) {
        nvmlDevice_t instance;
        char name[NVML_DEVICE_NAME_V2_BUFFER_SIZE], uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
        if (!nvmlDeviceGetMigDeviceHandleByIndex(device, index, &instance) &&
            !nvmlDeviceGetName(instance, name, sizeof name) &&
            !nvmlDeviceGetUUID(instance, uuid, sizeof uuid))
            printf("  MIG%s Device %u: (UUID: %s)\n", strrchr(name, ' '), index, uuid);
    }
}

int main(void) {
    unsigned count = 0;
    nvmlReturn_t result = nvmlInit_v2();
    if (result != NVML_SUCCESS || (result = nvmlDeviceGetCount_v2(&count)) != NVML_SUCCESS) {
        fprintf(stderr, "simulated nvidia-smi: %s\n", nvmlErrorString(result));
        return 1;
    }
    for (unsigned index = 0; index < count; index++) {
        nvmlDevice_t device;
        char name[NVML_DEVICE_NAME_V2_BUFFER_SIZE], uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
        if ((result = nvmlDeviceGetHandleByIndex_v2(index, &device)) == NVML_SUCCESS &&
            (result = nvmlDeviceGetName(device, name, sizeof name)) == NVML_SUCCESS &&
            (result = nvmlDeviceGetUUID(device, uuid, sizeof uuid)) == NVML_SUCCESS)
            printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
        else
            printf("GPU %u: %s\n", index, nvmlErrorString(result));
        if (result == NVML_SUCCESS)
            list_instances(device);
    }
    return nvmlShutdown() != NVML_SUCCESS;
}
