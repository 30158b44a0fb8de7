/* parablob's random numbers, for your own kernels. This is both CUDA and C, and includes nothing.
 *
 * It gives the same bits as the Rust code if multiplications and additions are not fused:
 * compile with --fmad=false (nvcc, NVRTC) or -ffp-contract=off (C), and without fast math.
 *
 *     __global__ void noise(float *out, parablob_u64 key) {   // key is RandomStreams::key()
 *         parablob_u64 thread = blockIdx.x * blockDim.x + threadIdx.x;
 *         parablob_block block = parablob_philox(key, thread, 0);
 *         out[thread] = parablob_unit(block.words[0]);        // streams.get(thread).uniform()
 *     }
 */
#ifndef PARABLOB_PHILOX_H
#define PARABLOB_PHILOX_H

typedef unsigned int parablob_u32;
typedef unsigned long long parablob_u64;

#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define PARABLOB_INLINE static __device__ __forceinline__
#define parablob_bits __float_as_uint
#define parablob_float __uint_as_float
#define parablob_sqrt __fsqrt_rn
#else
#define PARABLOB_INLINE static inline
#define parablob_sqrt __builtin_sqrtf
typedef union { float value; parablob_u32 bits; } parablob_pun;
PARABLOB_INLINE parablob_u32 parablob_bits(float value) { return (parablob_pun){.value = value}.bits; }
PARABLOB_INLINE float parablob_float(parablob_u32 bits) { return (parablob_pun){.bits = bits}.value; }
#endif

typedef struct { parablob_u32 words[4]; } parablob_block;

/* Block number `block` of a stream: Philox4x32-10. */
PARABLOB_INLINE parablob_block parablob_philox(parablob_u64 key, parablob_u64 stream, parablob_u64 block) {
    parablob_u32 a = (parablob_u32)block, b = (parablob_u32)(block >> 32);
    parablob_u32 c = (parablob_u32)stream, d = (parablob_u32)(stream >> 32);
    parablob_u32 low_key = (parablob_u32)key, high_key = (parablob_u32)(key >> 32);
    for (int round = 0; round < 10; round++) {
        parablob_u64 first = (parablob_u64)a * 0xD2511F53u, second = (parablob_u64)c * 0xCD9E8D57u;
        a = (parablob_u32)(second >> 32) ^ b ^ low_key;
        b = (parablob_u32)second;
        c = (parablob_u32)(first >> 32) ^ d ^ high_key;
        d = (parablob_u32)first;
        low_key += 0x9E3779B9u;
        high_key += 0xBB67AE85u;
    }
    parablob_block result = {{a, b, c, d}};
    return result;
}

/* In [0, 1). */
PARABLOB_INLINE float parablob_unit(parablob_u32 word) {
    return (float)(int)(word >> 8) * (1.0f / 16777216.0f);
}

PARABLOB_INLINE float parablob_ln(float value) {
    parablob_u32 shifted = parablob_bits(value) - 0x3f3504f3u;
    float exponent = (float)((int)shifted >> 23);
    float mantissa = parablob_float((shifted & 0x007fffffu) + 0x3f3504f3u);
    float s = (mantissa - 1.0f) / (mantissa + 1.0f);
    float z = s * s;
    float series = 2.0f + z * (2.0f / 3.0f + z * (2.0f / 5.0f + z * (2.0f / 7.0f + z * (2.0f / 9.0f))));
    return exponent * 0.693147180559945f + s * series;
}

/* Two standard normals from two words. */
PARABLOB_INLINE void parablob_normal_pair(parablob_u32 length, parablob_u32 turn, float *pair) {
    float radius = parablob_sqrt(parablob_ln(((float)(int)(length >> 1) + 0.5f) * (1.0f / 2147483648.0f)) * -2.0f);
    float x = (float)(int)(turn << 2) * (0.785398163397448f / 2147483648.0f);
    float z = x * x;
    float sine = x * (1.0f + z * (-1.0f / 6.0f + z * (1.0f / 120.0f + z * (-1.0f / 5040.0f + z * (1.0f / 362880.0f)))));
    float cosine = 1.0f + z * (-0.5f + z * (1.0f / 24.0f + z * (-1.0f / 720.0f + z * (1.0f / 40320.0f))));
    radius = parablob_float(parablob_bits(radius) ^ (turn & 0x80000000u));
    pair[0] = radius * (turn & 0x40000000u ? sine : cosine);
    pair[1] = radius * (turn & 0x40000000u ? cosine : sine);
}

#endif
