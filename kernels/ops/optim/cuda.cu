// Fused AdamW and SGD by multi-tensor apply, over a list of contiguous parameters.
//
// One launch covers a batch of up to BATCH tensors. Their addresses are in the kernel's parameters,
// so nothing is uploaded and a CUDA graph can replay the launch. A block takes one chunk of one
// tensor, which it finds by binary search. A step has three phases, with no sync with the host:
//
//   multi_tensor_sum_squares  only for clipping: each chunk's sum of squared gradients
//   optimizer_prepare_step    one block adds those in a fixed order, and writes the step's scalars
//   multi_tensor_update       reads the scalars, and updates the weights and the state
//
// The last two run once for each group of parameters. A row-sparse table has launches of its own,
// in which a warp reads the flags of 32 rows and then works through the flagged ones together.
#include "cuda/vector.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/optim/common.h"

namespace {

constexpr int THREADS = 256, PLAN_THREADS = 512, CHUNK = 2 * THREADS * VECTOR, BATCH = 54;

struct parameter_batch {
  int count;
  int64_t first_chunk[BATCH];  // within this batch
  parameter_arrays parameter[BATCH];
};
static_assert(sizeof(parameter_batch) <= 4000, "a kernel's arguments must fit 4 KiB");

struct parameter_chunk {
  const parameter_arrays &p;
  int64_t first, end;
};

__device__ parameter_chunk own_chunk(const parameter_batch &batch) {
  int low = 0, high = batch.count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (batch.first_chunk[middle] <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  int64_t first = (blockIdx.x - batch.first_chunk[low]) * CHUNK;
  return {batch.parameter[low], first, min64(first + CHUNK, batch.parameter[low].count)};
}

// Calls visit(parameter, index, elements left) on this thread's vectors of this block's chunk.
template <typename Visit>
__device__ void for_each_vector(const parameter_batch &batch, Visit visit) {
  const auto [p, first, end] = own_chunk(batch);
#pragma unroll 1
  for (int64_t at = first + threadIdx.x * VECTOR; at < end; at += THREADS * VECTOR) {
    visit(p, at, end - at);
  }
}

// The same on the flagged rows among this block's THREADS rows of a table. Unless `zeros_too`, it
// passes over a row whose gradient is all 0. Every branch around a vote is taken by the whole warp.
template <typename Visit>
__device__ void for_each_touched_vector(const optim_parameter &table, bool zeros_too, Visit visit) {
  const parameter_arrays &p = table.arrays;
  int lane = threadIdx.x % WARP;
  int64_t own_row = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  unsigned flags = __ballot_sync(ALL_LANES, own_row < table_rows(&table) && table.touched[own_row]);
  for (; flags != 0; flags &= flags - 1) {
    int64_t row = own_row - lane + __ffs(flags) - 1;
    int64_t first = row * table.width + lane * VECTOR, end = (row + 1) * table.width;
    bool is_wanted = zeros_too;
    for (int64_t at = first; at < end && !is_wanted; at += WARP * VECTOR) {
      float8 grad = load_some(p.grad, p.grad_dtype, at, end - at);
#pragma unroll
      for (int i = 0; i < VECTOR; i++) is_wanted |= grad.at[i] != 0;
    }
    if (!__any_sync(ALL_LANES, is_wanted)) continue;
#pragma unroll 1
    for (int64_t at = first; at < end; at += WARP * VECTOR) visit(p, at, end - at);
  }
}

// In f64, where no f32 gradient can overflow.
__device__ void add_squares(const parameter_arrays &p, int64_t at, int64_t left, double &sum) {
  float8 grad = load_some(p.grad, p.grad_dtype, at, left);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sum += double(grad.at[i]) * grad.at[i];
}

__global__ void multi_tensor_sum_squares(const __grid_constant__ parameter_batch batch,
                                         double *sums) {
  double sum = 0;
  for_each_vector(batch, [&](const parameter_arrays &p, int64_t at, int64_t left) {
    add_squares(p, at, left, sum);
  });
  sum = block_reduce(sum, sum_op());
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void touched_rows_sum_squares(const __grid_constant__ optim_parameter table,
                                         double *sums) {
  double sum = 0;
  for_each_touched_vector(table, true, [&](const parameter_arrays &p, int64_t at, int64_t left) {
    add_squares(p, at, left, sum);
  });
  sum = block_reduce(sum, sum_op());
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__device__ double total_of(const double *sums, int64_t count) {
  double sum = 0;
  GRID_LOOP(i, count) sum += sums[i];
  return block_reduce(sum, sum_op());
}

__global__ void __launch_bounds__(PLAN_THREADS)
    grad_squares_total(const double *sums, int64_t count, double *total) {
  double sum = total_of(sums, count);
  if (threadIdx.x == 0) *total = sum;
}

__global__ void __launch_bounds__(PLAN_THREADS)
    optimizer_prepare_step(update_rule rule, const double *sums, int64_t count, update_plan *plan) {
  double sum = total_of(sums, count);
  if (threadIdx.x == 0) *plan = plan_update(&rule, sum);
}

__device__ float8 load_state(const float *state, int64_t at, int64_t left) {
  return state ? load_some(state, GK_F32, at, left) : float8{};
}

__device__ void store_state(float *state, int64_t at, int64_t left, const float8 &values) {
  if (state) store_some(state, GK_F32, at, left, values);
}

__device__ __forceinline__ void update_vector(update_plan &plan, const parameter_arrays &p,
                                              int64_t at, int64_t left) {
  if (!p.decays) plan.decay = 0;
  float8 weight = load_some(p.value, p.dtype, at, left);
  float8 grad = load_some(p.grad, p.grad_dtype, at, left);
  float8 master = load_state(p.master, at, left);
  float8 momentum = load_state(p.momentum, at, left), variance = load_state(p.variance, at, left);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    float old = p.master ? current_weight(p.dtype, weight.at[i], master.at[i]) : weight.at[i];
    weight.at[i] = plan.adam
                       ? adamw_update(&plan, old, grad.at[i], &momentum.at[i], &variance.at[i])
                       : sgd_update(&plan, old, grad.at[i], &momentum.at[i]);
  }
  store_some(p.value, p.dtype, at, left, weight);
  store_state(p.master, at, left, weight);
  store_state(p.momentum, at, left, momentum);
  store_state(p.variance, at, left, variance);
}

__global__ void multi_tensor_update(const __grid_constant__ parameter_batch batch,
                                    const update_plan *shared) {
  update_plan plan = *shared;
  if (plan.skip) return;
  for_each_vector(batch, [&](const parameter_arrays &p, int64_t at, int64_t left) {
    update_vector(plan, p, at, left);
  });
}

__global__ void touched_rows_update(const __grid_constant__ optim_parameter table,
                                    const update_plan *shared) {
  update_plan plan = *shared;
  if (plan.skip) return;
  for_each_touched_vector(table, false, [&](const parameter_arrays &p, int64_t at, int64_t left) {
    update_vector(plan, p, at, left);
  });
}

// A vector of f32 would take two stores, each to half of every sector, at half the speed.
__global__ void multi_tensor_zero_grad(const __grid_constant__ parameter_batch batch) {
  const parameter_chunk c = own_chunk(batch);
  if (c.p.grad_dtype == GK_F32 && c.end - c.first == CHUNK && is_aligned(c.p.grad, 16)) {
    float4 *to = static_cast<float4 *>(c.p.grad) + c.first / 4 + threadIdx.x;
#pragma unroll
    for (int i = 0; i < CHUNK / 4; i += THREADS) to[i] = {};
    return;
  }
  for_each_vector(batch, [](const parameter_arrays &p, int64_t at, int64_t left) {
    store_some(p.grad, p.grad_dtype, at, left, float8{});
  });
}

// Each flag is read and cleared by one thread.
__global__ void touched_rows_zero_grad(const __grid_constant__ optim_parameter table) {
  for_each_touched_vector(table, true, [](const parameter_arrays &p, int64_t at, int64_t left) {
    store_some(p.grad, p.grad_dtype, at, left, float8{});
  });
  int64_t own_row = int64_t(blockIdx.x) * THREADS + threadIdx.x;
  if (own_row < table_rows(&table)) table.touched[own_row] = 0;
}

__global__ void mark_touched_rows(mark_rows_args args, fault_sink faults) {
  GRID_LOOP(i, args.count) mark_row(&args, i, faults);
}

// None for a dense parameter, so that a launch on it does nothing.
launch_shape table_grid(const optim_parameter &p) {
  return {ceil_div(table_rows(&p), THREADS), THREADS};
}

// Calls run(batch, its chunks, the chunks of earlier batches). It takes the dense parameters that
// are not empty.
template <typename Run>
gk_status multi_tensor_apply(const optim_parameter *parameters, int count, Run run) {
  int64_t before = 0;
  for (int next = 0; next < count;) {
    parameter_batch batch = {};
    int64_t chunks = 0;
    for (; next < count && batch.count < BATCH; next++) {
      if (dense_count(&parameters[next]) == 0) continue;
      batch.first_chunk[batch.count] = chunks;
      batch.parameter[batch.count++] = parameters[next].arrays;
      chunks += ceil_div(parameters[next].arrays.count, CHUNK);
    }
    TRY(run(batch, chunks, before));
    before += chunks;
  }
  return GK_OK;
}

// The sum of squares of each chunk, and then of each block of a table's rows.
struct chunk_sums {
  const double *data;
  int64_t count;
};

gk_status square_chunks(queue *q, const optim_parameter *parameters, int count, chunk_sums *out) {
  int64_t dense = 0, of_tables = 0;
  for (int i = 0; i < count; i++) {
    dense += ceil_div(dense_count(&parameters[i]), CHUNK);
    of_tables += table_grid(parameters[i]).blocks;
  }
  auto *sums =
      static_cast<double *>(queue_scratch(q, max64(dense + of_tables, 1) * sizeof(double)));
  if (!sums) return GK_ERROR_MEMORY;
  *out = {sums, dense + of_tables};
  double *next = sums + dense;
  for (int i = 0; i < count; i++) {
    TRY(launch(q, touched_rows_sum_squares, table_grid(parameters[i]), parameters[i], next));
    next += table_grid(parameters[i]).blocks;
  }
  return multi_tensor_apply(
      parameters, count, [&](const parameter_batch &batch, int64_t chunks, int64_t before) {
        return launch(q, multi_tensor_sum_squares, {chunks, THREADS}, batch, sums + before);
      });
}

gk_status update_group(queue *q, const optim_parameter *parameters, int count,
                       const update_plan *plan) {
  for (int i = 0; i < count; i++) {
    TRY(launch(q, touched_rows_update, table_grid(parameters[i]), parameters[i], plan));
  }
  return multi_tensor_apply(parameters, count,
                            [&](const parameter_batch &batch, int64_t chunks, int64_t) {
                              return launch(q, multi_tensor_update, {chunks, THREADS}, batch, plan);
                            });
}

}  // namespace

gk_status cuda_grad_squares(queue *q, const grad_squares_args *args) {
  chunk_sums sums;
  TRY(square_chunks(q, args->parameters, args->count, &sums));
  return launch(q, grad_squares_total, {1, PLAN_THREADS}, sums.data, sums.count, args->sum);
}

gk_status cuda_optimizer_step(queue *q, const optimizer_step_args *args) {
  auto *plan = static_cast<update_plan *>(queue_scratch(q, sizeof(update_plan)));
  if (!plan) return GK_ERROR_MEMORY;
  chunk_sums sums = {args->squares, args->squares ? 2 : 0};
  if (args->rule.clip > 0 && !args->squares)
    TRY(square_chunks(q, args->parameters, args->count, &sums));
  update_rule rule = args->rule;
  int first = 0;
  do {  // the stream orders the groups, so they can share one plan
    int end = next_group(args, first, &rule);
    TRY(launch(q, optimizer_prepare_step, {1, PLAN_THREADS}, rule, sums.data, sums.count, plan));
    TRY(update_group(q, args->parameters + first, end - first, plan));
    first = end;
  } while (first < args->count);
  return GK_OK;
}

gk_status cuda_zero_grad(queue *q, const zero_grad_args *args) {
  for (int i = 0; i < args->count; i++) {
    const optim_parameter &p = args->parameters[i];
    TRY(launch(q, touched_rows_zero_grad, table_grid(p), p));
  }
  return multi_tensor_apply(args->parameters, args->count,
                            [&](const parameter_batch &batch, int64_t chunks, int64_t) {
                              return launch(q, multi_tensor_zero_grad, {chunks, THREADS}, batch);
                            });
}

gk_status cuda_mark_rows(queue *q, const mark_rows_args *args) {
  return launch(q, mark_touched_rows, grid_for(q, args->count), *args, queue_faults(q, "ids"));
}
