/* A user's kernel: y = factor * x, plus a little noise from the library's generator. */
#include "parablob_philox.h"

#ifndef USER_KERNEL
#define USER_KERNEL extern "C" __global__
#define THREAD ((parablob_u64)blockIdx.x * blockDim.x + threadIdx.x)
#endif

USER_KERNEL void scale(float *y, const float *x, float factor, parablob_u64 count, parablob_u64 key) {
    if (THREAD < count) y[THREAD] = factor * x[THREAD] + parablob_unit(parablob_philox(key, THREAD, 0).words[0]);
}
