// GEMV: a linear layer on up to 8 rows, with the norm before it and the SwiGLU or the residual
// after it. cuda_stream.cuh has the main loop.
//
// The weights seldom depend on the kernel before this one. Then the rings fill while that kernel
// still runs, so that memory does not idle between the two.
#include "ops/gemv/cuda_stream.cuh"

namespace {

template <gk_dtype FORMAT>
struct linear_product : along_rows<FORMAT> {
  const gemv_args &args;
  tile_rows rows;
  int tiles, steps;

  __device__ int matrix(int) const { return 0; }
  __device__ uint32_t weight_row(int tile, int row) const { return rows.weight_row(tile, row); }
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

// 72 leave room on an SM for a block of attention.
constexpr int most_registers(gk_dtype format) {
  return format == GK_MXFP4 ? 80 : 72;
}

// With `is_early`, the weights may be read before the wait.
template <gk_dtype DTYPE, gk_dtype FORMAT>
__global__ __maxnreg__(most_registers(FORMAT)) void gemv(
    const __grid_constant__ gemv_args args, const __grid_constant__ weight_stack weights,
    bool is_early) {
  const gemv_input &in = args.in;
  const tile_rows rows = {args.out.n, args.is_gated};
  const linear_product<FORMAT> product = {
      {in.rows}, args, rows, rows.tiles(), steps_along(FORMAT, in.k)};
  const staged_input<FORMAT> input(in.rows, in.k);
  weight_stream<DTYPE, FORMAT, linear_product<FORMAT>> stream(product, weights, input, in.rows);
  if (is_early && has_codes(FORMAT)) begin_early_reads();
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
  const int64_t tiles = tile_rows{args->out.n, args->is_gated}.tiles();
  const weight_stack weights =
      stack_of(args->weights, int64_t(args->out.n) << args->is_gated, in.k);
  const bool is_early = may_read_early(q, {range_of(weights.codes, weights.spacing),
                                           range_of(weights.scales, weights.scale_spacing)});
  TRY(with_format(in.dtype, args->weights, [&](auto type, auto format) {
    const launch_shape shape =
        stream_shape(q, format.value, tiles, in.rows, in.rows + (in.norm != nullptr), in.k);
    return launch(q, gemv<type.value, format.value>, shape, *args, weights, is_early);
  }));
  allow_early_reads(q, range_of(args->out, in.rows));
  return GK_OK;
}
