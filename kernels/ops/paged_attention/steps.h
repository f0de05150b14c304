// The steps that a row of q or of the new keys takes before paged attention, for every device.
#ifndef GK_KERNELS_OPS_PAGED_ATTENTION_STEPS_H
#define GK_KERNELS_OPS_PAGED_ATTENTION_STEPS_H

#include "ops/paged_attention/args.h"
#include "ops/rotary/common.h"

HOST_DEVICE rotation rotation_at(const head_steps *steps, int32_t position, int32_t pair) {
  const double frequency =
      steps->frequencies ? steps->frequencies[pair] : exp2(pair * steps->log2_ratio);
  return rotation_by(position * (frequency * (1 / TURN)), steps->scale);
}

// A row is shared among `lanes` workers, of which this is number `lane`.
typedef struct {
  const void *from, *norm;  // `norm` may be NULL
  void *to;                 // may be `from`
  gk_dtype dtype;
  int32_t size, lane, lanes;
} head_row;

// This worker's part of the sum of the row's squares.
HOST_DEVICE float head_squares(const head_row *row) {
  float sum = 0;
  for (int32_t i = row->lane; i < row->size; i += row->lanes) {
    const float value = load_float(row->from, row->dtype, i);
    sum += value * value;
  }
  return sum;
}

HOST_DEVICE float normed_feature(const head_row *row, float factor, int32_t i) {
  const float value = load_float(row->from, row->dtype, i);
  return row->norm ? value * factor * load_float(row->norm, row->dtype, i) : value;
}

// Writes this worker's part. `squares` is the whole row's, and `rotations` has one for each pair.
HOST_DEVICE void write_head(const head_steps *steps, const head_row *row, float squares,
                            const rotation *rotations) {
  const float factor = inverse_deviation(squares / (float)row->size + steps->eps);
  for (int32_t pair = row->lane; pair < steps->pairs; pair += row->lanes) {
    const int32_t i = steps->interleaved ? 2 * pair : pair;
    const int32_t j = steps->interleaved ? i + 1 : i + steps->pairs;
    float first = normed_feature(row, factor, i), second = normed_feature(row, factor, j);
    rotate(rotations[pair], &first, &second);
    store_float(row->to, row->dtype, i, first);
    store_float(row->to, row->dtype, j, second);
  }
  for (int32_t i = 2 * steps->pairs + row->lane; i < row->size; i += row->lanes) {
    store_float(row->to, row->dtype, i, normed_feature(row, factor, i));
  }
}

#endif
