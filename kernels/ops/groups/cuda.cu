// The row permutation (a gather of rows) and the segmented sum, both of x [rows, width].
//
// permute_rows cuts each row into chunks. Up to a warp of lanes copies one chunk, in the widest
// words that the addresses allow, with all its loads in flight before the first store.
//
// The segmented sum cannot split its work by the sizes of the groups, which only the device knows.
// So the rows are cut into equal chunks, and group_sums_partial sums each chunk that lies inside
// one group. group_sums_final has a block for each group and tile of columns, which adds those
// partial sums and the rows left over at both ends. A chunk has at least the square root of the
// number of rows, so no block has much to do however skewed the sizes are, and there are no
// atomics.
#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "ops/groups/common.h"

namespace {

constexpr int THREADS = 256;

// The least power of two that reaches `count`, but no more than `most`.
int lanes_for(int64_t count, int most) {
  int lanes = 1;
  while (lanes < count && lanes < most) lanes *= 2;
  return lanes;
}

// ---- Permutation ----

constexpr int WORDS_PER_LANE = 4;

template <typename Word>
__global__ void permute_rows(const __grid_constant__ take_rows_args args, int lanes,
                             int64_t chunks) {
  pdl_wait_and_pass();
  int64_t chunk = int64_t(blockIdx.x) * (THREADS / lanes) + threadIdx.x / lanes;
  int64_t row = chunk / chunks, words = args.row_bytes / int64_t(sizeof(Word));
  if (row >= args.rows) return;
  int64_t first = (chunk - row * chunks) * lanes * WORDS_PER_LANE + threadIdx.x % lanes;
  const Word *from = static_cast<const Word *>(args.x) + args.index[row] * words;
  Word *to = static_cast<Word *>(args.out) + row * words;
  Word loaded[WORDS_PER_LANE] = {};
#pragma unroll
  for (int i = 0; i < WORDS_PER_LANE; i++) {
    if (first + i * lanes < words) loaded[i] = from[first + i * lanes];
  }
#pragma unroll
  for (int i = 0; i < WORDS_PER_LANE; i++) {
    if (first + i * lanes < words) to[first + i * lanes] = loaded[i];
  }
}

template <typename Word>
gk_status launch_permute(queue *q, const take_rows_args *args) {
  int64_t lanes_needed = ceil_div(args->row_bytes, sizeof(Word) * WORDS_PER_LANE);
  int lanes = lanes_for(lanes_needed, WARP);
  int64_t chunks = ceil_div(lanes_needed, lanes);
  return launch(q, permute_rows<Word>,
                with_pdl(q, {ceil_div(args->rows * chunks, THREADS / lanes), THREADS}), *args,
                lanes, chunks);
}

// ---- Segmented sum ----

constexpr int MIN_CHUNK_ROWS = 256;

// A block is `row_lanes` by column_lanes() threads. Each owns VECTOR columns of the block's tile.
struct sum_plan {
  group_sums_args args;
  int row_lanes;
  int64_t column_tiles, chunk;
  float *chunk_sums;  // [rows / chunk, width]; NULL if the rows are too few to cut

  __host__ __device__ int column_lanes() const { return THREADS / row_lanes; }
  __device__ int row_lane() const { return threadIdx.x / column_lanes(); }
  __device__ int64_t column() const {
    return (blockIdx.x % column_tiles * column_lanes() + threadIdx.x % column_lanes()) * VECTOR;
  }
};

__device__ void add_to(float8 &sum, const float8 &v) {
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sum.at[i] += v.at[i];
}

// The dtype is a constant here, so that no branch stands between the loads.
template <gk_dtype DTYPE>
__device__ void add_vectors(float8 &sum, const void *data, int64_t step, int count) {
#pragma unroll 4
  for (int i = 0; i < count; i++) add_to(sum, load_vector(data, DTYPE, i * step));
}

// Adds this thread's rows among first .. end - 1 of a matrix.
__device__ void add_rows(float8 &sum, const sum_plan &plan, const void *matrix, gk_dtype dtype,
                         int64_t pitch, int64_t first, int64_t end) {
  int64_t row = first + plan.row_lane(), columns = plan.args.width - plan.column();
  if (row >= end || columns <= 0) return;
  const void *data = element_at(matrix, dtype, row * pitch + plan.column());
  int64_t step = plan.row_lanes * pitch;
  int count = int(end - row - 1) / plan.row_lanes + 1;
  if (columns < VECTOR || !is_aligned(data, 16) || step * dtype_size(dtype) % 16 != 0) {
#pragma unroll 1
    for (int i = 0; i < count; i++) add_to(sum, load_some(data, dtype, i * step, columns));
  } else {
    with_float(dtype, [&](auto type) { add_vectors<type.value>(sum, data, step, count); });
  }
}

// The same for x, whose rows may be gathered.
__device__ void add_rows_of_x(float8 &sum, const sum_plan &plan, int64_t first, int64_t end) {
  const group_sums_args &args = plan.args;
  if (!args.gather) return add_rows(sum, plan, args.x, args.dtype, args.pitch, first, end);
  int64_t columns = args.width - plan.column();
#pragma unroll 2
  for (int64_t row = first + plan.row_lane(); row < end && columns > 0; row += plan.row_lanes) {
    float8 v =
        load_some(args.x, args.dtype, args.gather[row] * args.pitch + plan.column(), columns);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) sum.at[i] += args.weights[row] * v.at[i];
  }
}

// Tree reduction in shared memory over the block's rows of threads. Writes one row of a matrix.
__device__ void store_sums(const sum_plan &plan, float8 sum, void *matrix, gk_dtype dtype,
                           int64_t row, bool add) {
  __shared__ float8 sums[THREADS];
  for (int half = THREADS / 2; half >= plan.column_lanes(); half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) add_to(sum, sums[threadIdx.x + half]);
  }
  int64_t columns = plan.args.width - plan.column(), at = row * plan.args.width + plan.column();
  if (plan.row_lane() > 0 || columns <= 0) return;
  if (add) add_to(sum, load_some(matrix, dtype, at, columns));
  store_some(matrix, dtype, at, columns, sum);
}

// The end of the group that contains a row, by binary search.
__device__ int64_t end_of_group(const group_sums_args &args, int64_t row) {
  int64_t low = 1, high = args.count;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (group_start(&args, middle) <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return group_start(&args, low);
}

__global__ void group_sums_partial(const __grid_constant__ sum_plan plan) {
  const group_sums_args &args = plan.args;
  int64_t chunk = blockIdx.x / plan.column_tiles, first = chunk * plan.chunk,
          end = first + plan.chunk;
  if (end_of_group(args, first) < end) return;
  float8 sum = {};
  add_rows_of_x(sum, plan, first, end);
  store_sums(plan, sum, plan.chunk_sums, GK_F32, chunk, false);
}

__global__ void group_sums_final(const __grid_constant__ sum_plan plan) {
  const group_sums_args &args = plan.args;
  int64_t group = blockIdx.x / plan.column_tiles;
  int64_t first = group_start(&args, group), end = group_start(&args, group + 1);
  int64_t first_chunk = ceil_div(first, plan.chunk), end_chunk = end / plan.chunk;
  float8 sum = {};
  if (plan.chunk_sums && first_chunk < end_chunk) {
    add_rows_of_x(sum, plan, first, first_chunk * plan.chunk);
    add_rows(sum, plan, plan.chunk_sums, GK_F32, args.width, first_chunk, end_chunk);
    first = end_chunk * plan.chunk;
  }
  add_rows_of_x(sum, plan, first, end);
  store_sums(plan, sum, args.out, args.out_dtype, group, args.add);
}

// Aims at eight rows a thread, with at least eight threads side by side unless x is narrower.
sum_plan plan_sums(const group_sums_args *args, int64_t usual_rows) {
  int64_t vectors = ceil_div(args->width, VECTOR);
  int column_lanes = lanes_for(vectors, THREADS / lanes_for(usual_rows / 8, THREADS / 8));
  return {*args, THREADS / column_lanes, ceil_div(vectors, column_lanes)};
}

}  // namespace

gk_status cuda_take_rows(queue *q, const take_rows_args *args) {
  uintptr_t bits = uintptr_t(args->out) | uintptr_t(args->x) | uintptr_t(args->row_bytes);
  if (bits % 16 == 0) return launch_permute<uint4>(q, args);
  if (bits % 4 == 0) return launch_permute<uint32_t>(q, args);
  return bits % 2 == 0 ? launch_permute<uint16_t>(q, args) : launch_permute<uint8_t>(q, args);
}

gk_status cuda_group_sums(queue *q, const group_sums_args *args) {
  if (args->count == 0) return GK_OK;
  int64_t chunk = MIN_CHUNK_ROWS;
  while (chunk * chunk < args->rows) chunk *= 2;
  int64_t chunks = args->rows / chunk;
  sum_plan groups = plan_sums(args, args->rows / args->count), first = plan_sums(args, chunk);
  groups.chunk = first.chunk = chunk;
  if (chunks > 1) {
    first.chunk_sums = static_cast<float *>(queue_scratch(q, chunks * args->width * sizeof(float)));
    if (!first.chunk_sums) return GK_ERROR_MEMORY;
    groups.chunk_sums = first.chunk_sums;
    TRY(launch(q, group_sums_partial, {chunks * first.column_tiles, THREADS}, first));
  }
  return launch(q, group_sums_final, {args->count * groups.column_tiles, THREADS}, groups);
}
