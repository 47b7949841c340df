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

static bool parse_card(const char *line, struct sim_card *card) {
    static const char *const states[] = {"ok", "faulty", "lost"};
    char state[8];
    int model_at = 0;
    if (sscanf(line, "%10u %10u %10u %7s %8x:%2x:%2x.%*1u %95s%n", &card->minor, &card->usable_mib,
               &card->reserved_mib, state, &card->domain, &card->bus, &card->device, card->uuid,
               &model_at) != 8)
        return false;
    const char *model = line + model_at + strspn(line + model_at, " ");
    snprintf(card->model, sizeof card->model, "%.*s", (int)strcspn(model, "\n"), model);
    for (unsigned i = 0; i < sizeof states / sizeof *states; i++) {
        if (strcmp(state, states[i]) == 0) {
            card->state = (enum sim_state)i;
            return true;
        }
    }
    return false;
}

bool sim_parse(FILE *table, struct sim_machine *machine) {
    char line[1024];
    machine->count = 0;
    if (!fgets(line, sizeof line, table) ||
        sscanf(line, "gpuallot-simulated 1 %79s", machine->driver_version) != 1)
        return false;
    while (fgets(line, sizeof line, table)) {
        if (machine->count == SIM_MAX_CARDS || !parse_card(line, &machine->cards[machine->count]))
            return false;
        machine->count++;
    }
    return true;
}

/* Upwards from this library, which finds the driver's root on a host and / in a container. */
static FILE *open_table(void) {
    static const char *const folders[] = {"lib/firmware", "firmware"};
    char root[PATH_MAX], pattern[PATH_MAX + 64];
    Dl_info self;
    if (!dladdr(folders, &self))
        return NULL;
    snprintf(root, sizeof root, "%s", self.dli_fname);
    for (char *slash; (slash = strrchr(root, '/'));) {
        *slash = '\0';
        for (unsigned i = 0; i < sizeof folders / sizeof *folders; i++) {
            glob_t found;
            snprintf(pattern, sizeof pattern, "%s/%s/nvidia/*/gsp_simulated.bin", root, folders[i]);
            FILE *table = glob(pattern, 0, NULL, &found) ? NULL : fopen(found.gl_pathv[0], "re");
            globfree(&found);
            if (table)
                return table;
        }
    }
    return NULL;
}

/* No kernel driver stands behind these nodes, so ENXIO means that the device cgroup let us by. */
static bool may_open(unsigned card_minor) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%u", card_minor);
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0)
        return errno == ENXIO || errno == ENODEV;
    close(descriptor);
    return true;
}

bool sim_load(struct sim_machine *machine) {
    FILE *table = open_table();
    if (!table)
        return false;
    bool parsed = sim_parse(table, machine);
    fclose(table);
    /* Making device nodes takes root. Without them, every card is in sight. */
    struct stat control;
    if (!parsed || stat("/dev/nvidiactl", &control) || major(control.st_rdev) != SIM_MAJOR)
        return parsed;
    unsigned kept = 0;
    for (unsigned i = 0; i < machine->count; i++)
        if (may_open(machine->cards[i].minor))
            machine->cards[kept++] = machine->cards[i];
    machine->count = kept;
    return true;
}
