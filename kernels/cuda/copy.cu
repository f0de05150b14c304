// Strided copies, casts and fills. A thread moves one element.
#include "cuda/cuda.cuh"

namespace {

__global__ void convert(const __grid_constant__ copy_args args) {
  const strided &to = args.walk.operand[0], &from = args.walk.operand[1];
  GRID_LOOP(i, args.walk.count) {
    int64_t at[2];
    walk_offsets(&args.walk, i, 2, at);
    convert_element(to.data, to.dtype, at[0], from.data, from.dtype, at[1], args.add);
  }
}

__global__ void fill(const __grid_constant__ fill_args args) {
  const strided &to = args.walk.operand[0];
  GRID_LOOP(i, args.walk.count) {
    int64_t at;
    walk_offsets(&args.walk, i, 1, &at);
    memcpy(element_at(to.data, to.dtype, at), &args.bits, dtype_size(to.dtype));
  }
}

}  // namespace

gk_status cuda_copy(queue *q, const copy_args *args) {
  return launch(q, convert, grid_for(q, args->walk.count), *args);
}

gk_status cuda_fill(queue *q, const fill_args *args) {
  return launch(q, fill, grid_for(q, args->walk.count), *args);
}
