// The Philox4x32-10 generator (Salmon, Moraes, Dror and Shaw, 2011), and its uniform, normal
// (Box-Muller), exponential and integer distributions.
//
// Every device must compute the same bits. So this file calls no library's logarithm or sine, and
// every multiply-add is an explicit fmaf, which leaves a compiler no choice about contraction.
#ifndef GK_KERNELS_OPS_RANDOM_PHILOX_H
#define GK_KERNELS_OPS_RANDOM_PHILOX_H

#include "common/numeric.h"
#include "ops/random/args.h"

#define PHILOX_WORDS 4

typedef struct {
  uint32_t word[PHILOX_WORDS];
} philox_block;

// The block `ahead` counters past the state's position. The counter's upper half is 0.
HOST_DEVICE philox_block philox(rng_state state, int64_t ahead) {
  uint64_t counter = state.position + (uint64_t)ahead;
  uint32_t x0 = (uint32_t)counter, x1 = (uint32_t)(counter >> 32), x2 = 0, x3 = 0;
  uint32_t key0 = (uint32_t)state.seed, key1 = (uint32_t)(state.seed >> 32);
  for (int round = 0; round < 10; round++, key0 += 0x9E3779B9U, key1 += 0xBB67AE85U) {
    uint64_t first = (uint64_t)x0 * 0xD2511F53U, second = (uint64_t)x2 * 0xCD9E8D57U;
    x0 = (uint32_t)(second >> 32) ^ x1 ^ key0;
    x1 = (uint32_t)second;
    x2 = (uint32_t)(first >> 32) ^ x3 ^ key1;
    x3 = (uint32_t)first;
  }
  philox_block block = {{x0, x1, x2, x3}};
  return block;
}

HOST_DEVICE int64_t counters_used(const draw_args *args) {
  if (args->peeks) return 0;
  return args->distribution == DRAW_INTEGERS ? args->count : ceil_div(args->count, PHILOX_WORDS);
}

// The largest number below 1 in a float type.
HOST_DEVICE float below_one(gk_dtype dtype) {
#define ROW(listed, name, Bits, lowest, highest) \
  if (dtype == listed) return 1 - 1.0F / (highest);
  FLOAT_DTYPES(ROW)
#undef ROW
  return 1;
}

HOST_DEVICE void draw_uniforms(philox_block block, float most, float *four) {
  for (int i = 0; i < PHILOX_WORDS; i++) {
    float value = (float)(int32_t)(block.word[i] >> 8) * 0x1p-24F;
    four[i] = value < most ? value : most;
  }
}

// atanh(s) / s, for s from -0.18 to 0.18.
HOST_DEVICE float atanh_ratio(float s) {
  float s2 = s * s;
  return fmaf(s2, fmaf(s2, fmaf(s2, fmaf(s2, 1 / 9.0F, 1 / 7.0F), 0.2F), 1 / 3.0F), 1);
}

// sqrt(-2 ln u), for a u in (0, 1] made of 30 random bits. With u = m 2^e and m near 1, ln m is the
// series of 2 atanh((m - 1) / (m + 1)).
HOST_DEVICE float normal_radius(uint32_t word) {
  uint32_t bits = float_bits((float)(int32_t)(word >> 1 | 1));
  uint32_t exponent = (bits - float_bits(0.70710678F)) >> 23;
  float m = bits_float(bits - (exponent << 23)), s = (m - 1) / (m + 1);
  return sqrtf(fmaf((float)(31 - (int32_t)exponent), 1.38629436F, -4 * s * atanh_ratio(s)));
}

// The Box-Muller transform. The angle is within 45 degrees of an axis, which two more bits choose.
HOST_DEVICE void draw_normal_pair(uint32_t radius_word, uint32_t angle_word, float *two) {
  float t = (float)((int32_t)angle_word >> 7 | 1) * (0.78539816F * 0x1p-24F), t2 = t * t;
  float sine =
      t *
      fmaf(t2, fmaf(t2, fmaf(t2, fmaf(t2, 1 / 362880.0F, -1 / 5040.0F), 1 / 120.0F), -1 / 6.0F), 1);
  float cosine =
      fmaf(t2, fmaf(t2, fmaf(t2, fmaf(t2, 1 / 40320.0F, -1 / 720.0F), 1 / 24.0F), -0.5F), 1);
  float radius = normal_radius(radius_word), signed_radius = angle_word & 2 ? -radius : radius;
  two[0] = signed_radius * (angle_word & 1 ? sine : cosine);
  two[1] = signed_radius * (angle_word & 1 ? cosine : sine);
}

HOST_DEVICE void draw_normals(philox_block block, float *four) {
  draw_normal_pair(block.word[0], block.word[1], four);
  draw_normal_pair(block.word[2], block.word[3], four + 2);
}

HOST_DEVICE void draw_exponentials(philox_block block, float *four) {
  for (int i = 0; i < PHILOX_WORDS; i++) {
    float radius = normal_radius(block.word[i]);
    four[i] = fmaf(radius, radius, 0x1p-24F);
  }
}

// Multiplies `high` by the block, read as a 128-bit fraction. The relative bias of any value is
// under 2^-65.
HOST_DEVICE int64_t draw_integer(philox_block block, int64_t high) {
  __uint128_t upper = (uint64_t)block.word[0] << 32 | block.word[1];
  __uint128_t lower = (uint64_t)block.word[2] << 32 | block.word[3];
  return (int64_t)((upper * (uint64_t)high + (lower * (uint64_t)high >> 64)) >> 64);
}

#endif
