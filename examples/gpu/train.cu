/* A user's kernel: the gradient of a model with one weight for each input. */
#include "parablob_philox.h"

#ifndef USER_KERNEL
#define USER_KERNEL extern "C" __global__
#define THREAD ((parablob_u64)blockIdx.x * blockDim.x + threadIdx.x)
#endif

/* The true weights are all 3. Each thread draws its input from a random stream of its own. */
USER_KERNEL void gradient(float *out, const float *weights, parablob_u64 count, parablob_u64 key) {
    if (THREAD >= count) return;
    float input = parablob_unit(parablob_philox(key, THREAD, 0).words[0]);
    out[THREAD] = (weights[THREAD] * input - 3.0f * input) * input;
}
