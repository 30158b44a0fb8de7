/* The library's kernels. scripts/ptx.py compiles them to kernels.ptx.
 *
 * No thread depends on another, and the code is also C, so the tests' stand-in driver runs this
 * very source on the host, one thread after the other.
 */
#include "parablob_philox.h"

typedef parablob_u32 u32;
typedef parablob_u64 u64;

#ifndef KERNEL
#define KERNEL(name) extern "C" __global__ void name(Arguments a)
#define THREAD ((u64)blockIdx.x * blockDim.x + threadIdx.x)
#define BYTES_AT(address) ((const unsigned char *)(address))
#define COUNT_ONES(word) __popcll(word)
#endif

/* `Arguments` in src/device/kernel.rs. */
typedef struct {
    u64 out, input, count, threads;
    u64 key, stream, block, threshold;
    u64 bits[2];
    u32 dtype, width, absolute, unused;
    float scale, shift, low, high;
} Arguments;

enum { F32, F64, F16, BF16, BOOL, U8, U16, U32, U64, I8, I16, I32, I64 };

#define EACH(i, end) if (THREAD < a.threads) for (u64 i = THREAD; i < (end); i += a.threads)

PARABLOB_INLINE float from_f16(u32 bits) {
    u32 magnitude = bits & 0x7fff;
    u32 wide = magnitude < 0x400    ? parablob_bits((float)magnitude * (1.0f / 16777216.0f))
               : magnitude < 0x7c00 ? (magnitude << 13) + (112 << 23)
                                    : magnitude << 13 | 0x7f800000;
    return parablob_float(wide | (bits & 0x8000) << 16);
}

/* Drops `dropped` low bits, rounding to the nearest and ties to even. */
PARABLOB_INLINE u32 rounded(u32 bits, u32 dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

PARABLOB_INLINE u32 to_f16(float value) {
    u32 magnitude = parablob_bits(value) & 0x7fffffff;
    /* The last bit of a number near 0.5 is worth 2^-24, as that of a subnormal half is. */
    u32 narrow = magnitude > 0x7f800000    ? 0x7e00 | (magnitude >> 13 & 0x3ff)
                 : magnitude >= 0x47800000 ? 0x7c00
                 : magnitude >= 0x38800000 ? rounded(magnitude - (112 << 23), 13)
                                           : parablob_bits(parablob_float(magnitude) + 0.5f) - 0x3f000000;
    return narrow | (parablob_bits(value) >> 16 & 0x8000);
}

PARABLOB_INLINE void store_float(Arguments a, u64 i, float value) {
    u32 bits = parablob_bits(value);
    switch (a.dtype) {
    case F32: ((float *)a.out)[i] = value; break;
    case F64: ((double *)a.out)[i] = value; break;
    case F16: ((unsigned short *)a.out)[i] = to_f16(value); break;
    default: ((unsigned short *)a.out)[i] = value != value ? bits >> 16 | 0x40 : rounded(bits, 16);
    }
}

PARABLOB_INLINE float load_float(u32 dtype, u64 values, u64 i) {
    if (dtype == F32) return ((const float *)values)[i];
    u32 bits = ((const unsigned short *)values)[i];
    return dtype == F16 ? from_f16(bits) : parablob_float(bits << 16);
}

PARABLOB_INLINE double load_number(u32 dtype, u64 values, u64 i) {
    switch (dtype) {
    case F64: return ((const double *)values)[i];
    case U8: return ((const unsigned char *)values)[i];
    case U16: return ((const unsigned short *)values)[i];
    case U32: return ((const u32 *)values)[i];
    case U64: return (double)((const u64 *)values)[i];
    case I8: return ((const signed char *)values)[i];
    case I16: return ((const short *)values)[i];
    case I32: return ((const int *)values)[i];
    case I64: return (double)((const long long *)values)[i];
    default: return load_float(dtype, values, i);
    }
}

PARABLOB_INLINE void store_bits(Arguments a, u64 i, u64 low, u64 high) {
    switch (a.width) {
    case 1: ((unsigned char *)a.out)[i] = (unsigned char)low; break;
    case 2: ((unsigned short *)a.out)[i] = (unsigned short)low; break;
    case 4: ((u32 *)a.out)[i] = (u32)low; break;
    case 8: ((u64 *)a.out)[i] = low; break;
    default: ((u64 *)a.out)[2 * i] = low, ((u64 *)a.out)[2 * i + 1] = high;
    }
}

KERNEL(fill) {
    EACH(i, a.count) store_bits(a, i, a.bits[0], a.bits[1]);
}

/* out += factor * input or, with no input, out *= factor. An f64's factor is in `bits`. */
KERNEL(combine) {
    union { u64 bits; double value; } factor = {a.bits[0]};
    EACH(i, a.count) {
        if (a.dtype == F64) {
            double *out = (double *)a.out + i;
            *out = a.input ? *out + factor.value * ((const double *)a.input)[i] : *out * factor.value;
        } else {
            float out = load_float(a.dtype, a.out, i);
            store_float(a, i, a.input ? out + a.scale * load_float(a.dtype, a.input, i) : out * a.scale);
        }
    }
}

/* Each thread leaves the compensated sum of its elements in `out`. */
KERNEL(sum) {
    double total = 0, lost = 0;
    EACH(i, a.count) {
        double value = load_number(a.dtype, a.input, i);
        if (a.absolute && value < 0) value = -value;
        double next = total + value, added = next - total;
        lost += (total - (next - added)) + (value - added);
        total = next;
    }
    /* After an infinity, the carried error is NaN. */
    if (THREAD < a.threads) ((double *)a.out)[THREAD] = lost == lost ? total + lost : total;
}

#define EACH_BLOCK(block) EACH(block, (a.count + 3) / 4)
#define EACH_WORD(word, block) for (int word = 0; word < 4; word++) if (4 * block + word < a.count)

KERNEL(uniform) {
    EACH_BLOCK(block) {
        parablob_block random = parablob_philox(a.key, a.stream, a.block + block);
        EACH_WORD(word, block) {
            float value = parablob_unit(random.words[word]) * a.scale + a.shift;
            store_float(a, 4 * block + word, value < a.low ? a.low : value > a.high ? a.high : value);
        }
    }
}

KERNEL(normal) {
    EACH_BLOCK(block) {
        parablob_block random = parablob_philox(a.key, a.stream, a.block + block);
        float values[4];
        parablob_normal_pair(random.words[0], random.words[1], values);
        parablob_normal_pair(random.words[2], random.words[3], values + 2);
        EACH_WORD(word, block) store_float(a, 4 * block + word, values[word] * a.scale + a.shift);
    }
}

KERNEL(mask) {
    EACH_BLOCK(block) {
        parablob_block random = parablob_philox(a.key, a.stream, a.block + block);
        EACH_WORD(word, block) store_bits(a, 4 * block + word, random.words[word] < a.threshold ? a.bits[0] : 0, 0);
    }
}

/* XXH3-128 of many chunks, and the count of their values that are not finite.
 *
 * Past 240 bytes the hash has eight accumulators, which take in 64 bytes (a stripe) at a time and
 * mix only in pairs. So four threads share a chunk: each has one pair, and 16 bytes of every stripe.
 * The host merges the accumulators. A shorter chunk is handed to the host as it is.
 *
 * The structs are those of src/device/hashing.rs, and `Marks` is that of src/types/non_finite.rs.
 */
typedef struct { u64 signs, non_finite_addend, nan_addend, inverted, either_sign; } Marks;
typedef struct { u64 address, length; Marks marks; u64 unused; } Chunk;
typedef struct { u64 secret[24], for_last_stripe[8], accumulators[8]; } Keys;
typedef struct { u64 first, second, non_finite, nans; } Quarter;
typedef struct __attribute__((aligned(16))) { u64 first, second; } Pair;

enum { STRIPE = 64, STRIPES_IN_BLOCK = 16, BLOCK = 1024, LONGEST_SHORT = 240, REPORT_BYTES = 64 };

/* The 16 bytes at any address. Those from `count` on are not read, and count as zero. */
PARABLOB_INLINE Pair pair_of_bytes(const unsigned char *bytes, long long count) {
    Pair pair = {0, 0};
    for (int at = 0; at < 8; at++) {
        if (at < count) pair.first |= (u64)bytes[at] << 8 * at;
        if (at + 8 < count) pair.second |= (u64)bytes[at + 8] << 8 * at;
    }
    return pair;
}

PARABLOB_INLINE void accumulate(Quarter *sums, Pair words, u64 first_key, u64 second_key) {
    u64 first = words.first ^ first_key, second = words.second ^ second_key;
    sums->first += words.second + (u64)(u32)first * (u32)(first >> 32);
    sums->second += words.first + (u64)(u32)second * (u32)(second >> 32);
}

PARABLOB_INLINE u64 scrambled(u64 accumulator, u64 key) {
    return (accumulator ^ accumulator >> 47 ^ key) * 0x9E3779B1u;
}

PARABLOB_INLINE u64 marked(Marks marks, u64 word, u64 addend) {
    word ^= marks.inverted;
    return ((word & ~marks.signs) + addend) & marks.signs & (word | marks.either_sign);
}

PARABLOB_INLINE void count_non_finite(Quarter *sums, Marks marks, Pair words) {
    u64 first = marked(marks, words.first, marks.non_finite_addend);
    u64 second = marked(marks, words.second, marks.non_finite_addend);
    if (first | second) {
        sums->non_finite += COUNT_ONES(first) + COUNT_ONES(second);
        sums->nans += COUNT_ONES(marked(marks, words.first, marks.nan_addend));
        sums->nans += COUNT_ONES(marked(marks, words.second, marks.nan_addend));
    }
}

/* `input` is the keys and then `count` chunks. Each thread has REPORT_BYTES of `out`. */
KERNEL(hash_chunks) {
    if (THREAD >= 4 * a.count) return;
    const Keys *keys = (const Keys *)a.input;
    const Chunk chunk = ((const Chunk *)(keys + 1))[THREAD / 4];
    const u64 quarter = THREAD % 4;
    const unsigned char *start = BYTES_AT(chunk.address);
    unsigned char *report = (unsigned char *)a.out + REPORT_BYTES * THREAD;

    if (chunk.length <= LONGEST_SHORT) {
        for (u64 at = 0; at < REPORT_BYTES; at += 16) {
            u64 offset = REPORT_BYTES * quarter + at;
            *(Pair *)(report + at) = pair_of_bytes(start + offset, (long long)(chunk.length - offset));
        }
        return;
    }

    /* Stripe n of a block has the keys n and n + 1. The last two are for the scramble. */
    u64 key[STRIPES_IN_BLOCK + 2];
#pragma unroll
    for (int at = 0; at < STRIPES_IN_BLOCK + 2; at++) key[at] = keys->secret[2 * quarter + at];
    Quarter sums = {keys->accumulators[2 * quarter], keys->accumulators[2 * quarter + 1], 0, 0};
    const unsigned char *own = start + 16 * quarter;

    /* The last byte is always left for the last stripe. */
    const u64 whole_blocks = (chunk.length - 1) / BLOCK;
    for (u64 block = 0; block < whole_blocks; block++, own += BLOCK) {
        /* All of a block's loads are started before any is needed, since each takes long. */
        Pair words[STRIPES_IN_BLOCK];
        if (chunk.address % 16 == 0) {
#pragma unroll
            for (int at = 0; at < STRIPES_IN_BLOCK; at++) words[at] = *(const Pair *)(own + STRIPE * at);
        } else {
#pragma unroll
            for (int at = 0; at < STRIPES_IN_BLOCK; at++) words[at] = pair_of_bytes(own + STRIPE * at, 16);
        }
#pragma unroll
        for (int at = 0; at < STRIPES_IN_BLOCK; at++) {
            accumulate(&sums, words[at], key[at], key[at + 1]);
            count_non_finite(&sums, chunk.marks, words[at]);
        }
        sums.first = scrambled(sums.first, key[STRIPES_IN_BLOCK]);
        sums.second = scrambled(sums.second, key[STRIPES_IN_BLOCK + 1]);
    }

    const u64 whole_stripes = (chunk.length - 1) % BLOCK / STRIPE;
    for (u64 at = 0; at < whole_stripes; at++, own += STRIPE) {
        Pair words = pair_of_bytes(own, 16);
        accumulate(&sums, words, keys->secret[2 * quarter + at], keys->secret[2 * quarter + at + 1]);
        count_non_finite(&sums, chunk.marks, words);
    }

    /* The hash ends with the last 64 bytes, some of which it has seen. The count takes only the rest. */
    Pair last = pair_of_bytes(start + chunk.length - STRIPE + 16 * quarter, 16);
    accumulate(&sums, last, keys->for_last_stripe[2 * quarter], keys->for_last_stripe[2 * quarter + 1]);
    count_non_finite(&sums, chunk.marks, pair_of_bytes(own, start + chunk.length - own));
    *(Quarter *)report = sums;
}
