// A library that is preloaded into a node, and reports each fsync, fdatasync and synchronous msync to the harness.
// fsync_shim.rs is the other end of the protocol.

#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

// Aborts the node unless the condition holds. If the harness missed an fsync, it would blame the broker for the loss.
static void require(int condition) {
    if (!condition) {
        perror("the harness cannot be told of an fsync");
        abort();
    }
}

// Sends a message to the harness, and waits for its one-byte acknowledgement.
static void tell(int harness, const char *message, size_t length) {
    char reply;
    require(TEMP_FAILURE_RETRY(send(harness, message, length, MSG_NOSIGNAL)) == (ssize_t)length);
    require(TEMP_FAILURE_RETRY(recv(harness, &reply, 1, 0)) == 1);
}

// Announces a system call, makes it, and confirms it if it has succeeded. The subject is a descriptor or an address.
static int observed(const char *kind, long call, unsigned long subject, size_t length, int flags) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *name = getenv("JEPSEN_SYNC_SOCKET");
    require(name != NULL);
    snprintf(address.sun_path, sizeof address.sun_path, "%s", name);
    int harness = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(TEMP_FAILURE_RETRY(connect(harness, (struct sockaddr *)&address, sizeof address)) == 0);

    char message[64];
    tell(harness, message, snprintf(message, sizeof message, "%s %d %lx\n", kind, getpid(), subject));
    int result = syscall(call, subject, length, flags), error = errno;
    if (result == 0) {
        tell(harness, "\n", 1);
    }
    close(harness);
    errno = error;
    return result;
}

int fsync(int file) { return observed("file", SYS_fsync, file, 0, 0); }

int fdatasync(int file) { return observed("file", SYS_fdatasync, file, 0, 0); }

int msync(void *start, size_t length, int flags) {
    return flags & MS_SYNC ? observed("mapping", SYS_msync, (unsigned long)start, length, flags)
                           : syscall(SYS_msync, start, length, flags);
}
