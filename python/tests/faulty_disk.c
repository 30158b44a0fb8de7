/* Preloaded, this makes files whose paths hold $FAIL_READ have a bad sector, and those whose paths
 * hold $FAIL_CLOSE report a full quota when they are closed, as NFS does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAD_BYTE = 50000 };

static int is_chosen(int descriptor, const char *variable) {
    const char *wanted = getenv(variable);
    char entry[40], target[4096];
    sprintf(entry, "/proc/self/fd/%d", descriptor);
    ssize_t length = wanted ? readlink(entry, target, sizeof target) : -1;
    return length > 0 && memmem(target, length, wanted, strlen(wanted));
}

ssize_t pread64(int descriptor, void *to, size_t count, off64_t offset) {
    __typeof__(pread64) *next = dlsym(RTLD_NEXT, "pread64");
    if (offset > BAD_BYTE || offset + count <= BAD_BYTE || !is_chosen(descriptor, "FAIL_READ"))
        return next(descriptor, to, count, offset);
    errno = EIO;
    return -1;
}

int close(int descriptor) {
    __typeof__(close) *next = dlsym(RTLD_NEXT, "close");
    int fails = fcntl(descriptor, F_GETFL) & O_WRONLY && is_chosen(descriptor, "FAIL_CLOSE");
    int outcome = next(descriptor);
    if (fails) errno = EDQUOT;
    return fails ? -1 : outcome;
}
