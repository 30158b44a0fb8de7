/* Under larger pages than its host's, qemu writes a byte for each of the host's, past the buffer's end. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int mincore(void *start, size_t length, unsigned char *pages) {
    size_t small = 4096, count = (length + small - 1) / small, ratio = getpagesize() / small;
    unsigned char *of_host = calloc(count + 1, 1);
    int result = syscall(SYS_mincore, start, length, of_host);
    for (size_t at = 0; at < count; at += ratio) pages[at / ratio] = of_host[at];
    free(of_host);
    return result;
}

/* The programs that a test starts are the host's. */
__attribute__((constructor)) static void keep_from_children(void) { unsetenv("LD_PRELOAD"); }
