// A library that is preloaded into a node, and makes each fsync and fdatasync last at least SYNC_MS milliseconds.
// Calls on different threads overlap, as they do on a disk with a deep queue. slow_sync.rs builds it.

#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const long NANOSECONDS_PER_SECOND = 1000000000L;

static int call_slowly(long call, int file) {
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &end);
    long nanoseconds = end.tv_nsec + SYNC_MS * 1000000L;
    end.tv_sec += nanoseconds / NANOSECONDS_PER_SECOND;
    end.tv_nsec = nanoseconds % NANOSECONDS_PER_SECOND;

    int result = syscall(call, file);
    // clock_nanosleep returns its error, so errno stays as the system call left it.
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {
    }
    return result;
}

int fsync(int file) { return call_slowly(SYS_fsync, file); }

int fdatasync(int file) { return call_slowly(SYS_fdatasync, file); }
