/* Simulated CUDA: the card's room, and linear, managed, array and virtual memory. */
#include <string.h>

#include "cuda_objects.h"

/* A block's address or handle holds its index, and leaves it this many bits of its own. */
#define BLOCK_BITS 38
#define MAX_BYTES (1ULL << BLOCK_BITS)
#define PITCH 512

struct mapping {
    CUdeviceptr address;
    size_t bytes;
    CUmemGenericAllocationHandle handle;
    struct mapping *next;
};

static struct sim_block *blocks;
static unsigned block_count = 1, block_room, first_free;
static struct mapping *mappings;
static CUdeviceptr next_reservation = 1ULL << 62;

static bool over_cgroup_limit(struct sim_state *state, unsigned slot, unsigned client,
                              uint64_t bytes) {
    const struct sim_engine *engine = &state->engines[slot];
    for (unsigned i = 0; i < engine->limit_count; i++) {
        const struct sim_cgroup_limit *limit = &engine->limits[i];
        if (strstr(state->clients[client].cgroups, limit->cgroup))
            return sim_cgroup_use(state, slot, limit->cgroup) + bytes > limit->hard;
    }
    return false;
}

/* Takes room on the card, or gives it back. */
CUresult sim_take(struct sim_device *device, int64_t bytes, bool managed) {
    unsigned client;
    if (!device || !bytes)
        return CUDA_SUCCESS;
    unsigned slot = device->card->slot;
    struct sim_state *state = sim_enter(&client);
    struct sim_engine *engine = &state->engines[slot];
    if (!engine->at)
        sim_advance(state, slot, sim_now());
    bool fits = bytes < 0 || (engine->used + (uint64_t)bytes <= device->card->usable_mib * MIB &&
                              !over_cgroup_limit(state, slot, client, (uint64_t)bytes));
    if (fits) {
        struct sim_channel *channel = &engine->channels[client];
        *(managed ? &channel->managed : &channel->memory) += (uint64_t)bytes;
        engine->used += (uint64_t)bytes;
    }
    sim_unlock(state);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUdeviceptr sim_new_block(struct sim_block block) {
    unsigned index = first_free ? first_free : block_count++;
    if (first_free)
        first_free = blocks[index].next_free;
    if (block_count > block_room)
        blocks = realloc(blocks, (block_room = 2 * block_count) * sizeof *blocks);
    blocks[index] = block;
    return (CUdeviceptr)index << BLOCK_BITS;
}

struct sim_block *sim_block(CUdeviceptr address) {
    uint64_t index = address >> BLOCK_BITS;
    bool valid = index && index < block_count && address % MAX_BYTES == 0 && blocks[index].kind;
    return valid ? &blocks[index] : NULL;
}

static CUresult take_for(const struct sim_block *block, int sign) {
    struct sim_device *device = block->device;
    if (block->kind != SIM_LINEAR || block->bytes > SIM_PAGE / 2) {
        int64_t bytes = (int64_t)sim_round_up(block->bytes, SIM_PAGE);
        return sim_take(device, sign * bytes, block->kind == SIM_MANAGED);
    }
    /* No block lies across two pages, so the end of each is lost. */
    uint64_t each = SIM_PAGE / (SIM_PAGE / sim_round_up(block->bytes, PITCH));
    uint64_t small = device->small_bytes + (uint64_t)sign * each;
    uint64_t pages = sim_round_up(small, SIM_PAGE) - sim_round_up(device->small_bytes, SIM_PAGE);
    SIM_TRY(sim_take(device, (int64_t)pages, false));
    device->small_bytes = small;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, enum sim_kind kind, uint64_t bytes) {
    SIM_TRY(sim_need_context());
    SIM_TRY(sim_unsafe_in_capture());
    struct sim_block block = {.kind = kind, .bytes = bytes};
    block.device = sim_current->device;
    block.context = sim_current->green ? &block.device->primary : sim_current;
    SIM_TRY(bytes < MAX_BYTES ? take_for(&block, 1) : CUDA_ERROR_OUT_OF_MEMORY);
    *address = sim_new_block(block);
    return CUDA_SUCCESS;
}

CUresult sim_free(CUdeviceptr address) {
    struct sim_block *block = sim_block(address);
    if (!block)
        return address ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    if (block->kind == SIM_GRAPH) {
        /* The address stays its graph's, which may allocate there again. */
        block->device->graph_pool.used -= block->references * block->bytes;
        block->references = 0;
        return CUDA_SUCCESS;
    }
    if (block->kind == SIM_POOLED)
        block->pool->used -= block->bytes;
    else
        take_for(block, -1);
    if (block->pool && block->pool->destroyed)
        sim_resize_pool(block->pool, 0);
    *block = (struct sim_block){.next_free = first_free};
    first_free = (unsigned)(block - blocks);
    return CUDA_SUCCESS;
}

void sim_free_all(CUcontext context) {
    for (unsigned i = 1; i < block_count; i++)
        if (blocks[i].kind && blocks[i].context == context)
            sim_free((CUdeviceptr)i << BLOCK_BITS);
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    SIM_CALL(free_bytes && total);
    SIM_TRY(sim_need_context());
    *total = sim_current->device->card->usable_mib * MIB;
    *free_bytes = *total - sim_used(sim_current->device->card->slot);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    SIM_CALL(address && bytes);
    return allocate(address, SIM_LINEAR, bytes);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element) {
    SIM_CALL(address && pitch && width && height && width < 1ULL << 31 && height < 1ULL << 31 &&
             (element == 4 || element == 8 || element == 16));
    *pitch = sim_round_up(width, PITCH);
    return allocate(address, SIM_LINEAR, *pitch * height);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    SIM_CALL(address && bytes && flags);
    return allocate(address, SIM_MANAGED, bytes);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    SIM_CALL(true);
    bool pooled = sim_block(address) && sim_block(address)->kind == SIM_POOLED;
    SIM_TRY(sim_free(address));
    if (pooled)
        sim_trim_pools();
    return CUDA_SUCCESS;
}

/* As an H100 pads: to a power of two, and beyond `most` to a multiple of that. */
static uint64_t padded(uint64_t count, uint64_t least, uint64_t most) {
    return least >= count  ? least
           : least == most ? sim_round_up(count, most)
                           : padded(count, 2 * least, most);
}

static CUresult make_array(void *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    SIM_CALL(handle && shape && shape->Width && shape->Width <= 131072 && shape->Height <= 65536 &&
             shape->Depth <= 16384 && levels && levels <= 18);
    CUarray_format format = shape->Format;
    uint64_t element = format == CU_AD_FORMAT_FLOAT  ? 4
                       : format == CU_AD_FORMAT_HALF ? 2
                                                     : 1U << ((format - 1) % 7 % 3);
    uint64_t bytes = 0;
    for (unsigned level = 0; level < levels; level++) {
        uint64_t row = (shape->Width >> level) * element * shape->NumChannels;
        uint64_t rows = shape->Height >> level, planes = shape->Depth >> level;
        bytes +=
            sim_round_up(row, 64) * padded(rows, 8, shape->Depth ? 8 : 128) * padded(planes, 1, 16);
    }
    CUdeviceptr address;
    SIM_TRY(allocate(&address, SIM_ARRAY, bytes));
    memcpy(handle, &address, sizeof address);
    return CUDA_SUCCESS;
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    return make_array(array, shape, 1);
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat) {
    CUDA_ARRAY3D_DESCRIPTOR shape = {flat->Width,  flat->Height,      0,
                                     flat->Format, flat->NumChannels, 0};
    return make_array(array, &shape, 1);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    return make_array(array, shape, levels);
}

CUresult cuArrayDestroy(CUarray array) {
    SIM_CALL(array);
    return sim_free((CUdeviceptr)array);
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return cuArrayDestroy((CUarray)array); }

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    SIM_CALL(granularity && properties);
    (void)option;
    *granularity = SIM_PAGE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    SIM_CALL(handle && bytes && bytes % SIM_PAGE == 0 && properties && !flags);
    struct sim_block block = {.kind = SIM_PHYSICAL, .bytes = bytes, .references = 1};
    if (properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
        !(block.device = sim_device(properties->location.id)))
        return CUDA_ERROR_INVALID_DEVICE;
    SIM_TRY(bytes < MAX_BYTES ? take_for(&block, 1) : CUDA_ERROR_OUT_OF_MEMORY);
    *handle = sim_new_block(block);
    return CUDA_SUCCESS;
}

static CUresult dereference(CUmemGenericAllocationHandle handle) {
    return --sim_block(handle)->references ? CUDA_SUCCESS : sim_free(handle);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    SIM_CALL(sim_block(handle) && sim_block(handle)->kind == SIM_PHYSICAL);
    return dereference(handle);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    SIM_CALL(address && bytes && bytes % SIM_PAGE == 0 && alignment <= SIM_PAGE && !flags);
    (void)hint;
    *address = next_reservation;
    next_reservation += bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    SIM_CALL(address && bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    SIM_CALL(address && sim_block(handle) && sim_block(handle)->bytes == bytes && !offset &&
             !flags);
    struct mapping *mapping = malloc(sizeof *mapping);
    *mapping = (struct mapping){address, bytes, handle, mappings};
    mappings = mapping;
    sim_block(handle)->references++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    SIM_CALL(address && bytes);
    for (struct mapping **link = &mappings, *mapping; (mapping = *link);) {
        if (mapping->address - address < bytes) {
            *link = mapping->next;
            dereference(mapping->handle);
            free(mapping);
        } else {
            link = &mapping->next;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    SIM_CALL(handle);
    for (struct mapping *mapping = mappings; mapping; mapping = mapping->next) {
        if ((CUdeviceptr)address - mapping->address < mapping->bytes) {
            sim_block(*handle = mapping->handle)->references++;
            return CUDA_SUCCESS;
        }
    }
    return CUDA_ERROR_INVALID_VALUE;
}
