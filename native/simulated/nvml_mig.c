/* MIG devices. Compute instances of one GPU instance each have all of its memory, where real ones
 * share it. */
#include <string.h>

#include "nvml_handles.h"

/* Declares `card`, for the calls that take only a MIG instance's handle. */
#define WITH_INSTANCE(handle, output)                                                              \
    WITH_CARD(handle, output);                                                                     \
    if (!card.is_instance)                                                                         \
    return NVML_ERROR_NOT_SUPPORTED

static nvmlReturn_t instance_at(const struct sim_card *gpu, unsigned index, nvmlDevice_t *handle) {
    return sim_handle_at(SIM_MAX_CARDS + gpu->minor * SIM_MAX_INSTANCES + index, handle);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    static const char *const capable[] = {"A30", "A100", "H100", "H200", "B200"};
    WITH_GPU(device, pending ? current : NULL);
    bool has_mig = card.mig_mode;
    for (unsigned i = 0; i < sizeof capable / sizeof *capable; i++)
        has_mig |= strstr(card.model, capable[i]) != NULL;
    *current = card.mig_mode ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
    *pending = card.mig_mode != card.mode_pending ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
    return has_mig ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *is_instance) {
    WITH_CARD(device, is_instance);
    *is_instance = card.is_instance;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    WITH_GPU(device, count);
    *count = card.mig_mode ? SIM_MAX_INSTANCES : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *instance) {
    WITH_GPU(device, index < SIM_MAX_INSTANCES ? instance : NULL);
    return card.mig_mode ? instance_at(&card, index, instance) : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t instance,
                                                          nvmlDevice_t *device) {
    WITH_INSTANCE(instance, device);
    return sim_handle_at(card.minor, device);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    WITH_INSTANCE(device, id);
    *id = card.instance.gpu_instance;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
    WITH_INSTANCE(device, id);
    *id = card.instance.compute_instance;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t device, nvmlDeviceAttributes_t *attributes) {
    WITH_INSTANCE(device, attributes);
    const struct sim_instance *own = &card.instance;
    *attributes = (nvmlDeviceAttributes_t){
        own->multiprocessors, own->copy,       own->decoder,        own->encoder,   own->jpeg,
        own->ofa,             own->gpu_slices, own->compute_slices, card.usable_mib};
    return NVML_SUCCESS;
}
