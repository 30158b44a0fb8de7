/* A stand-in for libcuda.so and libcudnn.so, with two devices. It is not a GPU: it shows whether
 * the driver is used correctly, and nothing about real hardware or speed.
 *
 * No work runs until a synchronisation covers it, so a missing wait gives wrong values. A bad
 * address, handle or context ends the process, and so does a leak at exit. Kernels are the real
 * sources, compiled for the host.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static unsigned long long thread_number;
#define THREAD thread_number
#define KERNEL(name) static void kernel_##name(Arguments a)
#define USER_KERNEL static
#include "kernels.cu"
#include "scale.cu"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "stand-in: %s: %s\n", __func__, #condition), abort()))

/* UNKNOWN is a code that no driver has yet, as a later one might return. */
enum { DEVICES = 2, OUT_OF_MEMORY = 2, NOT_FOUND = 500, UNKNOWN = 70001, LIVE = 0x5717 };

/* Device addresses are offset, so that the host cannot use one by mistake. */
static const u64 FAR = 1ull << 60;

typedef struct Block { char *start; size_t bytes; long context; int pinned; struct Block *next; } Block;
typedef struct Stream Stream;
typedef struct Work {
    enum { SET, COPY, LAUNCH, SCALE, WAIT } kind;
    char *to;
    const char *from;
    u64 bytes, position, threads;
    Stream *other;
    void (*kernel)(Arguments);
    Arguments arguments;
    struct Work *next;
} Work;
struct Stream { int live; long context; u64 queued, done; Work *first, *last; };
typedef struct { int live; long context; Stream *stream; u64 position; } Event;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks;
static Stream default_streams[DEVICES + 1];
static long allocations, events, descriptors, initialisations;
static __thread long contexts[16], depth, calls_until_failure;

static void unlock(int *held) { (void)held, pthread_mutex_unlock(&mutex); }
#define CONTEXT contexts[depth]
#define LOCK() __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
#define ENTER() LOCK(); REQUIRE(CONTEXT)
#define MAY_FAIL(code) if (calls_until_failure > 0 && --calls_until_failure == 0) return code

/* Makes this thread's n-th next call fail, and returns what was left of the last count. */
long stand_in_fail_after(long calls) { long left = calls_until_failure; calls_until_failure = calls; return left; }
long stand_in_dropout_initialisations(void) { return initialisations; }

__attribute__((destructor)) static void check_leaks(void) {
    if (allocations || events || descriptors) {
        fprintf(stderr, "stand-in: leaked %ld allocations, %ld events, %ld descriptors\n", allocations, events, descriptors);
        _exit(1);
    }
}

static Block *block_of(const char *start, size_t bytes) {
    Block *block = blocks;
    while (block && !(start >= block->start && start + bytes <= block->start + block->bytes)) block = block->next;
    return block;
}

static char *on_device(u64 address, size_t bytes) {
    Block *block = block_of((char *)(address - FAR), bytes);
    REQUIRE(block && !block->pinned && block->context == CONTEXT);
    return (char *)(address - FAR);
}

static Stream *checked(Stream *stream) {
    /* 0, 1 and 2 are CUDA's default streams. */
    if ((u64)stream <= 2) return &default_streams[CONTEXT];
    REQUIRE(stream->live == LIVE && stream->context == CONTEXT);
    return stream;
}

static int enqueue(Stream *stream, Work work) {
    stream = checked(stream);
    Work *queued = memcpy(malloc(sizeof work), &work, sizeof work);
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    stream->last = queued, stream->queued++;
    return 0;
}

static void run_until(Stream *stream, u64 position) {
    while (stream->done < position) {
        Work *work = stream->first;
        Arguments a = work->arguments;
        stream->first = work->next, stream->done++;
        /* Memory that was freed while this waited is in no block. */
        if (work->kind == WAIT) run_until(work->other, work->position);
        else if (work->kind == SET) REQUIRE(block_of(work->to, work->bytes)), memset(work->to, (int)work->position, work->bytes);
        else if (work->kind == COPY) REQUIRE(block_of(work->position ? work->from : work->to, work->bytes)), memcpy(work->to, work->from, work->bytes);
        else {
            REQUIRE(block_of((char *)a.out, 1) && (!a.input || block_of((char *)a.input, 1)));
            for (thread_number = 0; thread_number < work->threads; thread_number++)
                work->kind == SCALE ? scale((float *)a.out, (float *)a.input, a.scale, a.count, a.key) : work->kernel(a);
        }
        free(work);
    }
}

static char *allocate(size_t bytes, int pinned) {
    Block *block = malloc(sizeof *block);
    *block = (Block){memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xCD, bytes), bytes, CONTEXT, pinned, blocks};
    blocks = block;
    return block->start;
}

static int release(char *start, int pinned) {
    Block **link = &blocks, *block;
    while (*link && (*link)->start != start) link = &(*link)->next;
    REQUIRE((block = *link) && block->pinned == pinned && block->context == CONTEXT);
    *link = block->next;
    free(start), free(block);
    return 0;
}

int cuInit(unsigned flags) { return getenv("STAND_IN_INIT") ? atoi(getenv("STAND_IN_INIT")) : (int)flags; }
int cuDriverGetVersion(int *version) { return *version = 12000, 0; }
int cuDeviceGetCount(int *count) { return *count = DEVICES, 0; }
int cuDeviceGet(int *device, int ordinal) { return REQUIRE(ordinal < DEVICES), *device = ordinal, 0; }
int cuDeviceGetName(char *name, int length, int device) { return snprintf(name, length, "Stand-in %d", device), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return (void)device, *bytes = 4ull << 30, 0; }
int cuGetErrorString(int code, const char **text) { return *text = code == OUT_OF_MEMORY ? "out of memory" : "injected failure", 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, 0; }
int cuCtxPushCurrent_v2(long context) { return REQUIRE(depth < 15 && context >= 1 && context <= DEVICES), contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(long *context) { return REQUIRE(depth > 0), *context = contexts[depth--], 0; }
int cuCtxSetCurrent(long context) { return CONTEXT = context, 0; }

int cuMemAlloc_v2(u64 *address, size_t bytes) {
    ENTER();
    MAY_FAIL(OUT_OF_MEMORY);
    REQUIRE(bytes > 0);
    if (bytes > 4ull << 30) return OUT_OF_MEMORY;
    return allocations++, *address = (u64)allocate(bytes, 0) + FAR, 0;
}

int cuMemHostAlloc(char **start, size_t bytes, unsigned flags) {
    ENTER();
    MAY_FAIL(OUT_OF_MEMORY);
    REQUIRE(!(flags & 4)); /* write-combined */
    return *start = allocate(bytes, 1), 0;
}

int cuMemFree_v2(u64 address) { ENTER(); return allocations--, release((char *)(address - FAR), 0); }
int cuMemFreeHost(char *start) { ENTER(); return release(start, 1); }

int cuMemsetD8Async(u64 to, unsigned char value, size_t bytes, Stream *stream) {
    ENTER();
    MAY_FAIL(UNKNOWN);
    return enqueue(stream, (Work){SET, on_device(to, bytes), .bytes = bytes, .position = value});
}

/* A real driver copies pageable memory before it returns, which would hide a missing wait. */
int cuMemcpyHtoDAsync_v2(u64 to, const char *from, size_t bytes, Stream *stream) {
    ENTER();
    REQUIRE(block_of(from, bytes));
    MAY_FAIL(UNKNOWN);
    return enqueue(stream, (Work){COPY, on_device(to, bytes), from, .bytes = bytes});
}

int cuMemcpyDtoHAsync_v2(char *to, u64 from, size_t bytes, Stream *stream) {
    ENTER();
    REQUIRE(block_of(to, bytes));
    MAY_FAIL(UNKNOWN);
    return enqueue(stream, (Work){COPY, to, on_device(from, bytes), .bytes = bytes, .position = 1});
}

int cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t bytes, Stream *stream) {
    return cuMemcpyHtoDAsync_v2(to, ({ ENTER(); on_device(from, bytes); }), bytes, stream);
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    ENTER();
    MAY_FAIL(UNKNOWN);
    *stream = calloc(1, sizeof **stream);
    return (void)flags, (*stream)->live = LIVE, (*stream)->context = CONTEXT, 0;
}

/* Work that is queued outlives its stream, so the memory stays. */
int cuStreamDestroy_v2(Stream *stream) { ENTER(); return checked(stream)->live = 0; }

int cuStreamSynchronize(Stream *stream) {
    ENTER();
    run_until(checked(stream), checked(stream)->queued);
    MAY_FAIL(UNKNOWN);
    return 0;
}

int cuEventCreate(Event **event, unsigned flags) {
    ENTER();
    MAY_FAIL(UNKNOWN);
    *event = calloc(1, sizeof **event);
    return (void)flags, events++, (*event)->live = LIVE, (*event)->context = CONTEXT, 0;
}

int cuEventRecord(Event *event, Stream *stream) {
    ENTER();
    MAY_FAIL(UNKNOWN);
    REQUIRE(event->live == LIVE && event->context == CONTEXT);
    return event->stream = checked(stream), event->position = event->stream->queued, 0;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER();
    MAY_FAIL(UNKNOWN);
    REQUIRE(event->live == LIVE && event->stream && !flags);
    return enqueue(stream, (Work){WAIT, .other = event->stream, .position = event->position});
}

int cuEventSynchronize(Event *event) {
    ENTER();
    REQUIRE(event->live == LIVE && event->stream);
    run_until(event->stream, event->position);
    MAY_FAIL(UNKNOWN);
    return 0;
}

int cuEventDestroy_v2(Event *event) { ENTER(); return REQUIRE(event->live == LIVE), events--, event->live = 0; }

int cuModuleLoadData(const char **module, const char *ptx) { ENTER(); MAY_FAIL(UNKNOWN); return *module = strdup(ptx), 0; }

int cuModuleGetFunction(void **function, const char *ptx, const char *name) {
    const struct { const char *name; void *function; } known[] = {
        {"fill", kernel_fill}, {"combine", kernel_combine}, {"sum", kernel_sum}, {"uniform", kernel_uniform},
        {"normal", kernel_normal}, {"mask", kernel_mask}, {"scale", scale},
    };
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    for (size_t at = 0; at < sizeof known / sizeof *known; at++)
        if (!strcmp(known[at].name, name) && strstr(ptx, entry)) return *function = known[at].function, 0;
    return NOT_FOUND;
}

int cuLaunchKernel(void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream *stream, void **parameters, void **extra) {
    ENTER();
    MAY_FAIL(UNKNOWN);
    REQUIRE(blocks_x > 0 && threads_x <= 1024 && blocks_y * blocks_z * threads_y * threads_z == 1 && !shared && !extra);
    Arguments a = function != scale ? *(Arguments *)parameters[0] : (Arguments){
        *(u64 *)parameters[0], *(u64 *)parameters[1], *(u64 *)parameters[3],
        .key = *(u64 *)parameters[4], .width = 4, .scale = *(float *)parameters[2]};
    a.out = (u64)on_device(a.out, function == kernel_sum ? 8 * a.threads : a.count * a.width);
    if (a.input) a.input = (u64)on_device(a.input, a.count * a.width);
    return enqueue(stream, (Work){function == scale ? SCALE : LAUNCH, .threads = (u64)blocks_x * threads_x, .kernel = function, .arguments = a});
}

/* cuDNN. A handle is a stream and a context; a descriptor is its rate. */
typedef struct { Stream *stream; long context; } Dnn;
enum { DROPOUT_STATE_BYTES = 4096, INITIALISED = 0x5a };

int cudnnCreate(Dnn **handle) { return REQUIRE(CONTEXT), *handle = calloc(1, sizeof **handle), (*handle)->context = CONTEXT, 0; }
int cudnnDestroy(Dnn *handle) { return free(handle), 0; }
int cudnnSetStream(Dnn *handle, Stream *stream) { return handle->stream = stream, 0; }
int cudnnDropoutGetStatesSize(Dnn *handle, size_t *bytes) { return (void)handle, *bytes = DROPOUT_STATE_BYTES, 0; }
int cudnnCreateDropoutDescriptor(float **descriptor) { LOCK(); return descriptors++, *descriptor = malloc(sizeof(float)), 0; }
int cudnnDestroyDropoutDescriptor(float *descriptor) { LOCK(); return descriptors--, free(descriptor), 0; }

int cudnnSetDropoutDescriptor(float *descriptor, Dnn *handle, float rate, u64 states, size_t bytes, u64 seed) {
    (void)seed, REQUIRE(CONTEXT == handle->context && bytes == DROPOUT_STATE_BYTES);
    return *descriptor = rate, initialisations++, cuMemsetD8Async(states, INITIALISED, bytes, handle->stream);
}

int cudnnRestoreDropoutDescriptor(float *descriptor, Dnn *handle, float rate, u64 states, size_t bytes, u64 seed) {
    ENTER();
    run_until(checked(handle->stream), checked(handle->stream)->queued);
    return (void)seed, REQUIRE(on_device(states, bytes)[bytes - 1] == INITIALISED), *descriptor = rate, 0;
}
