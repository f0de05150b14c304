// Elementwise ops with broadcasting, of any shape, in grid-stride loops.
//
// For floats, a thread takes eight consecutive elements along the walk's last axis. It accesses
// each operand in the best way which that operand allows: a vectorised load, one broadcast value,
// or scalar loads. So a broadcast or unaligned operand does not slow the others. The formula and
// the dtypes are chosen at run time, which costs little beside the memory traffic, so there is one
// kernel for each number of inputs. For integers, a thread takes one element.
//
// Sums and products of 16-bit arrays, such as a residual stream, are so cheap that those choices
// would set their pace, so they have kernels of their own.
#include "cuda/chunk.cuh"
#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "ops/elementwise/common.h"

namespace {

// Eight floats as they lie in memory. Those of a 16-bit dtype fill only `low`.
struct raw_vector {
  uint4 low, high;
};

__device__ bool is_vector(const run &r, int count) {
  return count == VECTOR && r.data && dtype_is_real(r.dtype) && is_packed(r);
}

__device__ raw_vector load_raw(const run &r) {
  const uint4 *words = reinterpret_cast<const uint4 *>(r.data);
  return {words[0], r.dtype == GK_F32 ? words[1] : uint4{}};
}

__device__ float8 widen(const raw_vector &raw, gk_dtype dtype) {
  return with_float(dtype, [&](auto type) {
    if (dtype_is_half(type.value)) return unpack_vector(type.value, raw.low);
    float8 v;
    memcpy(&v, &raw, sizeof v);
    return v;
  });
}

__device__ float load_any(const void *data, gk_dtype dtype, int64_t index) {
  return dtype_is_real(dtype) ? load_float(data, dtype, index)
                              : float(load_integer(data, dtype, index));
}

// Elements past `count` repeat the last one, so that no load waits behind a branch.
template <gk_dtype DTYPE>
__device__ float8 load_strided(const run &r, int count) {
  float8 v;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) v.at[i] = load_any(r.data, DTYPE, min(i, count - 1) * r.stride);
  return v;
}

__device__ float8 read_elements(const run &r, int count, float number) {
  if (!r.data || r.stride == 0) {
    float x = r.data ? load_any(r.data, r.dtype, 0) : number;
    return {{x, x, x, x, x, x, x, x}};
  }
  const auto load = [&](auto type) { return load_strided<type.value>(r, count); };
  return dtype_is_real(r.dtype) ? with_float(r.dtype, load) : with_integer(r.dtype, load);
}

__device__ uint64_t pack_bools(const float8 &v) {
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; i++) bytes |= uint64_t(v.at[i] != 0) << 8 * i;
  return bytes;
}

__device__ void write(const run &r, int count, const float8 &v) {
  if (is_vector(r, count)) {
    store_vector(r.data, r.dtype, 0, v);
  } else if (r.dtype == GK_BOOL && count == VECTOR && r.stride == 1 && is_aligned(r.data, 8)) {
    *reinterpret_cast<uint64_t *>(r.data) = pack_bools(v);
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      if (i < count && r.dtype == GK_BOOL) r.data[i * r.stride] = v.at[i] != 0;
      if (i < count && r.dtype != GK_BOOL) store_float(r.data, r.dtype, i * r.stride, v.at[i]);
    }
  }
}

#define REAL_CASE(name, inputs, value)                                            \
  case REAL_##name:                                                               \
    if constexpr (inputs == INPUTS) {                                             \
      _Pragma("unroll") for (int i = 0; i < VECTOR; i++) {                        \
        [[maybe_unused]] float a = in[0].at[i], b = in[1].at[i], c = in[2].at[i]; \
        y.at[i] = float(value);                                                   \
      }                                                                           \
    }                                                                             \
    break;

template <int INPUTS>
__device__ float8 apply_real(formula f, const float8 (&in)[MAP_INPUTS]) {
  float8 y = {};
  switch (f) {
    REAL_FORMULAS(REAL_CASE)
    default: break;
  }
  return y;
}

template <int INPUTS>
__global__ void elementwise_float(const __grid_constant__ map_reals_args args,
                                  const chunk_plan plan) {
  GRID_LOOP(number, plan.count) {
    auto c = chunk_at<1 + INPUTS>(args.walk, plan, VECTOR, number);
    const run *input = c.operand + 1;
    // All vectorised loads are issued before the first is used, so that their latencies overlap.
    raw_vector raw[INPUTS] = {};
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      if (is_vector(input[i], c.count)) raw[i] = load_raw(input[i]);
    }
    float8 in[MAP_INPUTS] = {};
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      in[i] = is_vector(input[i], c.count) ? widen(raw[i], input[i].dtype)
                                           : read_elements(input[i], c.count, args.number[i]);
    }
    write(c.operand[0], c.count, apply_real<INPUTS>(args.formula, in));
  }
}

// Every input is a number, or a contiguous and aligned array like the result.
template <gk_dtype DTYPE, formula FORMULA, int INPUTS>
__global__ void elementwise_flat(const __grid_constant__ map_reals_args args) {
  pdl_wait_and_pass();
  const strided *input = args.walk.operand + 1;
  GRID_LOOP(vector, args.walk.count / VECTOR) {
    uint4 raw[INPUTS] = {};
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      if (input[i].data) raw[i] = static_cast<const uint4 *>(input[i].data)[vector];
    }
    float8 in[MAP_INPUTS] = {};
#pragma unroll
    for (int i = 0; i < INPUTS; i++) {
      in[i] = input[i].data ? unpack_vector(DTYPE, raw[i]) : read_elements({}, 0, args.number[i]);
    }
    store_vector(args.walk.operand[0].data, DTYPE, vector * VECTOR,
                 apply_real<INPUTS>(FORMULA, in));
  }
}

// NULL if there is none for these arguments.
decltype(&elementwise_flat<GK_F16, REAL_ADD, 2>) flat_kernel(const map_reals_args &args) {
  const walk &w = args.walk;
  const gk_dtype dtype = w.operand[0].dtype;
  bool is_flat = w.rank == 1 && w.count % VECTOR == 0 && dtype_is_half(dtype);
  for (const strided *s = w.operand; s < w.operand + w.operands; s++) {
    is_flat &= !s->data || (s->dtype == dtype && s->stride[0] == 1 && is_aligned(s->data, 16));
  }
  if (!is_flat) return nullptr;
  return with_half(dtype, [&](auto type) {
    return args.formula == REAL_ADD          ? elementwise_flat<type.value, REAL_ADD, 2>
           : args.formula == REAL_MUL        ? elementwise_flat<type.value, REAL_MUL, 2>
           : args.formula == REAL_ADD_SCALED ? elementwise_flat<type.value, REAL_ADD_SCALED, 3>
                                             : nullptr;
  });
}

#define INTEGER_CASE(name, value) \
  case INTEGER_##name: return int64_t(value);

__device__ int64_t apply_integer(formula f, int64_t a, int64_t b, int64_t c, fault_sink faults) {
  switch (f) {
    INTEGER_FORMULAS(INTEGER_CASE)
    default: return 0;
  }
}

__global__ void elementwise_integer(const __grid_constant__ map_integers_args args,
                                    fault_sink faults) {
  const strided *operand = args.walk.operand;
  GRID_LOOP(position, args.walk.count) {
    int64_t at[1 + MAP_INPUTS], in[MAP_INPUTS];
    walk_offsets(&args.walk, position, 1 + MAP_INPUTS, at);
#pragma unroll
    for (int i = 0; i < MAP_INPUTS; i++) {
      const strided &input = operand[1 + i];
      in[i] = input.data ? load_integer(input.data, input.dtype, at[1 + i]) : args.number[i];
    }
    store_integer(operand[0].data, operand[0].dtype, at[0],
                  apply_integer(args.formula, in[0], in[1], in[2], faults));
  }
}

}  // namespace

#define KERNEL_OF(name, inputs, value) elementwise_float<inputs>,

gk_status cuda_map_reals(queue *q, const map_reals_args *args) {
  static constexpr decltype(&elementwise_float<1>) kernels[] = {nullptr, REAL_FORMULAS(KERNEL_OF)};
  if (auto flat = flat_kernel(*args)) {
    return launch(q, flat, with_pdl(q, grid_for(q, args->walk.count / VECTOR)), *args);
  }
  chunk_plan plan = plan_chunks(args->walk, VECTOR);
  return launch(q, kernels[args->formula], grid_for(q, plan.count), *args, plan);
}

gk_status cuda_map_integers(queue *q, const map_integers_args *args) {
  return launch(q, elementwise_integer, grid_for(q, args->walk.count), *args, queue_faults(q, "b"));
}
