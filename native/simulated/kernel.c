/* Stands in for the kernel driver: `simulated-kernel DRIVER_ROOT`. state.h says how. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "state.h"

static struct sim_state *state;
static int memory;
/* By client, and then the listener. */
static struct pollfd sockets[SIM_MAX_CLIENTS + 1];

static void make_state(void) {
    pthread_mutexattr_t attributes;
    memory = (int)syscall(SYS_memfd_create, "simulated-cards", 0);
    if (memory < 0 || ftruncate(memory, sizeof *state))
        err(1, "no shared memory");
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (state == MAP_FAILED)
        err(1, "no shared memory");
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&state->lock, &attributes);
}

static int listen_in(const char *root) {
    struct sockaddr_un address = {AF_UNIX, SIM_SOCKET ".new"};
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    umask(0);
    if (chdir(root))
        err(1, "%s", root);
    mkdir("run", 0755);
    mkdir("run/nvidia-persistenced", 0755);
    unlink(address.sun_path);
    /* The socket gets its name last, so that whoever sees it can connect. */
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 128) ||
        rename(address.sun_path, SIM_SOCKET))
        err(1, "%s/%s", root, SIM_SOCKET);
    return listener;
}

static void describe(struct sim_client *client, int peer) {
    struct ucred who = {0};
    socklen_t size = sizeof who;
    char path[64];
    getsockopt(peer, SOL_SOCKET, SO_PEERCRED, &who, &size);
    *client = (struct sim_client){.pid = (unsigned)who.pid};
    snprintf(path, sizeof path, "/proc/%d/cgroup", who.pid);
    FILE *file = fopen(path, "r");
    if (file) {
        client->cgroups[fread(client->cgroups, 1, sizeof client->cgroups - 1, file)] = '\0';
        fclose(file);
    }
}

static void admit(int peer) {
    unsigned client = 0;
    while (client < SIM_MAX_CLIENTS && sockets[client].fd >= 0)
        client++;
    if (client == SIM_MAX_CLIENTS) {
        close(peer);
        return;
    }
    sockets[client].fd = peer;
    sim_lock(state);
    describe(&state->clients[client], peer);
    if (client >= state->client_count)
        state->client_count = client + 1;
    sim_unlock(state);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof memory)] = {0};
    struct iovec body = {&client, sizeof client};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    struct cmsghdr *rights = (struct cmsghdr *)control;
    rights->cmsg_len = CMSG_LEN(sizeof memory);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), &memory, sizeof memory);
    sendmsg(peer, &message, MSG_NOSIGNAL);
}

static void forget(unsigned client) {
    close(sockets[client].fd);
    sockets[client].fd = -1;
    sim_lock(state);
    for (unsigned slot = 0; slot < SIM_SLOTS; slot++) {
        if (!state->engines[slot].at)
            continue;
        struct sim_engine *engine = sim_advance(state, slot, sim_now());
        engine->channels[client] = (struct sim_channel){0};
        /* Summed again, since the client may have died half way through a change. */
        engine->used = 0;
        for (unsigned i = 0; i < state->client_count; i++)
            engine->used += engine->channels[i].memory + engine->channels[i].managed;
    }
    state->clients[client] = (struct sim_client){0};
    sim_unlock(state);
}

int main(int count, char **arguments) {
    if (count != 2)
        errx(2, "usage: simulated-kernel DRIVER_ROOT");
    make_state();
    for (unsigned i = 0; i <= SIM_MAX_CLIENTS; i++)
        sockets[i] = (struct pollfd){.fd = -1, .events = POLLIN};
    int listener = sockets[SIM_MAX_CLIENTS].fd = listen_in(arguments[1]);
    for (;;) {
        if (poll(sockets, SIM_MAX_CLIENTS + 1, -1) < 0)
            continue;
        for (unsigned client = 0; client < SIM_MAX_CLIENTS; client++)
            if (sockets[client].revents)
                forget(client);
        int peer = sockets[SIM_MAX_CLIENTS].revents ? accept(listener, NULL, NULL) : -1;
        if (peer >= 0)
            admit(peer);
    }
}
