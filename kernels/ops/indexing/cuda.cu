// Concatenation, index_select, gather, scatters, binary search and the segmented sum; args.h has
// the shapes.
//
// All are grid-stride loops in which threads work alone. Concatenation and index_select copy one
// unit a thread: the widest, up to 16 bytes, that the sizes and addresses allow. Gather and scatter
// take one element a thread, and the segmented sum one vector. Each sum is added by one thread in a
// fixed order, so floats need no atomics.
#include "cuda/vector.cuh"
#include "ops/indexing/common.h"

namespace {

// `bits` is the bitwise or of every size and address.
int widest_unit(uintptr_t bits) {
  int unit = 16;
  while (bits % unit != 0) unit /= 2;
  return unit;
}

__device__ void move_unit(void *to, const void *from, int unit) {
  if (unit == 16) {
    *static_cast<uint4 *>(to) = from ? *static_cast<const uint4 *>(from) : uint4{};
  } else {
    move_element(to, from, unit);
  }
}

// Blocks are dealt to the parts round-robin, so each part gets the same number.
__global__ void concat(const __grid_constant__ concat_args args, int unit) {
  const concat_part &b = args.parts[blockIdx.x % args.count];
  int64_t first = (int64_t(blockIdx.x / args.count) * blockDim.x + threadIdx.x) * unit;
  int64_t step = int64_t(gridDim.x / args.count) * blockDim.x * unit;
  for (int64_t at = first; at < args.rows * b.width; at += step) {
    char *whole = args.whole + b.start + at + at / b.width * (args.width - b.width);
    move_unit(args.split ? b.data + at : whole, args.split ? whole : b.data + at, unit);
  }
}

__global__ void index_select(const __grid_constant__ take_args args, int unit, int64_t units,
                             fault_sink faults) {
  GRID_LOOP(i, units) {
    int64_t at = i * unit, slice = at / args.slice_bytes;
    const char *from = taken_slice(&args, slice, faults);
    move_unit(args.y + at, from ? from + (at - slice * args.slice_bytes) : nullptr, unit);
  }
}

__global__ void gather(const __grid_constant__ gather_args args, fault_sink faults) {
  GRID_LOOP(i, args.picks.walk.count) gather_element(&args, i, faults);
}

__global__ void gather_offsets(const __grid_constant__ locate_args args, fault_sink faults) {
  GRID_LOOP(i, args.picks.walk.count) args.offsets[i] = picked_offset(&args.picks, i, faults);
}

__global__ void put(const __grid_constant__ put_args args, fault_sink faults) {
  GRID_LOOP(i, args.picks.walk.count) {
    int64_t at[PICK_WINS + 1];
    walk_offsets(&args.picks.walk, i, PICK_WINS + 1, at);
    put_element(&args, i, at, faults);
  }
}

__global__ void binary_search(const __grid_constant__ search_args args) {
  GRID_LOOP(i, args.rows * args.count) search_element(&args, i);
}

__global__ void scatter_add(const __grid_constant__ scatter_args args, fault_sink faults) {
  GRID_LOOP(i, args.picks.walk.count) scatter_element(&args, i, faults);
}

__device__ void add_vector(float8 &sum, float_slice term, int64_t column, int64_t inner) {
  float8 v = load_some(term.data, term.dtype, column, inner - column);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) sum.at[i] += v.at[i];
}

// A thread sums one of the `vectors` vectors of one slice.
__global__ void segment_sum(const __grid_constant__ segment_sum_args args, int64_t slices,
                            int64_t vectors) {
  GRID_LOOP(i, slices * vectors) {
    int64_t slice = i / vectors, column = (i - slice * vectors) * VECTOR;
    segment_cursor c;
    if (!begin_sum(&args, slice, &c)) continue;
    float8 sum = {};
    while (c.next < c.end) add_vector(sum, next_term(&args, &c), column, args.inner);
    float_slice target = sum_target(&args, slice);
    if (args.add) add_vector(sum, target, column, args.inner);
    store_some(target.data, target.dtype, column, args.inner - column, sum);
  }
}

}  // namespace

gk_status cuda_concat(queue *q, const concat_args *args) {
  uintptr_t bits = uintptr_t(args->whole) | args->width;
  int64_t widest = 0;
  for (const concat_part *b = args->parts; b < args->parts + args->count; b++) {
    bits |= uintptr_t(b->data) | b->start | b->width;
    widest = max64(widest, b->width);
  }
  int unit = widest_unit(bits);
  launch_shape shape = grid_for(q, args->rows * widest / unit);
  shape.blocks = min64(shape.blocks, q->sm_count * 8) * args->count;
  return launch(q, concat, shape, *args, unit);
}

gk_status cuda_take(queue *q, const take_args *args) {
  int unit = widest_unit(uintptr_t(args->x) | uintptr_t(args->y) | args->slice_bytes);
  int64_t units = args->outer * args->count * args->slice_bytes / unit;
  return launch(q, index_select, grid_for(q, units), *args, unit, units,
                queue_faults(q, args->ids_name));
}

gk_status cuda_gather(queue *q, const gather_args *args) {
  return launch(q, gather, grid_for(q, args->picks.walk.count), *args,
                queue_faults(q, args->picks.name));
}

gk_status cuda_locate(queue *q, const locate_args *args) {
  return launch(q, gather_offsets, grid_for(q, args->picks.walk.count), *args,
                queue_faults(q, args->picks.name));
}

gk_status cuda_put(queue *q, const put_args *args) {
  return launch(q, put, grid_for(q, args->picks.walk.count), *args,
                queue_faults(q, args->picks.name));
}

gk_status cuda_search(queue *q, const search_args *args) {
  return launch(q, binary_search, grid_for(q, args->rows * args->count), *args);
}

gk_status cuda_scatter(queue *q, const scatter_args *args) {
  return launch(q, scatter_add, grid_for(q, args->picks.walk.count), *args,
                queue_faults(q, args->picks.name));
}

gk_status cuda_segment_sum(queue *q, const segment_sum_args *args) {
  int64_t slices = args->outer * sums_in_pass(args), vectors = ceil_div(args->inner, VECTOR);
  return launch(q, segment_sum, grid_for(q, slices * vectors), *args, slices, vectors);
}
