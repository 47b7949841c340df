/* Show the share as the whole card, so that frameworks size themselves to it. */
#include <string.h>

#include "books.h"

/* Some programs ask after every step, and a measurement is a call into the kernel. */
#define FRESH_NS (100 * MILLISECOND)

static uint64_t room(unsigned card, uint64_t free_on_card) {
    share_reap();
    return least(books_room(card), free_on_card);
}

/* vLLM won't start unless 92% of the total is free, and in a small share its contexts alone take
 * more than the rest. Where they are what stands in the way when a process first asks, they are
 * left out of the total, as a driver's own reserve is on a card. The total then never falls. */
static uint64_t usable(unsigned card) {
    static _Atomic uint64_t told[MAX_CARDS];
    uint64_t share = limits->cards[card].memory_bytes, held = share_held(card);
    if (!told[card]) {
        uint64_t overhead = books_overhead(card), slack = share / 1000 * 75;
        bool in_the_way = held > slack && excess(held, overhead) <= slack;
        told[card] = in_the_way ? excess(share, overhead) : share;
    }
    return told[card] = most(told[card], excess(share, held));
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    unsigned card;
    TRY(REAL(cuDeviceTotalMem_v2)(bytes, device));
    /* Runtimes ask this of every device that they see, granted or not. */
    if (!card_of_device(device, &card))
        *bytes = limits->cards[card].memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    unsigned card;
    CUcontext context;
    TRY(REAL(cuMemGetInfo_v2)(free_bytes, total));
    TRY(current_context(&card, &context));
    pools_refresh();
    books_measure(card, FRESH_NS);
    /* In whole pages, so that asking for all of it succeeds. */
    if (free_bytes)
        *free_bytes = room(card, *free_bytes) / PAGE * PAGE;
    if (total)
        *total = most(usable(card), free_bytes ? *free_bytes : 0);
    return CUDA_SUCCESS;
}

/* MAX_CARDS for a card that isn't the share's. */
static unsigned card_of_handle(nvmlDevice_t device) {
    char name[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    if (REAL(nvmlDeviceGetUUID)(device, name, sizeof name))
        return limits->card_count == 1 ? 0 : MAX_CARDS;
    for (unsigned card = 0; card < limits->card_count; card++)
        if (strncmp(limits->cards[card].name, name, sizeof name) == 0)
            return card;
    return MAX_CARDS;
}

/* A card that uses the host's memory has no figures of its own, but a share of it has. */
static bool can_show(nvmlReturn_t result, const void *memory) {
    return memory && (result == NVML_SUCCESS || result == NVML_ERROR_NOT_SUPPORTED);
}

static nvmlReturn_t show_share(nvmlReturn_t result, nvmlDevice_t device, unsigned long long *total,
                               unsigned long long *free_bytes, unsigned long long *used,
                               unsigned long long *reserved) {
    if (share_open())
        return NVML_ERROR_NO_PERMISSION;
    unsigned card = card_of_handle(device);
    if (card == MAX_CARDS)
        return result;
    *total = limits->cards[card].memory_bytes;
    *free_bytes = room(card, result ? *total : *free_bytes);
    *used = *total - *free_bytes;
    *reserved = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    unsigned long long reserved;
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo)(device, memory);
    if (!can_show(result, memory))
        return result;
    return show_share(result, device, &memory->total, &memory->free, &memory->used, &reserved);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    nvmlReturn_t result = REAL(nvmlDeviceGetMemoryInfo_v2)(device, memory);
    if (!can_show(result, memory))
        return result;
    return show_share(result, device, &memory->total, &memory->free, &memory->used,
                      &memory->reserved);
}
