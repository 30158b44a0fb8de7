/* A stand-in for libcuda.so and libcudnn.so, with two devices. It is not a GPU: it shows whether
 * the driver is used correctly, and nothing about real hardware or speed.
 *
 * No work runs until a synchronisation covers it, so a missing wait gives wrong values. A bad
 * address, handle or context ends the process, and so does a leak at exit. Kernels are the real
 * sources, compiled for the host.
 *
 * Two variables make it misbehave: STAND_IN_WRONG_HASH spoils the hashing kernel's results, and
 * STAND_IN_NO_PINNING refuses to register host memory.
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
/* Device addresses are offset, so that the host cannot use one by mistake. */
#define FAR (1ull << 60)
#define BYTES_AT(address) ((const unsigned char *)((address) - FAR))
#define COUNT_ONES(word) __builtin_popcountll(word)
#include "kernels.cu"
#include "train.cu"

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "stand-in: %s: %s\n", __func__, #condition), abort()))

/* UNKNOWN is a code that no driver has yet, as a later one might return. */
enum { DEVICES = 2, OUT_OF_MEMORY = 2, NOT_FOUND = 500, UNKNOWN = 70001, LIVE = 0x5717 };

enum { ON_DEVICE, ALLOCATED_ON_HOST, REGISTERED };
enum { RELAXED = 2 };

typedef struct Block { char *start; size_t bytes; long context; int pinned; struct Block *next; } Block;
typedef struct Stream Stream;
typedef struct Work {
    enum { SET, COPY, LAUNCH, GRADIENT, WAIT } kind;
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
static long allocations, events, descriptors, initialisations, downloaded_bytes, retained_contexts, is_capturing, is_full;
static __thread long contexts[16], depth, calls_until_failure, capture_mode;
/* While this is set, only that thread's synchronisations run work, and the others' wait for it. */
static __thread int is_stalling;
static int is_stalled;
static pthread_cond_t has_run = PTHREAD_COND_INITIALIZER;

static void unlock(int *held) { (void)held, pthread_mutex_unlock(&mutex); }
#define CONTEXT contexts[depth]
#define LOCK() __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
#define ENTER() LOCK(); REQUIRE(CONTEXT)
/* In any other mode such a call would spoil a graph that some thread is capturing. */
#define UNSAFE_IN_A_CAPTURE() REQUIRE(!is_capturing || capture_mode == RELAXED)
#define MAY_FAIL(code) if (calls_until_failure > 0 && --calls_until_failure == 0) return code

/* Makes this thread's n-th next call fail, and returns what was left of the last count. */
long stand_in_fail_after(long calls) { long left = calls_until_failure; calls_until_failure = calls; return left; }
long stand_in_dropout_initialisations(void) { return initialisations; }
long stand_in_downloaded_bytes(void) { LOCK(); return downloaded_bytes; }
/* A bit for each device that has been given a context. */
long stand_in_contexts(void) { LOCK(); return retained_contexts; }
void stand_in_capture(long on) { LOCK(); is_capturing = on; }
void stand_in_fill_the_card(long on) { LOCK(); is_full = on; }
void stand_in_stall(int on) { LOCK(); is_stalled = is_stalling = on, pthread_cond_broadcast(&has_run); }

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
                work->kind == GRADIENT ? gradient((float *)a.out, (float *)a.input, a.count, a.key) : work->kernel(a);
        }
        free(work);
    }
}

static void synchronize(Stream *stream, u64 position) {
    while (is_stalled && !is_stalling && stream->done < position) pthread_cond_wait(&has_run, &mutex);
    run_until(stream, position);
    pthread_cond_broadcast(&has_run);
}

static char *add_block(char *start, size_t bytes, int pinned) {
    Block *block = malloc(sizeof *block);
    *block = (Block){start, bytes, CONTEXT, pinned, blocks};
    blocks = block;
    return start;
}

static int remove_block(char *start, int pinned) {
    Block **link = &blocks, *block;
    while (*link && (*link)->start != start) link = &(*link)->next;
    REQUIRE((block = *link) && block->pinned == pinned && block->context == CONTEXT);
    *link = block->next;
    return free(block), 0;
}

static char *allocate(size_t bytes, int pinned) {
    return add_block(memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xCD, bytes), bytes, pinned);
}

static int release(char *start, int pinned) { return remove_block(start, pinned), free(start), 0; }

/* Makes host memory pass for the current device's, so that a tensor on the CPU can play one on a
 * card. Gives its address there. */
u64 stand_in_adopt(char *start, size_t bytes) {
    ENTER();
    Block *known = block_of(start, bytes);
    if (!known || known->pinned || known->context != CONTEXT) add_block(start, bytes, ON_DEVICE);
    return (u64)start + FAR;
}

int cuInit(unsigned flags) { return getenv("STAND_IN_INIT") ? atoi(getenv("STAND_IN_INIT")) : (int)flags; }
int cuDriverGetVersion(int *version) { return *version = 12000, 0; }
int cuDeviceGetCount(int *count) { return *count = DEVICES, 0; }
int cuDeviceGet(int *device, int ordinal) { return REQUIRE(ordinal < DEVICES), *device = ordinal, 0; }
int cuDeviceGetName(char *name, int length, int device) { return snprintf(name, length, "Stand-in %d", device), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return (void)device, *bytes = 4ull << 30, 0; }
int cuGetErrorString(int code, const char **text) { return *text = code == OUT_OF_MEMORY ? "out of memory" : "injected failure", 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { LOCK(); return retained_contexts |= 1 << device, *context = device + 1, 0; }
int cuCtxPushCurrent_v2(long context) { return REQUIRE(depth < 15 && context >= 1 && context <= DEVICES), contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(long *context) { return REQUIRE(depth > 0), *context = contexts[depth--], 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
    long former = capture_mode;
    return REQUIRE(*mode >= 0 && *mode <= RELAXED), capture_mode = *mode, *mode = former, 0;
}
int cuCtxSetCurrent(long context) { return CONTEXT = context, 0; }

int cuMemAlloc_v2(u64 *address, size_t bytes) {
    ENTER();
    MAY_FAIL(OUT_OF_MEMORY);
    UNSAFE_IN_A_CAPTURE();
    REQUIRE(bytes > 0);
    if (is_full || bytes > 4ull << 30) return OUT_OF_MEMORY;
    return allocations++, *address = (u64)allocate(bytes, 0) + FAR, 0;
}

int cuMemHostAlloc(char **start, size_t bytes, unsigned flags) {
    ENTER();
    MAY_FAIL(OUT_OF_MEMORY);
    UNSAFE_IN_A_CAPTURE();
    REQUIRE(!(flags & 4)); /* write-combined */
    return *start = allocate(bytes, 1), 0;
}

int cuMemHostRegister_v2(char *start, size_t bytes, unsigned flags) {
    ENTER();
    UNSAFE_IN_A_CAPTURE();
    /* Only portable memory is pinned for the other device too. */
    REQUIRE(flags == 1 && (u64)start % 4096 == 0 && bytes > 0);
    if (getenv("STAND_IN_NO_PINNING")) return UNKNOWN;
    for (Block *block = blocks; block; block = block->next)
        REQUIRE(!block->pinned || start + bytes <= block->start || block->start + block->bytes <= start);
    return add_block(start, bytes, REGISTERED), 0;
}

int cuMemHostUnregister(char *start) { ENTER(); UNSAFE_IN_A_CAPTURE(); return remove_block(start, REGISTERED); }
int cuMemFree_v2(u64 address) { ENTER(); return allocations--, release((char *)(address - FAR), 0); }
int cuMemFreeHost(char *start) { ENTER(); return release(start, 1); }

int cuMemsetD8Async(u64 to, unsigned char value, size_t bytes, Stream *stream) {
    ENTER();
    MAY_FAIL(UNKNOWN);
    return enqueue(stream, (Work){SET, on_device(to, bytes), .bytes = bytes, .position = value});
}

/* A real driver copies pageable memory before it returns, which would hide a missing wait. So
 * that is allowed only where pinning is refused. */
static int copy_pageable(char *to, const char *from, size_t bytes, Stream *stream) {
    REQUIRE(getenv("STAND_IN_NO_PINNING"));
    run_until(checked(stream), checked(stream)->queued);
    return memcpy(to, from, bytes), 0;
}

int cuMemcpyHtoDAsync_v2(u64 to, const char *from, size_t bytes, Stream *stream) {
    ENTER();
    if (!block_of(from, bytes)) return copy_pageable(on_device(to, bytes), from, bytes, stream);
    MAY_FAIL(UNKNOWN);
    return enqueue(stream, (Work){COPY, on_device(to, bytes), from, .bytes = bytes});
}

int cuMemcpyDtoHAsync_v2(char *to, u64 from, size_t bytes, Stream *stream) {
    ENTER();
    downloaded_bytes += bytes;
    if (!block_of(to, bytes)) return copy_pageable(to, on_device(from, bytes), bytes, stream);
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
    UNSAFE_IN_A_CAPTURE();
    synchronize(checked(stream), checked(stream)->queued);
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
    REQUIRE(event->live == LIVE && !flags);
    /* An event that was never recorded stands for no work. */
    if (!event->stream) return 0;
    return enqueue(stream, (Work){WAIT, .other = event->stream, .position = event->position});
}

int cuEventSynchronize(Event *event) {
    ENTER();
    REQUIRE(event->live == LIVE && event->stream);
    UNSAFE_IN_A_CAPTURE();
    synchronize(event->stream, event->position);
    MAY_FAIL(UNKNOWN);
    return 0;
}

int cuEventDestroy_v2(Event *event) { ENTER(); return REQUIRE(event->live == LIVE), events--, event->live = 0; }

int cuModuleLoadData(const char **module, const char *ptx) { ENTER(); MAY_FAIL(UNKNOWN); return *module = strdup(ptx), 0; }

int cuModuleGetFunction(void **function, const char *ptx, const char *name) {
    const struct { const char *name; void *function; } known[] = {
        {"fill", kernel_fill}, {"combine", kernel_combine}, {"sum", kernel_sum}, {"uniform", kernel_uniform},
        {"normal", kernel_normal}, {"mask", kernel_mask}, {"hash_chunks", kernel_hash_chunks}, {"gradient", gradient},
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
    Arguments a = function != gradient ? *(Arguments *)parameters[0] : (Arguments){
        *(u64 *)parameters[0], *(u64 *)parameters[1], *(u64 *)parameters[2], .key = *(u64 *)parameters[3], .width = 4};
    if (function == kernel_hash_chunks) {
        /* Its table is in host memory that the driver allocated, and its chunks are on the device. */
        Block *table = block_of((char *)a.input, sizeof(Keys) + a.count * sizeof(Chunk));
        REQUIRE(table && table->pinned == ALLOCATED_ON_HOST && table == block_of((char *)a.out, 4 * a.count * REPORT_BYTES));
        REQUIRE(a.out % 16 == 0 && (u64)blocks_x * threads_x >= 4 * a.count);
        for (Chunk *chunk = (Chunk *)(a.input + sizeof(Keys)), *end = chunk + a.count; chunk < end; chunk++)
            on_device(chunk->address, chunk->length);
        enqueue(stream, (Work){LAUNCH, .threads = (u64)blocks_x * threads_x, .kernel = function, .arguments = a});
        return getenv("STAND_IN_WRONG_HASH") ? enqueue(stream, (Work){SET, (char *)a.out, .bytes = 1}) : 0;
    }
    a.out = (u64)on_device(a.out, function == kernel_sum ? 8 * a.threads : a.count * a.width);
    if (a.input) a.input = (u64)on_device(a.input, a.count * a.width);
    return enqueue(stream, (Work){function == gradient ? GRADIENT : LAUNCH, .threads = (u64)blocks_x * threads_x, .kernel = function, .arguments = a});
}

/* Only cudarc calls these. With no attribute set, it allocates and frees as we do. */
int cuDeviceGetAttribute(int *value, int attribute, int device) { return (void)attribute, (void)device, *value = 0, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return (void)device, 0; }
int cuCtxGetCurrent(long *context) { return *context = CONTEXT, 0; }
int cuModuleUnload(char *module) { return free(module), 0; }
/* cudarc calls it once, as it makes its first stream, and so before any work of its own. */
int cuCtxSynchronize(void) { return cuStreamSynchronize(0); }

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
