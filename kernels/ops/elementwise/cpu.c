// Elementwise ops with broadcasting, of any shape. Threads take spans of the walk. Each formula has
// one vectorised loop, over f32 or i64. A span of another dtype or stride is converted on the
// stack, so the code grows with the formulas plus the dtypes, and not with their product.
#include "cpu/cpu.h"
#include "ops/elementwise/common.h"

// glibc has SIMD versions of these (libmvec), but declares them only under -ffast-math.
#if defined(__x86_64__) && !defined(__clang__) && __GLIBC__ == 2 && __GLIBC_MINOR__ >= 35
#define HAS_SIMD_VERSION __attribute__((simd("notinbranch")))
HAS_SIMD_VERSION float logf(float), log1pf(float), tanhf(float), sinf(float), cosf(float);
#endif

// Spans of floats are padded to whole vectors. Otherwise the last few elements would go through
// the scalar functions, and a value would depend on its position.
#define LANES 16

#define INPUT_COUNT(name, inputs, value) [REAL_##name] = inputs,
static const int INPUTS[] = {REAL_FORMULAS(INPUT_COUNT)};

// Maps the arrays as, bs and cs to y, which may coincide with one of them.
#define MAP_REALS(value)                                           \
  _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {        \
    __attribute__((unused)) float a = as[i], b = bs[i], c = cs[i]; \
    y[i] = (float)(value);                                         \
  }

#define REAL_LOOP(name, inputs, value) \
  case REAL_##name: MAP_REALS(value) break;

VECTORISED FLATTENED static void apply_real(formula f, float *y, const float *as, const float *bs,
                                            const float *cs, int64_t count) {
  switch (f) {
    REAL_FORMULAS(REAL_LOOP)  // NOLINT(bugprone-branch-clone): it cannot see into `omp simd`
    default: break;
  }
}

// ---- Short cuts. Each returns false where it does not apply. ----

// The square alone could overflow, or lose bits, where the result does neither.
static inline float inverse_square(float x) {
  float scale = fabsf(x) > 1 ? 0x1p-16F : 0x1p16F, scaled = x * scale;
  return scale * scale / (scaled * scaled);
}

// Unlike a square root, a power of one half is positive at -0 and at minus infinity.
static inline float half_power(float x) {
  return sqrtf(x == -INFINITY ? INFINITY : x + 0.0F);
}

// X(exponent, that power of a)
#define SIMPLE_POWERS(X)   \
  X(0, 1)                  \
  X(1, a)                  \
  X(2, (a * a))            \
  X(3, (a * a) * a)        \
  X(4, (a * a) * (a * a))  \
  X(-1, 1 / a)             \
  X(-2, inverse_square(a)) \
  X(0.5F, half_power(a))   \
  X(-0.5F, 1 / half_power(a))

// A power with a number as its exponent, or the gradient of its base.
VECTORISED FLATTENED static bool apply_simple_power(formula f, float exponent, float *y,
                                                    const float *as, const float *bs,
                                                    const float *cs, int64_t count) {
#define ROW(listed, value)                                                 \
  if (f == REAL_POW && exponent == (listed)) {                             \
    MAP_REALS(value)                                                       \
    return true;                                                           \
  }                                                                        \
  if (f == REAL_POW_GRAD_A && exponent == (listed) + 1 && exponent != 0) { \
    MAP_REALS(c *(exponent * (value)))                                     \
    return true;                                                           \
  }
  SIMPLE_POWERS(ROW)
#undef ROW
  return false;
}

// fmodf has no vector form. While the quotient has at most 24 bits, f64 gives the same exactly.
VECTORISED FLATTENED static bool apply_short_modulo(float *y, const float *as, const float *bs,
                                                    const float *cs, int64_t count) {
  int beyond = 0;
  for (int64_t i = 0; i < count; i++) {
    beyond |= !(fabsf(as[i]) < 0x1p24F * fabsf(bs[i])) | (fabsf(bs[i]) == INFINITY);
  }
  if (beyond) return false;
  MAP_REALS(with_sign_of_divisor(copysignf((float)(a - trunc((double)a / b) * b), a), b))
  return true;
}

// ---- Floats ----

typedef struct {
  const map_reals_args *args;
  _Alignas(64) float numbers[MAP_INPUTS][SPAN];  // repeated, for the inputs that have no data
} real_call;

VECTORISED static void repeat_real(float *to, float value, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i] = value;
}

static const float *read_reals(float *buffer, const span *s, const real_call *call, int input) {
  const void *data = s->data[1 + input];
  if (input >= INPUTS[call->args->formula] || !data) return call->numbers[input];
  gk_dtype dtype = call->args->walk.operand[1 + input].dtype;
  int64_t stride = s->stride[1 + input], given = stride == 0 ? 1 : s->count;
  if (given % LANES == 0) return view_span(buffer, data, dtype, stride, given);
  load_span(buffer, data, dtype, stride, given);
  repeat_real(buffer + given, buffer[0], round_up(s->count, LANES) - given);
  return buffer;
}

VECTORISED static void store_bools(uint8_t *to, int64_t stride, const float *from, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i * stride] = from[i] != 0;
}

static void map_real_span(const span *s, const void *call) {
  const map_reals_args *args = ((const real_call *)call)->args;
  _Alignas(64) float buffers[MAP_INPUTS + 1][SPAN];
  const float *a = read_reals(buffers[0], s, call, 0), *b = read_reals(buffers[1], s, call, 1),
              *c = read_reals(buffers[2], s, call, 2);
  formula f = args->formula;
  gk_dtype dtype = args->walk.operand[0].dtype;
  int64_t count = round_up(s->count, LANES);
  bool in_place = dtype == GK_F32 && s->stride[0] == 1 && count == s->count;
  float *y = in_place ? s->data[0] : buffers[MAP_INPUTS];
  bool is_power = (f == REAL_POW || f == REAL_POW_GRAD_A) && !s->data[2];
  bool done = is_power ? apply_simple_power(f, args->number[1], y, a, b, c, count)
                       : f == REAL_MOD && apply_short_modulo(y, a, b, c, count);
  if (!done) apply_real(f, y, a, b, c, count);
  if (dtype == GK_BOOL) {
    store_bools(s->data[0], s->stride[0], y, s->count);
  } else if (!in_place) {
    store_span(s->data[0], dtype, s->stride[0], y, s->count);
  }
}

gk_status cpu_map_reals(queue *q, const map_reals_args *args) {
  real_call call;
  call.args = args;
  int64_t longest = min64(SPAN, round_up(args->walk.count, LANES));
  for (int i = 0; i < MAP_INPUTS; i++) repeat_real(call.numbers[i], args->number[i], longest);
  for_each_span(q, &args->walk, map_real_span, &call);
  return GK_OK;
}

// ---- Integers ----

#define INTEGER_LOOP(name, value)                                               \
  case INTEGER_##name:                                                          \
    for (int64_t i = 0; i < count; i++) {                                       \
      __attribute__((unused)) int64_t a = in[0][i], b = in[1][i], c = in[2][i]; \
      y[i] = (int64_t)(value);                                                  \
    }                                                                           \
    break;

VECTORISED FLATTENED static void apply_integer(formula f, int64_t *y, const int64_t *const *in,
                                               int64_t count, fault_sink faults) {
  switch (f) {
    INTEGER_FORMULAS(INTEGER_LOOP)
    default: break;
  }
}

// Masks are combined as bytes, since i64 would be eight times the work.
VECTORISED static bool apply_logic(formula f, uint8_t *y, const uint8_t *a, const uint8_t *b,
                                   int64_t count) {
  if (f != INTEGER_BAND && f != INTEGER_BOR && f != INTEGER_BXOR) return false;
  for (int64_t i = 0; i < count; i++) {
    y[i] = (f == INTEGER_BAND ? a[i] & b[i] : f == INTEGER_BOR ? a[i] | b[i] : a[i] ^ b[i]) != 0;
  }
  return true;
}

typedef struct {
  const map_integers_args *args;
  fault_sink faults;
  _Alignas(64) int64_t numbers[MAP_INPUTS][SPAN];  // as in real_call
} integer_call;

static bool is_packed(const walk *w, const span *s, int operand, gk_dtype dtype) {
  return s->data[operand] && w->operand[operand].dtype == dtype && s->stride[operand] == 1;
}

static void map_integer_span(const span *s, const void *arguments) {
  const integer_call *call = arguments;
  const walk *w = &call->args->walk;
  formula f = call->args->formula;
  if (is_packed(w, s, 0, GK_BOOL) && is_packed(w, s, 1, GK_BOOL) && is_packed(w, s, 2, GK_BOOL) &&
      apply_logic(f, s->data[0], s->data[1], s->data[2], s->count)) {
    return;
  }
  _Alignas(64) int64_t buffers[MAP_INPUTS + 1][SPAN];
  const int64_t *in[MAP_INPUTS];
  for (int i = 0; i < MAP_INPUTS; i++) {
    const void *data = s->data[1 + i];
    gk_dtype dtype = w->operand[1 + i].dtype;
    in[i] = data ? view_integer_span(buffers[i], data, dtype, s->stride[1 + i], s->count)
                 : call->numbers[i];
  }
  bool in_place = is_packed(w, s, 0, GK_I64);
  int64_t *y = in_place ? s->data[0] : buffers[MAP_INPUTS];
  apply_integer(f, y, in, s->count, call->faults);
  if (!in_place) store_integer_span(s->data[0], w->operand[0].dtype, s->stride[0], y, s->count);
}

gk_status cpu_map_integers(queue *q, const map_integers_args *args) {
  integer_call call;
  call.args = args;
  call.faults = queue_faults(q, "b");
  for (int i = 0; i < MAP_INPUTS; i++) {
    load_integer_span(call.numbers[i], &args->number[i], GK_I64, 0, min64(SPAN, args->walk.count));
  }
  for_each_span(q, &args->walk, map_integer_span, &call);
  return GK_OK;
}
