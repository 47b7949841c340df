/* The simulated machine's cards, read from a table that the sandbox writes from a GPUNode.
 *
 *   gpuallot-simulated 1 DRIVER_VERSION [cgroup-limits] [all-or-none]
 *   MINOR USABLE_MIB RESERVED_MIB ok|faulty|lost PCI_ADDRESS UUID MODEL...
 *   refuses CALL ERROR
 *   mig
 *   pending
 *   profile KIND SLICES SIZE STARTS SMS COPY DEC ENC JPEG OFA MIB NAME
 *   partition GI KIND START SIZE
 *   instance INDEX GI CI KIND GI_SLICES CI_SLICES SMS COPY DEC ENC JPEG OFA MIB UUID PROFILE
 *
 * With `all-or-none`, an NVML that is opened with no card attached has none, as in driver 580.
 *
 * `refuses` has every version of an NVML call about the GPU above it end with that error's number.
 * For the CALL `usedGpuMemory`, its processes are listed without their memory.
 *
 * `mig` puts the GPU above it in MIG mode, and `pending` says that a reset will change the mode.
 * A `partition` is a GPU instance, and an `instance` a compute instance in one. KIND is one of
 * NVML's GPU_INSTANCE_PROFILE constants, and STARTS has a bit for each memory slice where the
 * profile may start. To create or destroy an instance is to write the table again.
 *
 * The table is installed as the driver's firmware, so it reaches containers as a real driver's
 * files do, with no help from the product.
 *
 * Beside it, and only on the host, the file `faults` lists what has happened to the cards since:
 *
 *   GPU_UUID WORD [NUMBER [GI CI]]
 *
 * cards.c has the words. A process that has card N attached holds a lock on byte N of that file. */
#ifndef GPUALLOT_SIMULATED_CARDS_H
#define GPUALLOT_SIMULATED_CARDS_H

#include <stdbool.h>
#include <stdio.h>

#define MIB (1024ULL * 1024ULL)
#define SIM_MAX_CARDS 128
/* Only the first GPUs can have instances. */
#define SIM_MIG_GPUS 16
#define SIM_MAX_INSTANCES 8
#define SIM_PARTITIONS 15
#define SIM_KINDS 18
#define SIM_MEMORY_SLICES 24
#define SIM_SLOTS (SIM_MAX_CARDS + SIM_MIG_GPUS * SIM_MAX_INSTANCES)
#define SIM_REFUSALS (8 * SIM_MAX_CARDS)
#define SIM_NO_INSTANCE (~0U)
/* Linux sets this major aside for local use. NVIDIA's own would reach a developer's real card. */
#define SIM_MAJOR 120

enum sim_health { SIM_OK, SIM_FAULTY, SIM_LOST };

#define SIM_KEPT_XIDS 16

struct sim_xid {
    unsigned number, gpu_instance, compute_instance;
};

struct sim_faults {
    bool hung, remap_pending, retirement_pending, wants_reset, wants_reboot;
    unsigned ecc, ecc_ever, xid_count;
    struct sim_xid xids[SIM_KEPT_XIDS];
    /* When the driver was last loaded, on the monotonic clock. */
    unsigned long long loaded_ms;
};

struct sim_instance {
    unsigned index, gpu_instance, compute_instance, kind, gpu_slices, compute_slices;
    unsigned multiprocessors, copy, decoder, encoder, jpeg, ofa;
};

/* `size` is 0 for one that the GPU lacks. */
struct sim_profile {
    unsigned slices, size, starts, engines[6], mib;
    char name[16];
};

struct sim_partition {
    bool exists;
    unsigned kind, start, size;
};

struct sim_layout {
    struct sim_profile profiles[SIM_KINDS];
    struct sim_partition partitions[SIM_PARTITIONS];
};

/* A GPU, or a MIG instance, which has its GPU's minor, address, state and faults. */
struct sim_card {
    /* Where its memory and work are kept. It stays the same while other instances come and go. */
    unsigned slot;
    unsigned minor, usable_mib, reserved_mib;
    bool mig_mode, mode_pending, is_instance;
    struct sim_instance instance;
    unsigned domain, bus, device;
    /* As it is, and as the table has it: a recovery mends only what `faults` did. */
    enum sim_health state, listed_state;
    char uuid[96], model[96];
    struct sim_faults faults;
};

struct sim_refusal {
    unsigned minor, error;
    char call[64];
};

struct sim_machine {
    char driver_version[80];
    bool cgroup_limits, all_or_none;
    /* Whether this process may ask about the whole of a partitioned GPU, and change one. */
    bool may_monitor, may_configure;
    /* Each GPU is followed by its instances. */
    unsigned count;
    struct sim_card cards[SIM_SLOTS];
    /* By minor. */
    struct sim_layout layouts[SIM_MIG_GPUS];
    unsigned refusal_count;
    struct sim_refusal refusals[SIM_REFUSALS];
};

/* Looks for a pattern upwards from this library, which finds the driver's root on a host and / in
 * a container. `path` has room for PATH_MAX bytes. */
bool sim_find(const char *relative, char *path);
bool sim_find_firmware(const char *name, char *path);

/* False if the table is malformed. */
bool sim_parse(FILE *table, struct sim_machine *machine);

/* Lines that can't be read, or that name no card of the machine, are skipped. */
void sim_parse_faults(FILE *faults, struct sim_machine *machine);

/* Reads the table of the driver that this library belongs to, and keeps the cards that this
 * process may open. False if there is none. */
bool sim_load(struct sim_machine *machine);

#endif
