/* MIG, as far as it is read. The handle of a GPU instance is that of its first compute instance.
 * Compute instances of one GPU instance each have all of its memory, where real ones share it. */
#include <string.h>

#include "nvml_handles.h"

/* Declares `card`, for the calls that take only a MIG instance's handle. */
#define WITH_INSTANCE(handle, output)                                                              \
    WITH_CARD(handle, output);                                                                     \
    if (!card.is_instance)                                                                         \
    return NVML_ERROR_NOT_SUPPORTED

/* A profile's ID is not its constant, and a program must look it up. */
static unsigned profile_id(unsigned kind) { return 100 - kind; }

static nvmlReturn_t instance_at(const struct sim_card *gpu, unsigned index, nvmlDevice_t *handle) {
    return sim_handle_at(SIM_MAX_CARDS + gpu->minor * SIM_MAX_INSTANCES + index, handle);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    static const char *const capable[] = {"A30", "A100", "H100", "H200", "B200"};
    WITH_GPU(device, pending ? current : NULL);
    bool has_mig = card.mig_mode;
    for (unsigned i = 0; i < sizeof capable / sizeof *capable; i++)
        has_mig |= strstr(card.model, capable[i]) != NULL;
    *current = *pending = card.mig_mode ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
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

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned id,
                                          nvmlGpuInstance_t *gpu_instance) {
    WITH_GPU(device, gpu_instance);
    if (!card.mig_mode || sim_is_private(&card))
        return card.mig_mode ? NVML_ERROR_NO_PERMISSION : NVML_ERROR_NOT_SUPPORTED;
    for (unsigned index = 0, own; index < SIM_MAX_INSTANCES; index++) {
        nvmlDevice_t handle;
        if (!instance_at(&card, index, &handle) && !nvmlDeviceGetGpuInstanceId(handle, &own) &&
            own == id) {
            *gpu_instance = (nvmlGpuInstance_t)handle;
            return NVML_SUCCESS;
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t gpu_instance, nvmlGpuInstanceInfo_t *info) {
    WITH_INSTANCE((nvmlDevice_t)gpu_instance, info);
    *info = (nvmlGpuInstanceInfo_t){.id = card.instance.gpu_instance,
                                    .profileId = profile_id(card.instance.kind)};
    return sim_handle_at(card.minor, &info->device);
}

/* Of a profile, only its ID is simulated. */
nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t device, unsigned kind,
                                                 nvmlGpuInstanceProfileInfo_t *info) {
    WITH_GPU(device, kind < NVML_GPU_INSTANCE_PROFILE_COUNT ? info : NULL);
    *info = (nvmlGpuInstanceProfileInfo_t){.id = profile_id(kind)};
    return card.mig_mode ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
