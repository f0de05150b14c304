// Strided copies, casts and fills, of any shape. Threads take spans of the walk. Within one dtype
// the bits are copied. Casts and accumulations between f32, f16 and bf16 go through a span of f32.
// Other casts of adjacent elements have a vectorised loop for each pair of dtypes, and the rest
// convert one element at a time.
#include "cpu/cpu.h"

static inline void copy_sized(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                              int64_t count, int64_t size) {
  for (int64_t i = 0; i < count; i++) {
    memcpy(to + i * to_stride * size, from + i * from_stride * size, (size_t)size);
  }
}

// Moves elements bit for bit.
static void copy_bits(void *to, int64_t to_stride, const void *from, int64_t from_stride,
                      int64_t count, int size) {
  if (to_stride == 1 && from_stride == 1) {
    memmove(to, from, (size_t)(count * size));
    return;
  }
  switch (size) {
    case 1: copy_sized(to, to_stride, from, from_stride, count, 1); break;
    case 2: copy_sized(to, to_stride, from, from_stride, count, 2); break;
    case 4: copy_sized(to, to_stride, from, from_stride, count, 4); break;
    default: copy_sized(to, to_stride, from, from_stride, count, 8);
  }
}

static inline __attribute__((always_inline)) void cast_from(void *restrict to, gk_dtype to_dtype,
                                                            const void *restrict from,
                                                            gk_dtype from_dtype, int64_t count) {
#define ROW(listed, ...)                                          \
  case listed:                                                    \
    for (int64_t i = 0; i < count; i++)                           \
      convert_element(to, listed, i, from, from_dtype, i, false); \
    break;
  switch (to_dtype) { ALL_DTYPES(ROW) NO_QUANTIZED_CASE }
#undef ROW
}

VECTORISED FLATTENED static void cast_adjacent(void *to, gk_dtype to_dtype, const void *from,
                                               gk_dtype from_dtype, int64_t count) {
#define ROW(listed, ...) \
  case listed: cast_from(to, to_dtype, from, listed, count); break;
  switch (from_dtype) { ALL_DTYPES(ROW) NO_QUANTIZED_CASE }
#undef ROW
}

static bool fits_f32(gk_dtype dtype) {
  return dtype_is_float(dtype);
}

static void copy_span(const span *s, const void *arguments) {
  const copy_args *args = arguments;
  gk_dtype to = args->walk.operand[0].dtype, from = args->walk.operand[1].dtype;
  if (to == from && !args->add) {
    copy_bits(s->data[0], s->stride[0], s->data[1], s->stride[1], s->count, dtype_size(to));
  } else if (to == GK_F32 && s->stride[0] == 1 && fits_f32(from) && !args->add) {
    load_span(s->data[0], s->data[1], from, s->stride[1], s->count);
  } else if (fits_f32(to) && fits_f32(from)) {
    float buffer[SPAN], sums[SPAN];
    const float *values = view_span(buffer, s->data[1], from, s->stride[1], s->count);
    if (args->add) {
      const float *old = view_span(sums, s->data[0], to, s->stride[0], s->count);
      for (int64_t i = 0; i < s->count; i++) sums[i] = values[i] + old[i];
    }
    store_span(s->data[0], to, s->stride[0], args->add ? sums : values, s->count);
  } else if (!args->add && s->stride[0] == 1 && s->stride[1] == 1) {
    cast_adjacent(s->data[0], to, s->data[1], from, s->count);
  } else {
    for (int64_t i = 0; i < s->count; i++) {
      convert_element(s->data[0], to, i * s->stride[0], s->data[1], from, i * s->stride[1],
                      args->add);
    }
  }
}

gk_status cpu_copy(queue *q, const copy_args *args) {
  for_each_span(q, &args->walk, copy_span, args);
  return GK_OK;
}

static void fill_span(const span *s, const void *arguments) {
  const fill_args *args = arguments;
  int size = dtype_size(args->walk.operand[0].dtype);
  if (args->bits == 0 && s->stride[0] == 1) {
    memset(s->data[0], 0, (size_t)(s->count * size));
  } else {
    copy_bits(s->data[0], s->stride[0], &args->bits, 0, s->count, size);
  }
}

gk_status cpu_fill(queue *q, const fill_args *args) {
  for_each_span(q, &args->walk, fill_span, args);
  return GK_OK;
}
