// Cuts a walk into spans, and converts spans to and from f32 and i64.
#include "cpu/cpu.h"

// Each dtype has its own loop, and a second one for unit stride, so that they vectorise.
#define FOR_STRIDED(statement)                                               \
  do {                                                                       \
    if (stride == 1) {                                                       \
      for (int64_t i = 0, at = 0; i < count; i++, at++) (statement);         \
    } else {                                                                 \
      for (int64_t i = 0, at = 0; i < count; i++, at += stride) (statement); \
    }                                                                        \
  } while (0)

VECTORISED void load_span(float *to, const void *from, gk_dtype dtype, int64_t stride,
                          int64_t count) {
  switch (dtype) {
    case GK_F16: FOR_STRIDED(to[i] = load_float(from, GK_F16, at)); break;
    case GK_BF16: FOR_STRIDED(to[i] = load_float(from, GK_BF16, at)); break;
    default: FOR_STRIDED(to[i] = load_float(from, GK_F32, at));
  }
}

VECTORISED void store_span(void *to, gk_dtype dtype, int64_t stride, const float *from,
                           int64_t count) {
  switch (dtype) {
    case GK_F16: FOR_STRIDED(store_float(to, GK_F16, at, from[i])); break;
    case GK_BF16: FOR_STRIDED(store_float(to, GK_BF16, at, from[i])); break;
    default: FOR_STRIDED(store_float(to, GK_F32, at, from[i]));
  }
}

VECTORISED void load_integer_span(int64_t *to, const void *from, gk_dtype dtype, int64_t stride,
                                  int64_t count) {
  switch (dtype) {
    case GK_I64: FOR_STRIDED(to[i] = load_integer(from, GK_I64, at)); break;
    case GK_I32: FOR_STRIDED(to[i] = load_integer(from, GK_I32, at)); break;
    default: FOR_STRIDED(to[i] = load_integer(from, GK_U8, at));
  }
}

VECTORISED void store_integer_span(void *to, gk_dtype dtype, int64_t stride, const int64_t *from,
                                   int64_t count) {
  switch (dtype) {
    case GK_I64: FOR_STRIDED(store_integer(to, GK_I64, at, from[i])); break;
    case GK_I32: FOR_STRIDED(store_integer(to, GK_I32, at, from[i])); break;
    case GK_U8: FOR_STRIDED(store_integer(to, GK_U8, at, from[i])); break;
    case GK_BOOL: FOR_STRIDED(store_integer(to, GK_BOOL, at, from[i])); break;
    default: FOR_STRIDED(store_integer(to, dtype, at, from[i]));
  }
}

static span span_at(const walk *w, int64_t number) {
  int last = w->rank - 1;
  int64_t length = w->size[last], per_row = ceil_div(length, SPAN);
  int64_t first = number % per_row * SPAN, offset[WALK_OPERANDS];
  walk_offsets(w, number / per_row * length + first, w->operands, offset);
  span s = {.count = min64(SPAN, length - first)};
  for (int i = 0; i < w->operands; i++) {
    const strided *operand = &w->operand[i];
    s.data[i] = operand->data ? element_at(operand->data, operand->dtype, offset[i]) : NULL;
    s.stride[i] = operand->stride[last];
  }
  return s;
}

void for_each_span(const walk *w, void (*visit)(const span *s, const void *args),
                   const void *args) {
  if (w->count == 0) return;
  int64_t length = w->size[w->rank - 1], spans = w->count / length * ceil_div(length, SPAN);
  if (spans == 1) {  // even a region of one thread costs more than a small op
    span s = span_at(w, 0);
    visit(&s, args);
    return;
  }
#pragma omp parallel for schedule(static) if (w->count >= PARALLEL_ELEMENTS)
  for (int64_t number = 0; number < spans; number++) {
    span s = span_at(w, number);
    visit(&s, args);
  }
}
