// Rotary position embedding (RoPE) of x [tokens, heads, 2 * pairs], with any strides.
//
// There is no table of sines and cosines, so any position will do. A thread of rope_vectorised
// computes the angles of eight pairs of one token, and applies them to HEADS_PER_THREAD heads with
// 16-byte loads and stores. That reuse hides the cost of the angles behind the memory traffic.
// rope_scalar takes one pair a thread, for rows that are strided, unaligned or not whole vectors.
//
// With an RMSNorm in front, the threads of a row are neighbouring lanes, which sum its squares.
#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "ops/rotary/common.h"

namespace {

constexpr int THREADS = 128, HEADS_PER_THREAD = 4;

// The rotations of VECTOR pairs, from `pair` on. Without a table the frequencies are a geometric
// series with this `ratio`, so one exp2 serves them all.
__device__ void find_rotations(rotation (&r)[VECTOR], const rotary_args &args, double position,
                               int64_t pair, double ratio) {
  double turns[VECTOR];
  if (args.frequencies) {
#pragma unroll
    for (int p = 0; p < VECTOR; p++) turns[p] = position * rotary_frequency(&args, pair + p);
  } else {
    turns[0] = position * rotary_frequency(&args, pair);
#pragma unroll
    for (int p = 1; p < VECTOR; p++) turns[p] = turns[p - 1] * ratio;
  }
#pragma unroll
  for (int p = 0; p < VECTOR; p++) r[p] = rotation_by(turns[p], args.scale);
}

// `lanes`, a power of two, have the row between them.
__device__ void norm_row(const rotary_args &args, int lanes, float8 &a, float8 &b,
                         const float8 (&weight)[2]) {
  const unsigned own = ALL_LANES >> (WARP - lanes) << (threadIdx.x % WARP & -lanes);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) squares += a.at[i] * a.at[i] + b.at[i] * b.at[i];
  for (int step = lanes / 2; step > 0; step /= 2) squares += __shfl_xor_sync(own, squares, step);
  const float factor = norm_factor(&args, squares);
#pragma unroll
  for (int i = 0; i < VECTOR; i++) {
    a.at[i] = a.at[i] * factor * weight[0].at[i];
    b.at[i] = b.at[i] * factor * weight[1].at[i];
  }
}

__device__ void rotate_vectors(const rotation (&r)[VECTOR], bool interleaved, float8 &a,
                               float8 &b) {
  if (interleaved) {
#pragma unroll
    for (int p = 0; p < VECTOR / 2; p++) {
      rotate(r[p], &a.at[2 * p], &a.at[2 * p + 1]);
      rotate(r[VECTOR / 2 + p], &b.at[2 * p], &b.at[2 * p + 1]);
    }
  } else {
#pragma unroll
    for (int p = 0; p < VECTOR; p++) rotate(r[p], &a.at[p], &b.at[p]);
  }
}

// A vector as it lies in memory, so that a 16-bit one waits for its turn in half the registers.
template <gk_dtype DTYPE>
struct stored_vector {
  uint4 words[DTYPE == GK_F32 ? 2 : 1];
};

// The rows of all a thread's heads are requested first, and arrive while it computes the angles.
template <gk_dtype DTYPE, bool NORMS>
__global__ void __launch_bounds__(THREADS, DTYPE == GK_F32 ? 2 : 4)
    rope_vectorised(const __grid_constant__ rotary_args args, int64_t groups, double ratio) {
  using stored = stored_vector<DTYPE>;
  pdl_wait_and_pass();
  void *y = args.tokens.operand[ROTARY_Y].data;
  const void *x = args.tokens.operand[ROTARY_X].data;
  int64_t chunks = args.pairs / VECTOR, apart = args.interleaved ? VECTOR : args.pairs;
  GRID_LOOP(i, args.tokens.count * groups * chunks) {
    int64_t row = i / chunks, pair = (i - row * chunks) * VECTOR, number = row / groups;
    int64_t start = args.interleaved ? 2 * pair : pair;
    int64_t first_head = (row - number * groups) * HEADS_PER_THREAD, to[HEADS_PER_THREAD];
    rotary_token token = rotary_token_at(&args, number);
    stored sides[HEADS_PER_THREAD][2];
#pragma unroll
    for (int h = 0; h < HEADS_PER_THREAD; h++) {
      int64_t at[2];
      rotary_row(&args, &token, min64(first_head + h, args.heads.count - 1), at);
      to[h] = at[ROTARY_Y] + start;
      sides[h][0] = *static_cast<const stored *>(element_at(x, DTYPE, at[ROTARY_X] + start));
      sides[h][1] =
          *static_cast<const stored *>(element_at(x, DTYPE, at[ROTARY_X] + start + apart));
    }
    float8 weight[2] = {};
    if (NORMS) {
      weight[0] = load_vector(args.norm_weight, args.norm_dtype, start);
      weight[1] = load_vector(args.norm_weight, args.norm_dtype, start + apart);
    }
    rotation r[VECTOR];
    find_rotations(r, args, token.position, pair, ratio);
#pragma unroll
    for (int h = 0; h < HEADS_PER_THREAD; h++) {
      if (first_head + h >= args.heads.count) break;
      float8 a = load_vector(&sides[h][0], DTYPE, 0), b = load_vector(&sides[h][1], DTYPE, 0);
      if (NORMS) norm_row(args, int(chunks), a, b, weight);
      rotate_vectors(r, args.interleaved, a, b);
      store_vector(y, DTYPE, to[h], a);
      store_vector(y, DTYPE, to[h] + apart, b);
    }
  }
}

__global__ void rope_scalar(const __grid_constant__ rotary_args args, int64_t groups) {
  const strided &y = args.tokens.operand[ROTARY_Y], &x = args.tokens.operand[ROTARY_X];
  GRID_LOOP(i, args.tokens.count * groups * args.pairs) {
    int64_t row = i / args.pairs, pair = i - row * args.pairs, number = row / groups;
    int64_t first = args.interleaved ? 2 * pair : pair;
    int64_t second = first + (args.interleaved ? 1 : args.pairs);
    int64_t head = (row - number * groups) * HEADS_PER_THREAD, at[2];
    rotary_token token = rotary_token_at(&args, number);
    rotation r = rotation_by(token.position * rotary_frequency(&args, pair), args.scale);
#pragma unroll 1
    for (int64_t end = min64(head + HEADS_PER_THREAD, args.heads.count); head < end; head++) {
      rotary_row(&args, &token, head, at);
      float a = load_float(x.data, x.dtype, at[ROTARY_X] + first * args.x_stride);
      float b = load_float(x.data, x.dtype, at[ROTARY_X] + second * args.x_stride);
      if (args.norm_weight) {
        const float factor = norm_factor(&args, row_squares(&args, at[ROTARY_X]));
        a = a * factor * load_float(args.norm_weight, args.norm_dtype, first);
        b = b * factor * load_float(args.norm_weight, args.norm_dtype, second);
      }
      rotate(r, &a, &b);
      store_float(y.data, y.dtype, at[ROTARY_Y] + first * args.y_stride, a);
      store_float(y.data, y.dtype, at[ROTARY_Y] + second * args.y_stride, b);
    }
  }
}

bool rows_are_aligned(const walk &w) {
  const strided &y = w.operand[ROTARY_Y], &x = w.operand[ROTARY_X];
  int64_t bits = 0;
  for (int axis = 0; axis < w.rank; axis++) {
    if (w.size[axis] > 1) bits |= y.stride[axis] | x.stride[axis];
  }
  return bits * dtype_size(x.dtype) % 16 == 0 && is_aligned(y.data, 16) && is_aligned(x.data, 16);
}

}  // namespace

gk_status cuda_rotary(queue *q, const rotary_args *args) {
  int64_t groups = ceil_div(args->heads.count, HEADS_PER_THREAD);
  int64_t pairs = args->tokens.count * groups * args->pairs;
  const bool suits_norm = WARP * VECTOR % args->pairs == 0 && is_aligned(args->norm_weight, 16);
  if (args->pairs % VECTOR != 0 || (args->norm_weight && !suits_norm) || args->y_stride != 1 ||
      args->x_stride != 1 || !rows_are_aligned(args->tokens) || !rows_are_aligned(args->heads)) {
    return launch(q, rope_scalar, grid_for(q, pairs), *args, groups);
  }
  gk_dtype dtype = args->tokens.operand[ROTARY_X].dtype;
  auto kernel = with_float(dtype, [&](auto type) {
    return args->norm_weight ? rope_vectorised<type.value, true>
                             : rope_vectorised<type.value, false>;
  });
  return launch(q, kernel, with_pdl(q, grid_for(q, pairs / VECTOR, THREADS)), *args, groups,
                exp2(args->log2_ratio));
}
