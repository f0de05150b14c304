// The portable FlashAttention-2 forward pass; args.h has the shapes. A thread block keeps one
// tile's height of queries of one head, streams the keys and values of that row of tiles, and runs
// an online softmax.
//
// Split-KV (flash decoding): where few queries would leave SMs idle, each block takes a range of
// the row's keys and writes its online softmax and output so far. A second kernel merges those in
// a fixed order, and adds the sink.
#include "ops/attention/cuda_tiles.cuh"

namespace {

struct forward_params {
  attention_args args;
  lpt_order order;

  // If the keys are split: [batch heads rows][splits] rows, and as many outputs.
  softmax_row *partial_rows;
  float *partial_out;
};

template <typename F>
struct forward_shape {
  static constexpr int STEP = F::ROW_BYTES <= 256 ? 64 : F::ROW_BYTES == 512 ? 32 : 8;
  static constexpr bool IN_REGISTERS = !F::IS_F32 && F::DIM <= 128;
  static constexpr int STAGE_BYTES = 2 * STEP * F::PITCH;
  static constexpr int QUERIES_AT = (IN_REGISTERS ? 1 : 2) * STAGE_BYTES;
  static constexpr int BYTES = 2 * STAGE_BYTES + (IN_REGISTERS ? 0 : F::TILE * F::PITCH);
  static constexpr int BLOCKS = IN_REGISTERS && F::DIM == 64 ? 3 : 2;  // on an SM
};

// A thread's two rows: their online softmax, and their output so far.
template <int DIM>
struct online_softmax {
  softmax_row rows[2] = {empty_softmax_row(), empty_softmax_row()};
  warp_accumulator<DIM> acc = {};

  // Turns S into P, and rescales the output to the new maximum. If `linear`, S is the dot products.
  template <int STEP>
  __device__ void step(warp_accumulator<STEP> &s, bool linear, float rate) {
    float factors[2];
    EACH_OF(h, 2) {
      float largest = -INFINITY;
      EACH_FRAGMENT(j, STEP) largest = fmaxf(largest, fmaxf(s.at[j][2 * h], s.at[j][2 * h + 1]));
      largest = quad_max(largest);
      factors[h] = raise_base(&rows[h], linear ? base_for(largest, rate) : largest, linear);
    }
    if (linear) {
      EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) {
        s.at[j][i] = linear_probability(s.at[j][i], rate, rows[i / 2].base);
      }
    } else {
      EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) {
        s.at[j][i] = probability(s.at[j][i], {rows[i / 2].base, 0});
      }
    }
    float sums[2] = {};
    EACH_FRAGMENT(j, STEP) EACH_OF(i, 4) sums[i / 2] += s.at[j][i];
    EACH_OF(h, 2) rows[h].sum += sums[h];
    EACH_FRAGMENT(j, DIM) EACH_OF(i, 4) acc.at[j][i] *= factors[i / 2];
  }

  // A row with no key becomes 0, whatever the values in its tiles are.
  __device__ void scale_output(int h, bool is_empty, float factor) {
    EACH_FRAGMENT(j, DIM) EACH_OF(e, 2) {
      acc.at[j][2 * h + e] = is_empty ? 0 : acc.at[j][2 * h + e] * factor;
    }
  }
};

template <typename F>
__device__ void store_partial(const forward_params &params, int64_t part,
                              const warp_accumulator<F::DIM> &acc, int h, softmax_row row) {
  if (lane() % 4 == 0) params.partial_rows[part] = row;
  EACH_FRAGMENT(j, F::DIM) {
    float *to = params.partial_out + part * F::DIM + acc_column<F>(j);
    *reinterpret_cast<float2 *>(to) = {acc.at[j][2 * h], acc.at[j][2 * h + 1]};
  }
}

template <typename F>
__global__ void __launch_bounds__(F::THREADS, forward_shape<F>::BLOCKS)
    attention_forward_kernel(const __grid_constant__ forward_params params) {
  using shape = forward_shape<F>;
  constexpr int STEP = shape::STEP, STEPS = F::TILE / STEP;
  extern __shared__ __align__(16) char memory[];
  const attention_args &a = params.args;
  const layout_view &layout = a.layout;

  const int32_t splits = a.plan.splits, split = blockIdx.x % splits;
  const lpt_order::place place = params.order[blockIdx.x / splits];
  const int32_t batch = place.head / a.heads, head = place.head % a.heads;
  const int32_t lines = attention_entry(&a, batch, head) * layout.block_rows;
  const int32_t row = a.row_order[lines + place.rank], first_row = row * F::TILE;
  const int32_t start = layout.row_start[lines + row], end = layout.row_start[lines + row + 1];
  const int32_t share = (end - start + splits - 1) / splits, first = start + split * share;
  const int32_t tiles = max(min(share, end - first), 0);

  const head_rows k = rows_of<F>(a.k, batch, head / gqa_group(&a), a.cols, a.dim);
  const head_rows v = rows_of<F>(a.v, batch, head / gqa_group(&a), a.cols, a.value_dim);
  fetch_rows<F, F::TILE>(memory + shape::QUERIES_AT, rows_of<F>(a.q, batch, head, a.rows, a.dim),
                         first_row);
  resident_rows<F, shape::IN_REGISTERS> queries(memory + shape::QUERIES_AT);
  online_softmax<F::DIM> softmax;
  const bool has_rows = warp_row() < a.rows - first_row, linear = score_is_linear(a.score);
  mainloop<shape::STAGE_BYTES>(
      memory, tiles * STEPS,
      [&](uint32_t step, char *stage) {
        const int32_t key = layout.col[first + step / STEPS] * F::TILE + step % STEPS * STEP;
        fetch_rows<F, STEP>(stage, k, key);
        fetch_rows<F, STEP>(stage + STEP * F::PITCH, v, key);
      },
      [&] { queries.take(); },
      [&](uint32_t step, const char *stage) {
        if (!has_rows) return;
        const int32_t number = first + step / STEPS;
        const step_place at = {number, layout.mask[number], int(step % STEPS * STEP), head};
        warp_accumulator<STEP> s = queries.template mma_abt<STEP>(stage, a.dim);
        if (!linear) general_scores<F, false>(s, a, layout, at, [](int, int, float) {});
        apply_mask<F, false>(s, layout.bits, at);
        softmax.step(s, linear, linear_rate(a.score));
        mma_ab<F>(softmax.acc, s, stage + STEP * F::PITCH, a.value_dim);
      });

  EACH_OF(h, 2) {
    const softmax_row joined = join_quad(softmax.rows[h]);
    const int32_t query = first_row + own_row(h);
    if (query >= a.rows) continue;
    const int64_t index = query_index(&a, batch, head, query);
    const softmax_end row_end =
        end_softmax_row(joined, attention_sink(&a, head, query), linear, !F::IS_F32);
    softmax.scale_output(h, row_end.is_empty, splits > 1 ? 1 : row_end.inverse);
    if (splits > 1) {
      store_partial<F>(params, index * splits + split, softmax.acc, h, joined);
    } else if (lane() % 4 == 0) {
      a.lse[index] = row_end.lse;
      a.totals[index] = row_end.total;
    }
  }
  if (splits == 1) {
    store_accumulator<F>(memory, softmax.acc, rows_of<F>(a.out, batch, head, a.rows, a.value_dim),
                         first_row, 0);
  }
}

// A block takes one query, and a thread one column of the partial outputs.
__global__ void merge_splits_kernel(const __grid_constant__ forward_params params) {
  const attention_args &a = params.args;
  const int32_t splits = a.plan.splits, query = blockIdx.x % a.rows, heads = blockIdx.x / a.rows;
  const int32_t batch = heads / a.heads, head = heads % a.heads;
  const softmax_row *parts = params.partial_rows + int64_t(blockIdx.x) * splits;
  const float *partial_out =
      params.partial_out + int64_t(blockIdx.x) * splits * blockDim.x + threadIdx.x;
  const bool linear = score_is_linear(a.score);
  const float sink = attention_sink(&a, head, query);
  softmax_row row = empty_softmax_row();
  float out = 0;
#pragma unroll 8
  for (int i = 0; i < splits; i++) row.base = fmaxf(row.base, parts[i].base);
#pragma unroll 8
  for (int i = 0; i < splits; i++) {
    const float weight = base_ratio(parts[i].base - row.base, linear);
    row.sum += weight * parts[i].sum;
    out += weight * partial_out[i * blockDim.x];
  }
  const softmax_end end = end_softmax_row(row, sink, linear, false);
  if (threadIdx.x < a.value_dim) {
    store_float(a.out.data, a.dtype, head_offset(&a.out, batch, head, query) + threadIdx.x,
                end.is_empty ? 0 : out * end.factor / end.divisor);
  }
  if (threadIdx.x == 0) {
    a.lse[blockIdx.x] = end.lse;
    a.totals[blockIdx.x] = end.total;
  }
}

int partial_width(const attention_args &a) {
  return with_config(a, [](auto f) { return decltype(f)::DIM; });
}

int64_t query_count(const attention_args &a) {
  return int64_t(a.batch) * a.heads * a.rows;
}

// A single row of tiles waits for memory, and needs several blocks on an SM to keep
// enough loads in flight. More rows are split only if most of the card would idle.
int32_t count_splits(const queue *q, const attention_args &a, int32_t tile) {
  constexpr int MOST_SPLITS = 128;
  const bool is_short = a.rows <= tile;
  const int64_t blocks = a.batch * a.heads * ceil_div(a.rows, tile);
  const int64_t longest = int64_t(a.layout.longest_row) * a.layout.block / tile;
  const int64_t wanted = (is_short ? 3 : 1) * q->sm_count / blocks;
  return int32_t(max64(min64(min64(wanted, MOST_SPLITS), longest / (is_short ? 4 : 8)), 1));
}

}  // namespace

attention_plan portable_forward_plan(const queue *q, const attention_args &a) {
  const int32_t tile = tile_for(a), splits = count_splits(q, a, tile);
  const int64_t floats = splits > 1 ? query_count(a) * splits * (partial_width(a) + 2) : 0;
  return {tile, tile, splits, floats * sizeof(float)};
}

gk_status portable_attention(queue *q, const attention_args &a) {
  forward_params params = {a, make_lpt_order(a, false)};
  if (a.plan.splits > 1) {
    params.partial_out = static_cast<float *>(a.scratch);
    params.partial_rows = reinterpret_cast<softmax_row *>(
        params.partial_out + query_count(a) * a.plan.splits * partial_width(a));
  }
  const int64_t blocks = params.order.slots() * a.plan.splits;
  TRY(with_config(a, [&](auto f) {
    using F = decltype(f);
    return launch(q, attention_forward_kernel<F>, {blocks, F::THREADS, forward_shape<F>::BYTES},
                  params);
  }));
  return a.plan.splits > 1
             ? launch(q, merge_splits_kernel, {query_count(a), partial_width(a)}, params)
             : GK_OK;
}
