// How the portable backward kernels recompute a step's P and dS from q, k, v, dout and the queries'
// statistics.
#pragma once

#include "ops/attention/cuda_tiles.cuh"

namespace {

// ---- The two sides of a tile: q and dout, or k and v ----

struct side {
  head_rows k_or_q, v_or_dout;
};

// `at` is a head of q for both.
template <typename F>
__device__ side query_side(const attention_args &a, head_place at) {
  return {rows_of<F>(a.q, at.batch, at.head, a.rows, a.dim),
          rows_of<F>(a.dout, at.batch, at.head, a.rows, a.value_dim)};
}

template <typename F>
__device__ side key_side(const attention_args &a, head_place at) {
  const int32_t head = at.head / gqa_group(&a);
  return {rows_of<F>(a.k, at.batch, head, a.cols, a.dim),
          rows_of<F>(a.v, at.batch, head, a.cols, a.value_dim)};
}

template <typename F, int ROWS>
__device__ void fetch_side(char *to, const side &x, int32_t first) {
  fetch_rows<F, ROWS>(to, x.k_or_q, first);
  fetch_rows<F, ROWS>(to + ROWS * F::PITCH, x.v_or_dout, first);
}

// A block's own side.
template <typename F, bool IN_REGISTERS>
struct resident_side {
  resident_rows<F, IN_REGISTERS> k_or_q, v_or_dout;

  __device__ explicit resident_side(const char *memory)
      : k_or_q(memory), v_or_dout(memory + F::TILE * F::PITCH) {}

  __device__ void take() {
    k_or_q.take();
    v_or_dout.take();
  }

  // The two GEMMs of a step whose other side is in `stage`.
  template <int STEP>
  __device__ warp_accumulator<STEP> dots(const attention_args &a, const char *stage) const {
    return k_or_q.template mma_abt<STEP>(stage, a.dim);
  }

  template <int STEP>
  __device__ warp_accumulator<STEP> dp(const attention_args &a, const char *stage) const {
    return v_or_dout.template mma_abt<STEP>(stage + STEP * F::PITCH, a.value_dim);
  }
};

// ---- P and dS ----

// The statistics of a thread's own two queries, as query_statistics has them for a pair. A fragment
// j has these as its rows. Where the warp's rows are keys, each fragment has two other queries.
struct own_statistics {
  float4 own_pair;
  float2 own_shifts = {};

  __device__ own_statistics(const attention_args &a, head_place at, int32_t first_row) {
    const query_statistics all = statistics_of(a);
    const int64_t row = attention_lse_offset(&a, at.batch, at.head) + first_row + own_row(0);
    const float *upper = &all.pairs[row / 2].x + row % 2, *lower = upper + 16;
    own_pair = {upper[0], lower[0], upper[2], lower[2]};
    if (!score_is_linear(a.score)) own_shifts = {all.shifts[row], all.shifts[row + 8]};
  }

  __device__ float4 pair(int) const { return own_pair; }
  __device__ float2 shifts(int) const { return own_shifts; }
};

// Turns the dot products into P, and dP into dS. Unless it is FOR_BIAS, dS is taken on through the
// cap. That is done to dP - delta, so that no register has to keep the cap's derivative.
template <typename F, bool BY_KEYS, bool FOR_BIAS, int STEP, typename Statistics>
__device__ void softmax_backward(warp_accumulator<STEP> &s, warp_accumulator<STEP> &dp,
                                 const attention_args &a, const layout_view &layout, step_place at,
                                 const Statistics &statistics) {
  const auto is_second = [](int i) { return BY_KEYS ? i % 2 : i / 2; };
  const bool linear = !FOR_BIAS && score_is_linear(a.score);
  if (!linear) {
    EACH_FRAGMENT(j, STEP) {
      const float4 of = statistics.pair(j);
      EACH_OF(i, 4) dp.at[j][i] -= is_second(i) ? of.w : of.z;
    }
    general_scores<F, BY_KEYS>(s, a, layout, at, [&](int j, int i, float ratio) {
      if (!FOR_BIAS) dp.at[j][i] *= cap_derivative(ratio);
    });
  }
  apply_mask<F, BY_KEYS>(s, layout.bits, at);
  if (linear) {
    EACH_FRAGMENT(j, STEP) {
      const float4 of = statistics.pair(j);
      EACH_OF(i, 4) {
        s.at[j][i] =
            linear_probability(s.at[j][i], linear_rate(a.score), is_second(i) ? of.y : of.x);
        dp.at[j][i] = score_gradient(s.at[j][i], dp.at[j][i], is_second(i) ? of.w : of.z);
      }
    }
  } else {
    EACH_FRAGMENT(j, STEP) {
      const float4 of = statistics.pair(j);
      const float2 shifts = statistics.shifts(j);
      EACH_OF(i, 4) {
        const row_total total = {is_second(i) ? shifts.y : shifts.x, is_second(i) ? of.y : of.x};
        s.at[j][i] = probability(s.at[j][i], total);
        dp.at[j][i] *= s.at[j][i];
      }
    }
  }
}

}  // namespace
