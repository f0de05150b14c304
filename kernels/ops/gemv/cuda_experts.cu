// The experts of a mixture on up to 8 tokens, in two GEMV kernels with no sort, gather or combine.
// cuda_stream.cuh has the main loop.
//
// Every block routes the tokens itself, and lists the distinct experts that they chose, so each
// expert is read once. In the first kernel a tile is 4 gates and their values, of one listed
// expert. In the second it is 8 rows of `down` in all the listed experts, which follow each other
// along K, so the sum over K is also the weighted combine.
#include "common/divisor.h"
#include "common/fault.h"
#include "ops/gemv/cuda_stream.cuh"
#include "ops/routing/router.h"

namespace {

// ---- The list of experts ----

struct expert_list {
  int32_t ids[GEMV_ASSIGNMENTS];  // by choice
  float weights[GEMV_ASSIGNMENTS];
  int32_t experts[GEMV_ASSIGNMENTS];              // by entry
  int8_t choices[GEMV_ASSIGNMENTS][GEMV_ROWS];    // by entry and token, or -1
  unsigned opens_entry[GEMV_ASSIGNMENTS / WARP];  // a bit for each choice

  __device__ int entries_before(int choice) const {
    int count = 0;
#pragma unroll
    for (int word = 0; word < GEMV_ASSIGNMENTS / WARP; word++) {
      const int bits = min(max(choice - word * WARP, 0), WARP);
      count += __popc(opens_entry[word] & unsigned((uint64_t(1) << bits) - 1));
    }
    return count;
  }
};

// A warp routes a token. It first brings the logits to where the rings will be, in one trip.
template <bool WITH_WEIGHTS>
__device__ void route_tokens(expert_list &list, const gemv_experts_args &args) {
  const int token = threadIdx.x / WARP, experts = args.route.logits.experts;
  if (token >= args.in.rows) return;
  const float *logits =
      static_cast<const float *>(args.route.logits.data) + int64_t(token) * experts;
  if (experts <= STAGES * CODES_BYTES / int(sizeof(float))) {
    auto *near = reinterpret_cast<float *>(gemv_shared + token * STAGES * CODES_BYTES);
#pragma unroll 1
    for (int i = lane(); i < experts; i += WARP) {
      cp_async_small<4>(shared_address(near + i), logits + i, true);
    }
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp();
    logits = near;
  }
  route_args route = args.route;
  route.logits = {logits, GK_F32, 1, experts};
  route.ids = list.ids + token * route.top_k, route.weights = list.weights + token * route.top_k;
  WITH_WEIGHTS ? route_token(&route, 0) : choose_experts(&route, 0);
}

// The choices of a lone token, for which the whole block is faster than a warp's k reductions. A
// few lanes count the experts that rank above one.
__device__ void rank_experts(expert_list &list, route_args route) {
  route.logits.dtype = GK_F32;
  const int experts = route.logits.experts, shift = min(__clz(experts - 1) - __clz(THREADS - 1), 5);
  const int expert = threadIdx.x >> shift, lanes = 1 << shift;
  const bool is_first = (threadIdx.x & (lanes - 1)) == 0;
  auto *keys = reinterpret_cast<uint64_t *>(gemv_shared);
  const ranking r = ranking_of(&route, 0);
  const uint64_t own = expert < experts ? expert_key(&r, expert) : 0;
  if (is_first) keys[expert] = own;
  __syncthreads();
  int above = 0;
#pragma unroll 8
  for (int other = threadIdx.x & (lanes - 1); other < experts; other += lanes) {
    above += keys[other] > own;
  }
  above = warp_reduce(above, sum_op(), lanes);
  if (above < route.top_k && is_first) list.experts[above] = expert;
}

// A thread takes a choice, which joins the first with its expert, unless its own token has named
// that expert already.
__device__ int join_choices(expert_list &list, int tokens, int top_k) {
  const int i = threadIdx.x, token = i / top_k;
  const int32_t id = token < tokens ? list.ids[i] : -1;
  int first = i;
  bool is_repeat = false;
#pragma unroll 4
  for (int j = id < 0 ? -1 : i - 1; j >= 0; j--) {
    if (list.ids[j] == id) first = j, is_repeat |= j >= token * top_k;
  }
  if (is_repeat) first = i;
  const unsigned opens = __ballot_sync(ALL_LANES, id >= 0 && first == i);
  if (i < GEMV_ASSIGNMENTS && lane() == 0) list.opens_entry[i / WARP] = opens;
  __syncthreads();
  if (id >= 0) {
    const int entry = list.entries_before(first);
    if (first == i) list.experts[entry] = id;
    list.choices[entry][token] = int8_t(i);
  }
  __syncthreads();
  return list.entries_before(GEMV_ASSIGNMENTS);
}

// Returns the number of entries. The choices that a router makes for one token are distinct, so
// they are the list as they stand.
template <bool WITH_WEIGHTS>
__device__ int list_experts(expert_list &list, const gemv_experts_args &args, fault_sink faults) {
  static_assert(sizeof list.choices == THREADS * sizeof(int), "each thread clears a word");
  const int i = threadIdx.x, tokens = args.in.rows, top_k = args.route.top_k;
  const bool is_distinct = args.route.logits.data && tokens == 1;
  // Every token's choice is -1, but for a lone token in entry e, whose choice is e.
  reinterpret_cast<int *>(list.choices)[i] = is_distinct && i % 2 == 0 ? ~0xFF | i / 2 : -1;
  if (is_distinct && !WITH_WEIGHTS && args.route.logits.experts <= THREADS) {
    rank_experts(list, args.route);
  } else if (args.route.logits.data) {
    route_tokens<WITH_WEIGHTS>(list, args);
    for (int j = i; is_distinct && i < WARP && j < top_k; j += WARP) list.experts[j] = list.ids[j];
  } else if (i < tokens * top_k) {
    const int32_t id = args.route.ids[i];
    list.ids[i] = id != -1 && check_index(faults, id, args.route.logits.experts) ? id : -1;
    if (WITH_WEIGHTS) list.weights[i] = args.route.weights[i];
  }
  __syncthreads();
  return is_distinct ? top_k : join_choices(list, tokens, top_k);
}

// ---- The two products ----

struct experts_params {
  gemv_experts_args args;
  weight_stack up, down;
  uint16_t *gated;                    // [choices, hidden]: the results of SwiGLU
  fast_divisor up_tiles, down_steps;  // of one expert
  fault_sink faults;
  bool is_early;  // x may be read before the wait
};

template <gk_dtype DTYPE, gk_dtype FORMAT>
struct up_product : along_rows<FORMAT> {
  const experts_params &p;
  const expert_list &list;
  tile_rows rows;
  int tiles, steps;

  __device__ int entry_of(int tile) const { return int(quotient(tile, p.up_tiles)); }
  __device__ int own_tile(int tile) const { return tile - entry_of(tile) * int(p.up_tiles.value); }
  __device__ int matrix(int tile) const { return list.experts[entry_of(tile)]; }
  __device__ uint32_t weight_row(int tile, int row) const {
    return rows.weight_row(own_tile(tile), row);
  }
  __device__ sum_operands operands(int tile, int, int row) const {
    const int64_t at = matrix(tile) * (2 * int64_t(rows.n)) + weight_row(tile, row);
    return {request_float(p.args.up.bias, p.args.up.bias_dtype, at)};
  }
  __device__ void finish(int tile, int token, int row, float sum, sum_operands operands) const {
    const int choice = list.choices[entry_of(tile)][token];
    const int column = rows.result(own_tile(tile), row);
    sum += operands.bias.value(p.args.up.bias_dtype);
    const float gated = gate_with_neighbour(p.args.swiglu, sum);
    if (choice < 0 || column >= rows.n) return;
    if (row < rows.results()) store_float(p.gated, DTYPE, int64_t(choice) * rows.n + column, gated);
    if (!p.args.h) return;
    const int64_t start = p.args.inverse[choice] * (2 * int64_t(rows.n));
    store_float(p.args.h, DTYPE, start + weight_row(tile, row), sum);
  }
};

template <gk_dtype FORMAT>
struct down_product {
  const experts_params &p;
  const expert_list &list;
  tile_rows rows;
  int tiles, steps;

  __device__ int matrix(int) const { return 0; }
  __device__ uint32_t weight_row(int tile, int row) const { return rows.weight_row(tile, row); }
  __device__ step_place place(int step) const {
    const int entry = int(quotient(step, p.down_steps));
    return {list.experts[entry], (step - entry * int(p.down_steps.value)) * gemv_step(FORMAT)};
  }
  __device__ step_share share(int step, int token) const {
    const int choice = list.choices[quotient(step, p.down_steps)][token];
    return {choice, choice < 0 ? 0 : list.weights[choice]};
  }
  __device__ sum_operands operands(int tile, int token, int row) const {
    return {{}, request_residual(p.args.out, token, rows.result(tile, row))};
  }
  __device__ void finish(int tile, int token, int row, float sum, sum_operands operands) const {
    const gemv_weights &down = p.args.down;
    const int top_k = down.bias ? p.args.route.top_k : 0;
#pragma unroll 4
    for (int choice = token * top_k; choice < (token + 1) * top_k; choice++) {
      const int expert = list.ids[choice];
      const int64_t at = int64_t(max(expert, 0)) * rows.n + weight_row(tile, row);
      const float bias = load_float(down.bias, down.bias_dtype, at);
      sum += expert < 0 ? 0 : list.weights[choice] * bias;
    }
    store_result(p.args.out, token, rows.result(tile, row), sum, operands.residual);
  }
};

template <gk_dtype DTYPE, gk_dtype FORMAT>
__global__ __launch_bounds__(THREADS,
                             2) void gemv_experts_up(const __grid_constant__ experts_params p) {
  __shared__ expert_list list;
  const gemv_input &in = p.args.in;
  const staged_input<FORMAT> input(in.rows, in.k);
  if (!p.is_early) pdl_wait_and_pass();
  request_input(input, in);
  cp_async_wait<0>();
  finish_input<DTYPE>(input, in);
  if (p.is_early) pdl_wait_and_pass();
  const int entries = list_experts<false>(list, p.args, p.faults);
  const up_product<DTYPE, FORMAT> product = {{in.rows},
                                             p,
                                             list,
                                             {p.args.hidden, true},
                                             entries * int(p.up_tiles.value),
                                             steps_along(FORMAT, in.k)};
  weight_stream<DTYPE, FORMAT, up_product<DTYPE, FORMAT>> stream(product, p.up, input, in.rows);
  stream.start();
  stream.run();
}

// This kernel starts only once the one above has waited for all before it. So it can route, and
// load its first weights, before it waits itself.
template <gk_dtype DTYPE, gk_dtype FORMAT>
__global__ __launch_bounds__(THREADS,
                             2) void gemv_experts_down(const __grid_constant__ experts_params p) {
  __shared__ expert_list list;
  const int tokens = p.args.in.rows, hidden = p.args.hidden;
  begin_early_reads();
  const int entries = list_experts<true>(list, p.args, p.faults);
  const tile_rows rows = {p.args.out.n, false};
  const down_product<FORMAT> product = {p, list, rows, rows.tiles(),
                                        entries * int(p.down_steps.value)};
  const staged_input<FORMAT> input(tokens, hidden);
  weight_stream<DTYPE, FORMAT, down_product<FORMAT>> stream(product, p.down, input, tokens);
  stream.start();
  pdl_wait();
#pragma unroll 1
  for (int choice = threadIdx.x / WARP; choice < tokens * p.args.route.top_k; choice += WARPS) {
    input.request(choice, list.ids[choice] < 0 ? nullptr : p.gated + choice * hidden, lane(), WARP);
  }
  cp_async_commit();
  cp_async_wait<0>();
#pragma unroll 1
  for (int choice = threadIdx.x / WARP; choice < tokens * p.args.route.top_k; choice += WARPS) {
    input.template finish<DTYPE>(choice, lane(), WARP);
  }
  __syncthreads();
  stream.run(true);
}

}  // namespace

gk_status cuda_gemv_experts(queue *q, const gemv_experts_args *args) {
  const gemv_input &in = args->in;
  const int choices = in.rows * args->route.top_k, up_tiles = tile_rows{args->hidden, true}.tiles();
  auto *gated = static_cast<uint16_t *>(queue_scratch(q, 2 * size_t(choices) * args->hidden));
  if (!gated) return GK_ERROR_MEMORY;
  const int64_t row_bytes = 2 * int64_t(in.k);
  const experts_params p = {
      *args,
      stack_of(args->up, 2 * int64_t(args->hidden), in.k),
      stack_of(args->down, args->out.n, args->hidden),
      gated,
      divisor_of(up_tiles),
      divisor_of(
          steps_along(args->down.packed.codes ? args->down.packed.format : in.dtype, args->hidden)),
      queue_faults(q, "ids"),
      may_read_early(q, {range_of(in.x, in.rows * row_bytes), range_of(in.norm, row_bytes)})};
  TRY(with_format(in.dtype, args->up, [&](auto type, auto format) {
    const launch_shape shape = stream_shape(q, format.value, int64_t(choices) * up_tiles, in.rows,
                                            in.rows + (in.norm != nullptr), in.k);
    return launch(q, gemv_experts_up<type.value, format.value>, shape, p);
  }));
  TRY(with_format(in.dtype, args->down, [&](auto type, auto format) {
    const launch_shape shape = stream_shape(q, format.value, tile_rows{args->out.n, false}.tiles(),
                                            in.rows, choices, args->hidden);
    return launch(q, gemv_experts_down<type.value, format.value>, shape, p);
  }));
  allow_early_reads(q, range_of(args->out, in.rows));
  return GK_OK;
}
