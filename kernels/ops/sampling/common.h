// The draw, which the CPU and the GPU share: the Gumbel-max trick. A token's score is its logit
// over the temperature, plus noise that depends on the row's key and the token's id alone. The best
// score wins, so no sums are needed, and a small change of the logits rarely changes the winner.
//
// As in philox.h, every multiply-add is explicit, so that all devices compute the same bits.
#ifndef GK_KERNELS_OPS_SAMPLING_COMMON_H
#define GK_KERNELS_OPS_SAMPLING_COMMON_H

#include "ops/random/philox.h"
#include "ops/sampling/args.h"

#define LN_2F 0.693147181F

typedef struct {
  const void *logits;
  gk_dtype dtype;
  rng_state key;  // token i's noise comes from word i of this Philox stream
} sample_row;

HOST_DEVICE bool is_greedy(const sample_args *args) {
  return args->inverse_temperature == 0;
}

// With no `generator`, it leaves out the key.
HOST_DEVICE sample_row find_row(const sample_args *args, int64_t row, const rng_state *generator) {
  const strided *x = &args->rows.operand[SAMPLE_LOGITS], *seeds = &args->rows.operand[SAMPLE_SEEDS];
  const strided *positions = &args->rows.operand[SAMPLE_POSITIONS];
  int64_t at[SAMPLE_OPERANDS];
  walk_offsets(&args->rows, row, SAMPLE_OPERANDS, at);
  sample_row found = {element_at(x->data, x->dtype, at[SAMPLE_LOGITS]), x->dtype};
  if (!generator) return found;
  rng_state source = {0, 0};
  if (seeds->data) {
    source.seed = ((const uint64_t *)seeds->data)[at[SAMPLE_SEEDS]];
  } else {
    source = *generator;
    source.position += (uint64_t)row;
  }
  if (positions->data) {
    source.position =
        (uint64_t)load_integer(positions->data, positions->dtype, at[SAMPLE_POSITIONS]);
  }
  philox_block block = philox(source, 0);
  found.key.seed = (uint64_t)block.word[0] << 32 | block.word[1];
  found.key.position = (uint64_t)block.word[2] << 32 | block.word[3];
  return found;
}

// ---- Noise ----

// ln v, for a normal v above 0. Near 1 it uses `v_minus_1`, which can have more bits.
HOST_DEVICE float precise_log(float v, float v_minus_1) {
  int32_t exponent = (int32_t)(float_bits(v) - float_bits(0.70710678F)) >> 23;
  float f = exponent == 0 ? v_minus_1 : bits_float(float_bits(v) - ((uint32_t)exponent << 23)) - 1;
  float s = f / (2 + f);
  return fmaf((float)exponent, LN_2F, 2 * s * atanh_ratio(s));
}

// -ln(-ln(1 - u)) for u = (word + 1/2) / 2^32, which is from -3.2 to 22.9. An unlikely token wins
// by a small u, of which a float keeps every bit. So none is drawn too often, even if its chance is
// below 2^-32.
HOST_DEVICE float gumbel_noise(uint32_t word) {
  float u = fmaf((float)word, 0x1p-32F, 0x1p-33F), rest = fmaf((float)~word, 0x1p-32F, 0x1p-33F);
  float exponential = -precise_log(rest, -u);
  return -precise_log(exponential, exponential - 1);
}

// Above gumbel_noise(word), which is below -ln u. A float's bits are a lower bound on its log2.
HOST_DEVICE float noise_bound(uint32_t word) {
  float bits = (float)(int32_t)float_bits((float)(int32_t)(word >> 1));
  return (127 + 31.01F - bits * 0x1p-23F) * LN_2F;
}

// ---- The contest ----

// A score of -inf is nobody's, and one of +inf stands for a logit of +inf or NaN.
typedef struct {
  double score;
  float noise;
  int32_t id;
} contender;

HOST_DEVICE contender nobody(void) {
  contender c = {-INFINITY, 0, 0};
  return c;
}

HOST_DEVICE float nan_as_infinity(float logit) {
  return logit == logit ? logit : INFINITY;
}

HOST_DEVICE contender contend(const sample_args *args, float logit, int32_t id, uint32_t word) {
  float noise = gumbel_noise(word);
  contender c = {fma((double)nan_as_infinity(logit), args->inverse_temperature, (double)noise),
                 noise, id};
  return c;
}

HOST_DEVICE contender contend_alone(const sample_args *args, rng_state key, float logit,
                                    int32_t id) {
  philox_block b = philox(key, id / PHILOX_WORDS);
  uint32_t even = id & 2 ? b.word[2] : b.word[0], odd = id & 2 ? b.word[3] : b.word[1];
  return contend(args, logit, id, id & 1 ? odd : even);
}

// At a tiny temperature a score has no bits left for the noise, which must still decide between
// equal logits.
HOST_DEVICE contender better(contender a, contender b) {
  if (a.score != b.score) return a.score > b.score ? a : b;
  if (a.noise != b.noise) return a.noise > b.noise ? a : b;
  return a.id < b.id ? a : b;
}

HOST_DEVICE int64_t chosen_id(contender winner) {
  return fabs(winner.score) == INFINITY ? -1 : winner.id;
}

#endif
