#define _GNU_SOURCE
#include "cards.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define CAPABILITY "/dev/nvidia-caps/nvidia-cap"
#define CONFIG 1
#define MONITOR 2

static bool parse_card(const char *line, struct sim_card *card) {
    static const char *const states[] = {"ok", "faulty", "lost"};
    char state[8];
    int model_at = 0;
    *card = (struct sim_card){0};
    if (sscanf(line, "%10u %10u %10u %7s %8x:%2x:%2x.%*1u %95s%n", &card->minor, &card->usable_mib,
               &card->reserved_mib, state, &card->domain, &card->bus, &card->device, card->uuid,
               &model_at) != 8 ||
        card->minor >= SIM_MAX_CARDS)
        return false;
    card->slot = card->minor;
    const char *model = line + model_at + strspn(line + model_at, " ");
    snprintf(card->model, sizeof card->model, "%.*s", (int)strcspn(model, "\n"), model);
    for (unsigned i = 0; i < sizeof states / sizeof *states; i++) {
        if (strcmp(state, states[i]) == 0) {
            card->state = card->listed_state = (enum sim_health)i;
            return true;
        }
    }
    return false;
}

static bool parse_instance(const char *line, const struct sim_card *gpu, struct sim_card *card) {
    struct sim_instance *own = &card->instance;
    char profile[24];
    *card = *gpu;
    if (sscanf(line, "instance %2u %2u %2u %2u %2u %2u %10u %10u %10u %10u %10u %10u %10u %95s %23s",
               &own->index, &own->gpu_instance, &own->compute_instance, &own->kind,
               &own->gpu_slices, &own->compute_slices, &own->multiprocessors, &own->copy,
               &own->decoder, &own->encoder, &own->jpeg, &own->ofa, &card->usable_mib, card->uuid,
               profile) != 15)
        return false;
    card->slot = SIM_MAX_CARDS + gpu->minor * SIM_MAX_INSTANCES + own->index;
    card->reserved_mib = 0;
    card->is_instance = true;
    snprintf(card->model, sizeof card->model, "%.64s MIG %s", gpu->model, profile);
    return gpu->mig_mode && gpu->minor < SIM_MIG_GPUS && own->index < SIM_MAX_INSTANCES;
}

static bool parse_layout(const char *line, struct sim_layout *layout) {
    struct sim_partition made = {.exists = true};
    struct sim_profile own;
    unsigned id, *has = own.engines;
    if (sscanf(line, "partition %2u %2u %2u %1u", &id, &made.kind, &made.start, &made.size) == 4 &&
        id < SIM_PARTITIONS && made.start + made.size <= SIM_MEMORY_SLICES) {
        layout->partitions[id] = made;
        return true;
    }
    if (sscanf(line, "profile %2u %1u %1u %8u %10u %10u %10u %10u %10u %10u %10u %15s", &id,
               &own.slices, &own.size, &own.starts, has, has + 1, has + 2, has + 3, has + 4,
               has + 5, &own.mib, own.name) != 12 ||
        id >= SIM_KINDS)
        return false;
    layout->profiles[id] = own;
    return true;
}

static bool parse_refusal(const char *line, unsigned minor, struct sim_machine *machine) {
    if (machine->refusal_count == SIM_REFUSALS)
        return false;
    struct sim_refusal *refusal = &machine->refusals[machine->refusal_count++];
    refusal->minor = minor;
    return sscanf(line, "refuses %63s %3u", refusal->call, &refusal->error) == 2;
}

bool sim_parse(FILE *table, struct sim_machine *machine) {
    char line[1024];
    struct sim_card *gpu = NULL;
    unsigned gpus = 0;
    machine->count = machine->refusal_count = 0;
    machine->may_monitor = machine->may_configure = true;
    memset(machine->layouts, 0, sizeof machine->layouts);
    if (!fgets(line, sizeof line, table) ||
        sscanf(line, "gpuallot-simulated 1 %79s", machine->driver_version) != 1)
        return false;
    machine->cgroup_limits = strstr(line, " cgroup-limits") != NULL;
    machine->all_or_none = strstr(line, " all-or-none") != NULL;
    while (fgets(line, sizeof line, table)) {
        struct sim_card *card = &machine->cards[machine->count];
        if (gpu && strcmp(line, "mig\n") == 0) {
            gpu->mig_mode = true;
            continue;
        }
        if (gpu && strcmp(line, "pending\n") == 0) {
            gpu->mode_pending = true;
            continue;
        }
        if (gpu && *line == 'r') {
            if (!parse_refusal(line, gpu->minor, machine))
                return false;
            continue;
        }
        if (gpu && *line == 'p') {
            if (gpu->minor >= SIM_MIG_GPUS || !parse_layout(line, &machine->layouts[gpu->minor]))
                return false;
            continue;
        }
        if (machine->count == SIM_SLOTS)
            return false;
        if (gpu && *line == 'i' ? !parse_instance(line, gpu, card)
                                : gpus++ == SIM_MAX_CARDS || !parse_card(line, gpu = card))
            return false;
        machine->count++;
    }
    return true;
}

static void befall(struct sim_card *card, const char *word, unsigned long long number,
                   struct sim_xid xid) {
    struct sim_faults *faults = &card->faults;
    bool repair = !strcmp(word, "repair"), reload = repair || !strcmp(word, "reload");
    faults->hung |= !strcmp(word, "hung");
    faults->remap_pending |= !strcmp(word, "remap-pending");
    faults->retirement_pending |= !strcmp(word, "retirement-pending");
    faults->wants_reset |= !strcmp(word, "wants-reset");
    faults->wants_reboot |= !strcmp(word, "wants-reboot");
    if (!strcmp(word, "xid")) {
        xid.number = (unsigned)number;
        faults->xids[faults->xid_count++ % SIM_KEPT_XIDS] = xid;
    } else if (!strcmp(word, "ecc-uncorrected")) {
        faults->ecc++;
        faults->ecc_ever++;
    } else if (!strcmp(word, "lost")) {
        card->state = SIM_LOST;
    } else if (!strcmp(word, "remap-failed")) {
        card->state = SIM_FAULTY;
    } else if (!strcmp(word, "answers")) {
        faults->hung = false;
    } else if (reload || !strcmp(word, "reset")) {
        faults->hung = faults->remap_pending = faults->retirement_pending = false;
        faults->wants_reset = false;
        faults->wants_reboot &= !reload;
        faults->ecc = 0;
        faults->loaded_ms = reload ? number : faults->loaded_ms;
        if (repair || card->state == SIM_LOST)
            card->state = card->listed_state;
    }
}

void sim_parse_faults(FILE *faults, struct sim_machine *machine) {
    char line[256], uuid[96], word[32];
    while (fgets(line, sizeof line, faults)) {
        unsigned long long number = 0;
        struct sim_xid xid = {0, SIM_NO_INSTANCE, SIM_NO_INSTANCE};
        bool named = false;
        if (sscanf(line, "%95s %31s %19llu %2u %2u", uuid, word, &number, &xid.gpu_instance,
                   &xid.compute_instance) < 2)
            continue;
        for (struct sim_card *card = machine->cards; card < machine->cards + machine->count; card++)
            if ((named = card->is_instance ? named : strcmp(card->uuid, uuid) == 0))
                befall(card, word, number, xid);
    }
}

bool sim_find(const char *relative, char *path) {
    static const char here = 0;
    char root[PATH_MAX], pattern[2 * PATH_MAX];
    Dl_info self;
    if (!dladdr(&here, &self))
        return false;
    snprintf(root, sizeof root, "%s", self.dli_fname);
    for (char *slash; (slash = strrchr(root, '/'));) {
        glob_t found;
        *slash = '\0';
        snprintf(pattern, sizeof pattern, "%s/%s", root, relative);
        bool exists = glob(pattern, GLOB_BRACE, NULL, &found) == 0;
        if (exists)
            snprintf(path, PATH_MAX, "%s", found.gl_pathv[0]);
        globfree(&found);
        if (exists)
            return true;
    }
    return false;
}

bool sim_find_firmware(const char *name, char *path) {
    char pattern[128];
    snprintf(pattern, sizeof pattern, "{lib/,}firmware/nvidia/*/%s", name);
    return sim_find(pattern, path);
}

/* No kernel driver stands behind these nodes, so ENXIO means that the device cgroup let us by. */
static bool may_open(const char *stem, unsigned number) {
    char path[48];
    snprintf(path, sizeof path, "%s%u", stem, number);
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0)
        return errno == ENXIO || errno == ENODEV;
    close(descriptor);
    return true;
}

/* The driver numbers its capabilities so, and sandbox/mig.py lists them. */
static bool may_use(const struct sim_card *card, bool may_monitor) {
    unsigned access = 3 + (card->minor * SIM_PARTITIONS + card->instance.gpu_instance) * 9;
    return may_open("/dev/nvidia", card->minor) &&
           (!card->is_instance || may_monitor ||
            (may_open(CAPABILITY, access) &&
             may_open(CAPABILITY, access + 1 + card->instance.compute_instance)));
}

bool sim_load(struct sim_machine *machine) {
    char path[PATH_MAX];
    FILE *table = sim_find_firmware("gsp_simulated.bin", path) ? fopen(path, "re") : NULL;
    if (!table)
        return false;
    bool parsed = sim_parse(table, machine);
    fclose(table);
    strcpy(strrchr(path, '/'), "/faults");
    FILE *faults = parsed ? fopen(path, "re") : NULL;
    if (faults) {
        sim_parse_faults(faults, machine);
        fclose(faults);
    }
    /* Making device nodes takes root. Without them, every card is in sight. */
    struct stat control;
    if (!parsed || stat("/dev/nvidiactl", &control) || major(control.st_rdev) != SIM_MAJOR)
        return parsed;
    machine->may_monitor = may_open(CAPABILITY, MONITOR);
    machine->may_configure = may_open(CAPABILITY, CONFIG);
    unsigned kept = 0;
    for (unsigned i = 0; i < machine->count; i++)
        if (may_use(&machine->cards[i], machine->may_monitor))
            machine->cards[kept++] = machine->cards[i];
    machine->count = kept;
    return true;
}
