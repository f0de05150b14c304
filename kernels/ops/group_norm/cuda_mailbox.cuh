// How a block hands a pair of sums to another while both run. The pair is stored and loaded as one
// word, a message, which is never 0. So it is its own flag, and neither side needs a fence.
#pragma once

#include "cuda/cuda.cuh"

using message = unsigned long long;

// The bits are inverted, and the one NaN that would give 0 becomes another.
__device__ inline void post(message *box, float2 pair) {
  const message word = message(~float_bits(pair.y)) << 32 | max(~float_bits(pair.x), 1U);
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(box), "l"(word));
}

// Waits for the messages in `count` boxes, at most COUNT, that are `stride` apart. Further pairs
// are 0.
template <int COUNT>
__device__ __forceinline__ void receive(float2 (&pairs)[COUNT], const message *box, int64_t stride,
                                        int count) {
  message messages[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) messages[i] = i < count ? 0 : ~message(0);
  for (bool waits = true; waits;) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (uint32_t(messages[i]) != 0) continue;
      asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];"
                   : "=l"(messages[i])
                   : "l"(box + i * stride));
    }
    waits = false;
#pragma unroll
    for (message one : messages) waits |= uint32_t(one) == 0;
  }
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    pairs[i] = {bits_float(~uint32_t(messages[i])), bits_float(~uint32_t(messages[i] >> 32))};
}
