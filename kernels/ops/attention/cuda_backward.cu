// The portable FlashAttention-2 backward pass, in its deterministic form; args.h has the shapes.
//
// In one kernel a thread block walks a row of tiles for dq = dS k. In another, with the two sides
// exchanged, it walks a column for dk = dS^T q and dv = P^T dout, over all query heads of a GQA
// group. Each recomputes P from the saved totals, so nothing is added atomically and every run
// gives the same bits.
#include "ops/attention/cuda_recompute.cuh"

namespace {

struct backward_params {
  attention_args args;
  lpt_order order;
};

template <typename F, bool BY_KEYS>
struct backward_shape {
  // With three blocks on an SM, dq has no registers for steps of 64.
  static constexpr int STEP = !BY_KEYS && F::ROW_BYTES == 128 ? 32 : 8192 / F::ROW_BYTES;
  static constexpr bool IN_REGISTERS = !F::IS_F32 && F::DIM <= (BY_KEYS ? 64 : 128);

  // Two accumulators of the widest rows would not fit the registers, so two blocks take half of
  // each.
  static constexpr int COLS = BY_KEYS && F::DIM > 128 ? 128 : F::DIM, PARTS = F::DIM / COLS;
  static constexpr int STAGE_BYTES = 2 * STEP * F::PITCH;
  static constexpr int OWN_AT = (IN_REGISTERS ? 1 : 2) * STAGE_BYTES;
  static constexpr int BYTES = OWN_AT + 2 * F::TILE * F::PITCH;
  static constexpr int BLOCKS = IN_REGISTERS && !BY_KEYS && F::DIM == 64 ? 3 : 2;  // on an SM
};

template <int COLS>
__device__ void scale_accumulator(warp_accumulator<COLS> &acc, float factor) {
  EACH_FRAGMENT(j, COLS) EACH_OF(i, 4) acc.at[j][i] *= factor;
}

// ---- dq ----

template <typename F>
__global__ void __launch_bounds__(F::THREADS, backward_shape<F, false>::BLOCKS)
    attention_dq_kernel(const __grid_constant__ backward_params params) {
  using shape = backward_shape<F, false>;
  constexpr int STEP = shape::STEP, STEPS = F::TILE / STEP;
  extern __shared__ __align__(16) char memory[];
  const attention_args &a = params.args;
  const layout_view &layout = a.layout;

  const lpt_order::place place = params.order[blockIdx.x];
  const head_place at = {place.head / a.heads, place.head % a.heads};
  const int32_t lines = attention_entry(&a, at.batch, at.head) * layout.block_rows;
  const int32_t row = a.row_order[lines + place.rank], first_row = row * F::TILE;
  const int32_t first = layout.row_start[lines + row], end = layout.row_start[lines + row + 1];

  fetch_side<F, F::TILE>(memory + shape::OWN_AT, query_side<F>(a, at), first_row);
  const head_rows result = rows_of<F>(a.dq, at.batch, at.head, a.rows, a.dim);
  resident_side<F, shape::IN_REGISTERS> queries(memory + shape::OWN_AT);
  const side keys = key_side<F>(a, at);
  const own_statistics statistics(a, at, first_row);
  const bool has_rows = warp_row() < a.rows - first_row;
  warp_accumulator<F::DIM> dq = {};
  mainloop<shape::STAGE_BYTES>(
      memory, (end - first) * STEPS,
      [&](uint32_t step, char *stage) {
        const int32_t key = layout.col[first + step / STEPS] * F::TILE + step % STEPS * STEP;
        fetch_side<F, STEP>(stage, keys, key);
      },
      [&] { queries.take(); },
      [&](uint32_t step, const char *stage) {
        if (!has_rows) return;
        const int32_t number = first + step / STEPS;
        const step_place where = {number, layout.mask[number], int(step % STEPS * STEP), at.head};
        auto p = queries.template dots<STEP>(a, stage), ds = queries.template dp<STEP>(a, stage);
        softmax_backward<F, false, false>(p, ds, a, layout, where, statistics);
        mma_ab<F>(dq, ds, stage, a.dim);
      });
  scale_accumulator(dq, a.score.scale);
  store_accumulator<F>(memory, dq, result, first_row, 0);
}

// ---- dk and dv ----

// A step's statistics travel in the spare 16 bytes of its rows: those of a pair of queries in the
// first one's row, and the shifts of four queries in the second one's.
template <typename F>
struct staged_statistics {
  const char *stage;

  __device__ const char *spare(int row) const { return stage + row * F::PITCH + F::ROW_BYTES; }

  template <int STEP>
  __device__ void fetch(const attention_args &a, int64_t first) const {
    const int row = threadIdx.x;
    if (row >= STEP) return;
    const query_statistics all = statistics_of(a);
    if (row % 2 == 0) {
      cp_async(shared_address(spare(row)), all.pairs + first / 2 + row / 2);
    } else if (row % 4 == 1 && !score_is_linear(a.score)) {
      cp_async(shared_address(spare(row)), all.shifts + first + row - 1);
    }
  }

  __device__ float4 pair(int j) const {
    return *reinterpret_cast<const float4 *>(spare(8 * j + lane() % 4 * 2));
  }

  __device__ float2 shifts(int j) const {
    return reinterpret_cast<const float2 *>(spare(8 * j + lane() % 4 / 2 * 4 + 1))[lane() % 2];
  }
};

template <typename F>
__global__ void __launch_bounds__(F::THREADS, backward_shape<F, true>::BLOCKS)
    attention_dk_dv_kernel(const __grid_constant__ backward_params params) {
  using shape = backward_shape<F, true>;
  constexpr int STEP = shape::STEP, STEPS = F::TILE / STEP;
  extern __shared__ __align__(16) char memory[];
  const attention_args &a = params.args;
  const layout_view &layout = a.layout;

  const int first_col = blockIdx.x % shape::PARTS * shape::COLS;
  const lpt_order::place place = params.order[blockIdx.x / shape::PARTS];
  const int32_t batch = place.head / a.kv_heads, key_head = place.head % a.kv_heads;
  const int32_t group = gqa_group(&a), first_head = key_head * group;
  const int32_t col =
      a.col_order[attention_entry(&a, batch, first_head) * layout.block_cols + place.rank];

  fetch_side<F, F::TILE>(memory + shape::OWN_AT, key_side<F>(a, {batch, first_head}),
                         col * F::TILE);
  resident_side<F, shape::IN_REGISTERS> keys(memory + shape::OWN_AT);
  warp_accumulator<shape::COLS> dk = {}, dv = {};
#pragma unroll 1
  for (int32_t head = first_head; head < first_head + group; head++) {
    const int32_t line = attention_entry(&a, batch, head) * layout.block_cols + col;
    const int32_t first = layout.col_start[line], end = layout.col_start[line + 1];
    const side queries = query_side<F>(a, {batch, head});
    const int64_t first_query = attention_lse_offset(&a, batch, head);
    mainloop<shape::STAGE_BYTES>(
        memory, (end - first) * STEPS,
        [&](uint32_t step, char *stage) {
          const int32_t query =
              layout.col_row[first + step / STEPS] * F::TILE + step % STEPS * STEP;
          fetch_side<F, STEP>(stage, queries, query);
          staged_statistics<F>{stage}.template fetch<STEP>(a, first_query + query);
        },
        [&] {
          if (head == first_head) keys.take();
        },
        [&](uint32_t step, const char *stage) {
          const int32_t number = layout.col_block[first + step / STEPS];
          const step_place where = {number, layout.mask[number], int(step % STEPS * STEP), head};
          warp_accumulator<STEP> p = keys.template dots<STEP>(a, stage), ds = {};
          if (a.dk.data) ds = keys.template dp<STEP>(a, stage);
          softmax_backward<F, true, false>(p, ds, a, layout, where, staged_statistics<F>{stage});
          const char *columns = stage + first_col * F::SIZE;
          if (a.dv.data) mma_ab<F>(dv, p, columns + STEP * F::PITCH, a.value_dim - first_col);
          if (a.dk.data) mma_ab<F>(dk, ds, columns, a.dim - first_col);
        });
  }
  if (a.dk.data) {
    scale_accumulator(dk, a.score.scale);
    store_accumulator<F>(memory, dk, rows_of<F>(a.dk, batch, key_head, a.cols, a.dim),
                         col * F::TILE, first_col);
  }
  if (a.dv.data) {
    store_accumulator<F>(memory, dv, rows_of<F>(a.dv, batch, key_head, a.cols, a.value_dim),
                         col * F::TILE, first_col);
  }
}

// ---- Launching ----

template <typename F, bool BY_KEYS>
gk_status launch_lines(queue *q, void (*kernel)(backward_params), const attention_args &a) {
  using shape = backward_shape<F, BY_KEYS>;
  const backward_params params = {a, make_lpt_order(a, BY_KEYS)};
  const int64_t blocks = params.order.slots() * shape::PARTS;
  return launch(q, kernel, {blocks, F::THREADS, shape::BYTES}, params);
}

}  // namespace

attention_plan portable_backward_plan(const attention_args &a) {
  return {tile_for(a), tile_for(a), 1, statistics_bytes(a)};
}

gk_status portable_attention_backward(queue *q, const attention_args &a) {
  return with_config(a, [&](auto f) {
    using F = decltype(f);
    if (a.dk.data || a.dv.data) TRY((launch_lines<F, true>(q, attention_dk_dv_kernel<F>, a)));
    return a.dq.data ? launch_lines<F, false>(q, attention_dq_kernel<F>, a) : GK_OK;
  });
}
