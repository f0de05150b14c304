// GEMV: a linear layer on up to 8 rows, with the norm before it and the SwiGLU or the residual
// after it. cuda_stream.cuh has the main loop.
//
// The weights seldom depend on the kernel before this one. Then the rings fill while that kernel
// still runs, so that memory does not idle between the two.
#include "ops/gemv/cuda_stream.cuh"

namespace {

struct linear_product : along_rows {
  const gemv_args &args;
  tile_rows rows;
  int tiles, steps;

  __device__ const uint16_t *weights(int tile, int row) const {
    return static_cast<const uint16_t *>(args.weights.data) +
           rows.weight_row(tile, row) * args.in.k;
  }
  __device__ sum_operands operands(int tile, int token, int row) const {
    return {request_float(args.weights.bias, args.weights.bias_dtype, rows.weight_row(tile, row)),
            request_residual(args.out, token, rows.result(tile, row))};
  }
  __device__ void finish(int tile, int token, int row, float sum, sum_operands operands) const {
    sum += operands.bias.value(args.weights.bias_dtype);
    if (rows.is_gated) sum = gate_with_neighbour(args.swiglu, sum);
    if (row >= rows.results()) return;
    store_result(args.out, token, rows.result(tile, row), sum, operands.residual);
  }
};

// With `is_early`, the weights may be read before the wait.
template <gk_dtype DTYPE>
__global__ __maxnreg__(MOST_REGISTERS) void gemv(const __grid_constant__ gemv_args args,
                                                 bool is_early) {
  const gemv_input &in = args.in;
  const tile_rows rows = {args.out.n, args.is_gated};
  const linear_product product = {
      {in.rows}, args, rows, rows.tiles(), (in.k + GEMV_STEP - 1) / GEMV_STEP};
  const staged_input input(in.rows, in.k);
  weight_stream<DTYPE, linear_product> stream(product, input, in.rows);
  if (is_early) stream.start();
  if (is_early && in.norm && blockIdx.x == 0)
    prefetch_array(static_cast<const uint16_t *>(in.norm), in.k);
  pdl_wait_and_pass();
  request_input(input, in);
  if (is_early) {
    cp_async_wait<0>();
  } else {
    stream.start();
    cp_async_wait<STAGES>();
  }
  finish_input<DTYPE>(input, in);
  stream.run();
}

}  // namespace

gk_status cuda_gemv(queue *q, const gemv_args *args) {
  const gemv_input &in = args->in;
  const launch_shape shape = stream_shape(q, tile_rows{args->out.n, args->is_gated}.tiles(),
                                          in.rows, in.rows + (in.norm != nullptr), in.k);
  const int64_t row_bytes = 2 * int64_t(in.k), rows = int64_t(args->out.n) << args->is_gated;
  const bool is_early = may_read_early(q, {range_of(args->weights.data, rows * row_bytes)});
  TRY(with_half(in.dtype,
                [&](auto type) { return launch(q, gemv<type.value>, shape, *args, is_early); }));
  allow_early_reads(q, range_of(args->out, in.rows));
  return GK_OK;
}
