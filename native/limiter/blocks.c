/* Memory that is allocated and freed in one piece: linear, pitched, managed and arrays. */
#include "books.h"

#define ALIGNMENT 512
/* An array is made of whole tiles, and those of a large one are stacked in whole groups. */
#define TILE_BYTES 64
#define TILE_ROWS 8
#define GROUP_TILES 16

/* The driver gives a large block pages of its own. */
static uint64_t footprint(uint64_t bytes) {
    return bytes > PAGE / 2 ? round_up(bytes, PAGE) : round_up(bytes, ALIGNMENT);
}

static uint64_t times(uint64_t a, uint64_t b) {
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

CUresult blocks_reserve(struct block *block, unsigned card, CUcontext context, enum kind kind,
                        uint64_t bytes) {
    *block = (struct block){0, footprint(bytes), (uintptr_t)context, (uint16_t)card, kind, 0};
    return books_reserve(card, kind, block->bytes);
}

static CUresult reserve(struct block *block, enum kind kind, uint64_t bytes) {
    unsigned card;
    CUcontext context;
    TRY(current_context(&card, &context));
    return blocks_reserve(block, card, context, kind, bytes);
}

CUresult blocks_conclude(CUresult result, enum space space, struct block block, const void *key) {
    if (result == CUDA_SUCCESS)
        __builtin_memcpy(&block.key, key, sizeof block.key);
    if (block.key)
        books_enter(space, block);
    else
        books_settle(block.card, block.kind, block.bytes, 0);
    return result;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    struct block block;
    TRY(reserve(&block, PLAIN, bytes));
    return blocks_conclude(REAL(cuMemAlloc_v2)(address, bytes), ADDRESSES, block, address);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    struct block block;
    TRY(reserve(&block, MANAGED, bytes));
    return blocks_conclude(REAL(cuMemAllocManaged)(address, bytes, flags), ADDRESSES, block,
                           address);
}

/* The pitch is the driver's choice, so the rest is reserved once that is known. */
CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element) {
    struct block block;
    TRY(reserve(&block, PLAIN, times(width, height)));
    CUresult result = REAL(cuMemAllocPitch_v2)(address, pitch, width, height, element);
    uint64_t more = result ? 0 : excess(footprint(times(*pitch, height)), block.bytes);
    if (more && books_try(block.card, PLAIN, more)) {
        books_settle(block.card, PLAIN, more, more);
        block.bytes += more;
    } else if (more) {
        /* Making room measures the process, so it can't be done with the block in hand. */
        REAL(cuMemFree_v2)(*address);
        books_settle(block.card, PLAIN, block.bytes, 0);
        *address = 0;
        TRY(reserve(&block, PLAIN, times(*pitch, height)));
        result = REAL(cuMemAllocPitch_v2)(address, pitch, width, height, element);
    }
    return blocks_conclude(result, ADDRESSES, block, address);
}

static CUresult freed(CUresult result, enum space space, const struct block *block,
                      CUstream stream) {
    if (result) {
        books_enter(space, *block);
        return result;
    }
    /* While the reservation is open, so that no measurement trusts the pool's old figure. */
    if (block->kind == POOLED)
        pools_freed(block, stream);
    books_settle(block->card, block->kind, block->bytes, 0);
    return result;
}

#define FREE(space, key, stream, call)                                                             \
    struct block block;                                                                            \
    CUresult result = books_withdraw(space, key, &block) ? freed(call, space, &block, stream) : call

CUresult cuMemFree_v2(CUdeviceptr address) {
    FREE(ADDRESSES, address, NULL, REAL(cuMemFree_v2)(address));
    /* This call synchronises, which may shrink a pool. */
    pools_refresh();
    return result;
}

TWINS(cuMemFreeAsync, (CUdeviceptr address, CUstream stream), {
    FREE(ADDRESSES, address, STREAM(stream), real(address, stream));
    return result;
})

/* Formats that are larger than this are found by the next measurement. */
static uint64_t element_bytes(CUarray_format format, unsigned channels) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4ULL * channels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
    case CU_AD_FORMAT_UNORM_INT16X1 ... CU_AD_FORMAT_UNORM_INT16X4:
    case CU_AD_FORMAT_SNORM_INT16X1 ... CU_AD_FORMAT_SNORM_INT16X4:
        return 2ULL * channels;
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
    case CU_AD_FORMAT_UNORM_INT8X1 ... CU_AD_FORMAT_UNORM_INT8X4:
    case CU_AD_FORMAT_SNORM_INT8X1 ... CU_AD_FORMAT_SNORM_INT8X4:
        return channels;
    default:
        return 1;
    }
}

/* A smaller array has the smallest group that holds it, in a power of two. */
static uint64_t grouped(uint64_t tiles) {
    uint64_t group = 1;
    while (group < least(tiles, GROUP_TILES))
        group *= 2;
    return round_up(tiles, group);
}

static uint64_t array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    /* These two kinds are backed by cuMemCreate. */
    if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        return 0;
    bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t bytes = 0;
    for (unsigned level = 0; level < least(most(levels, 1), 32); level++) {
        uint64_t row =
            times(most(shape->Width >> level, 1), element_bytes(shape->Format, shape->NumChannels));
        uint64_t high = round_up(most(shape->Height >> level, 1), TILE_ROWS) / TILE_ROWS;
        uint64_t tiles = shape->Depth && !layered
                             ? times(high, grouped(most(shape->Depth >> level, 1)))
                             : times(grouped(high), most(shape->Depth, 1));
        bytes += least(times(times(round_up(row, TILE_BYTES), TILE_ROWS), tiles), 1ULL << 56);
    }
    return bytes;
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat) {
    struct block block;
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    if (flat)
        shape = (CUDA_ARRAY3D_DESCRIPTOR){flat->Width,  flat->Height,      0,
                                          flat->Format, flat->NumChannels, 0};
    TRY(reserve(&block, PLAIN, array_bytes(&shape, 1)));
    return blocks_conclude(REAL(cuArrayCreate_v2)(array, flat), ARRAYS, block, array);
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    struct block block;
    TRY(reserve(&block, PLAIN, array_bytes(shape, 1)));
    return blocks_conclude(REAL(cuArray3DCreate_v2)(array, shape), ARRAYS, block, array);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    struct block block;
    TRY(reserve(&block, PLAIN, array_bytes(shape, levels)));
    return blocks_conclude(REAL(cuMipmappedArrayCreate)(array, shape, levels), ARRAYS, block,
                           array);
}

CUresult cuArrayDestroy(CUarray array) {
    FREE(ARRAYS, (uintptr_t)array, NULL, REAL(cuArrayDestroy)(array));
    return result;
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) {
    FREE(ARRAYS, (uintptr_t)array, NULL, REAL(cuMipmappedArrayDestroy)(array));
    return result;
}
