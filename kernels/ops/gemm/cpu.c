// Grouped GEMM on the CPU; args.h has the shapes. Threads take the schedule's output tiles, and
// multiply each through BLAS in f32, TILE_K elements of K at a time. The tiles depend on the sizes
// alone, so any number of threads gives the same bits. An operand is read in place if it is f32
// and not gathered, and is otherwise packed. Packing also dequantises. With 16-bit or quantised
// weights in FORM_NT, dots.h takes the place of the BLAS where it is faster.
#include "cpu/cpu.h"
#include "cpu/blas.h"
#include "cpu/codes.h"
#include "cpu/dots.h"
#include "ops/gemm/schedule.h"

enum { HEIGHT = 192, WIDTH = 256, TILE_K = 512 };
static const tiling SHAPE = {HEIGHT, WIDTH, 16};

typedef struct {
  float a[HEIGHT * TILE_K], b[WIDTH * TILE_K], sums[HEIGHT][WIDTH];
} workspace;

// One operand's part in a tile.
typedef struct {
  const matrix *matrix;
  const quantized *codes;  // which hold the elements instead, if they have a format
  window window;
  bool transposed;
  int32_t extent;  // across K
  // In EPILOGUE_SWIGLU, where a tile has its gates and then their values, the output's width. Else
  // 0.
  int32_t paired_n;
} tile_operand;

// Elements first .. first + k_count - 1 of K as an f32 matrix, and its pitch.
static const float *pack_operand(const tile_operand *o, gk_dtype dtype, int32_t first,
                                 int32_t k_count, float *packed, int64_t *pitch) {
  const matrix *x = o->matrix;
  int32_t line = o->transposed ? first : 0, col = o->window.col + (o->transposed ? 0 : first);
  int32_t lines = o->transposed ? k_count : o->extent, length = o->transposed ? o->extent : k_count;
  bool is_quantized = dtype_is_quantized(o->codes->format);
  if (dtype == GK_F32 && !is_quantized && !x->gather && !o->paired_n && x->pitch <= INT32_MAX) {
    *pitch = x->pitch;
    return (const float *)x->data + (o->window.row + line) * x->pitch + col;
  }
  for (int32_t i = 0; i < lines; i++) {
    int64_t row = o->paired_n
                      ? o->window.row + i % (lines / 2) + i / (lines / 2) * (o->paired_n / 2)
                      : window_row(x, o->window, line + i);
    float *to = packed + (int64_t)i * length;
    if (row < 0) {
      memset(to, 0, (size_t)length * sizeof *to);
    } else if (is_quantized) {
      load_quantized_span(to, o->codes, row, col, length);
    } else {
      load_span(to, element_at(x->data, dtype, row * x->pitch + col), dtype, 1, length);
    }
  }
  *pitch = length;
  return packed;
}

_Static_assert(DOTS_ROWS *DOTS_LONGEST_K <= HEIGHT * TILE_K, "cpu_dots uses workspace.a");

// Codes cost more to widen than 16 bits do, so from this many rows on they are widened once for
// all: in slabs that stay in the L2 cache, while each pass's part of x stays in L1.
enum { SLAB_FROM = 20, SLAB_N = 48, SLAB_K = 1024, SLAB_PITCH = SLAB_K + 16 };
_Static_assert(SLAB_N *SLAB_PITCH <= WIDTH * TILE_K, "a slab lies in workspace.b");

static void multiply_by_slabs(const dots_args *all, workspace *w) {
  dots_args slab = *all;
  slab.packed = (quantized){0};
  slab.w = w->b;
  slab.w_pitch = SLAB_PITCH;
  slab.first_row = 0;
  slab.is_w_f32 = true;
  for (int64_t col = 0; col < all->k; col += SLAB_K, slab.add = true) {
    slab.x = element_at(all->x, all->dtype, col);
    slab.k = min64(SLAB_K, all->k - col);
    for (int64_t row = 0; row < all->n; row += SLAB_N) {
      slab.sums = all->sums + row;
      slab.n = min64(SLAB_N, all->n - row);
      for (int64_t j = 0; j < slab.n; j++) {
        load_quantized_span(w->b + j * SLAB_PITCH, &all->packed, all->first_row + row + j, col,
                            slab.k);
      }
      cpu_dots(&slab, w->a);
    }
  }
}

static void multiply_directly(gemm_kind kind, const gemm_problem *p, const quantized *b,
                              const tile *t, workspace *w) {
  const int32_t *gather = p->a.gather ? p->a.gather + t->a.row : NULL;
  dots_args dots = {
      .x = element_at(p->a.data, kind.dtype, (gather ? 0 : t->a.row * p->a.pitch) + t->a.col),
      .w = p->b.data,
      .dtype = kind.dtype,
      .packed = *b,
      .m = t->rows,
      .k = t->k,
      .sums_pitch = WIDTH,
      .x_pitch = p->a.pitch,
      .w_pitch = p->b.pitch,
      .gather = gather};
  int parts = kind.epilogue == EPILOGUE_SWIGLU ? 2 : 1;
  dots.n = t->cols / parts;
  for (int64_t part = 0; part < parts; part++) {
    dots.first_row = t->b.row + part * (p->out.n / 2);
    dots.sums = w->sums[0] + part * dots.n;
    if (dtype_is_quantized(b->format) && dots.m >= SLAB_FROM) {
      multiply_by_slabs(&dots, w);
    } else {
      cpu_dots(&dots, w->a);
    }
  }
}

static void multiply_tile(const cpu_blas *blas, gemm_kind kind, const gemm_problem *p,
                          const gemm_formats *formats, const tile *t, workspace *w) {
  bool paired = kind.epilogue == EPILOGUE_SWIGLU;
  tile_operand a = {&p->a, &formats->a, t->a, kind.form == FORM_TN, t->rows, 0};
  tile_operand b = {&p->b, &formats->b, t->b, kind.form != FORM_NT, t->cols, paired ? p->out.n : 0};
  if (t->k == 0) memset(w->sums, 0, (size_t)t->rows * sizeof w->sums[0]);
  for (int32_t first = 0; first < t->k; first += TILE_K) {
    int32_t k_count = min32(TILE_K, t->k - first);
    int64_t a_pitch, b_pitch;
    const float *a_data = pack_operand(&a, kind.dtype, first, k_count, w->a, &a_pitch);
    const float *b_data = pack_operand(&b, kind.dtype, first, k_count, w->b, &b_pitch);
    cpu_sgemm(blas, a.transposed, !b.transposed, t->rows, t->cols, k_count, a_data, a_pitch, b_data,
              b_pitch, first > 0 ? 1.0F : 0.0F, w->sums[0], WIDTH);
  }
}

static inline void activate_all(gk_activation act, float *z, int32_t count) {
  for (int32_t i = 0; i < count; i++) z[i] = activate(act, z[i]);
}

// The epilogues of args.h, each for one row of a tile, whose sums are in `z`.

// Adds the bias of `count` columns from `col` on.
static inline void add_bias(const gemm_output *out, const tile *t, int32_t col, int32_t count,
                            float *z) {
  if (!out->bias) return;
  float bias[WIDTH];
  load_at(bias, out->bias, out->bias_dtype, (int64_t)t->group * out->n + col, count);
  for (int32_t i = 0; i < count; i++) z[i] += bias[i];
}

VECTORISED static void epilogue_store(gemm_kind kind, const gemm_output *out, const tile *t,
                                      int64_t row, float *z) {
  int64_t at = row * out->pitch + t->col;
  int32_t count = t->cols;
  add_bias(out, t, t->col, count, z);
  if (out->raw) store_at(out->raw, kind.dtype, at, z, count);
  switch (kind.act) {  // a loop each, so that they vectorise
    case GK_ACT_NONE: break;
    case GK_ACT_RELU: activate_all(GK_ACT_RELU, z, count); break;
    case GK_ACT_SIGMOID: activate_all(GK_ACT_SIGMOID, z, count); break;
    case GK_ACT_SILU: activate_all(GK_ACT_SILU, z, count); break;
    case GK_ACT_GELU: activate_all(GK_ACT_GELU, z, count); break;
  }
  store_at(out->data, kind.dtype, at, z, count);
}

VECTORISED static void epilogue_add(gemm_kind kind, const gemm_output *out, const tile *t,
                                    int64_t row, float *z) {
  float *sum = (float *)out->data + row * out->pitch + t->col;
  for (int32_t i = 0; i < t->cols; i++) sum[i] += z[i];
}

VECTORISED static void epilogue_swiglu(gemm_kind kind, const gemm_output *out, const tile *t,
                                       int64_t row, float *z) {
  int32_t col = t->col / 2, count = t->cols / 2;
  float *gate = z, *value = z + count;
  add_bias(out, t, col, count, gate);
  add_bias(out, t, out->n / 2 + col, count, value);
  if (out->raw) {
    store_at(out->raw, kind.dtype, row * out->n + col, gate, count);
    store_at(out->raw, kind.dtype, row * out->n + out->n / 2 + col, value, count);
  }
  WITH_SWIGLU_FORM(kind.swiglu, {
    for (int32_t i = 0; i < count; i++)
      value[i] = swiglu_of(is_plain, kind.swiglu, gate[i], value[i]);
  });
  store_at(out->data, kind.dtype, row * out->pitch + col, value, count);
}

VECTORISED static void epilogue_swiglu_backward(gemm_kind kind, const gemm_output *out,
                                                const tile *t, int64_t row, float *z) {
  float gate[WIDTH], value[WIDTH], scaled[WIDTH], scale = out->scale[row];
  int64_t at = row * out->pitch + t->col;
  int32_t count = t->cols;
  load_at(gate, out->raw, kind.dtype, at, count);
  load_at(value, out->raw, kind.dtype, at + out->n, count);
  WITH_SWIGLU_FORM(kind.swiglu, {
    for (int32_t i = 0; i < count; i++) {
      float result = swiglu_of(is_plain, kind.swiglu, gate[i], value[i]);
      swiglu_gradients(is_plain, kind.swiglu, &gate[i], &value[i], scale * z[i]);
      z[i] *= result;
      scaled[i] = scale * result;
    }
  });
  float *dots = out->dots + row * ceil_div32(out->n, DOT_COLUMNS) + t->col / DOT_COLUMNS;
  for (int32_t first = 0; first < count; first += DOT_COLUMNS) {
    int32_t end = min32(first + DOT_COLUMNS, count);
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int32_t i = first; i < end; i++) dot += z[i];
    dots[first / DOT_COLUMNS] = dot;
  }
  store_at(out->data, kind.dtype, at, gate, count);
  store_at(out->data, kind.dtype, at + out->n, value, count);
  store_at(out->scaled, kind.dtype, row * out->n + t->col, scaled, count);
}

static void run_epilogue(gemm_kind kind, const gemm_output *out, const tile *t, workspace *w) {
  for (int32_t i = 0; i < t->rows; i++) {
    int64_t row = t->row + i;
    switch (kind.epilogue) {
      case EPILOGUE_STORE: epilogue_store(kind, out, t, row, w->sums[i]); break;
      case EPILOGUE_ADD: epilogue_add(kind, out, t, row, w->sums[i]); break;
      case EPILOGUE_SWIGLU: epilogue_swiglu(kind, out, t, row, w->sums[i]); break;
      case EPILOGUE_SWIGLU_BACKWARD: epilogue_swiglu_backward(kind, out, t, row, w->sums[i]); break;
    }
  }
}

typedef struct {
  const cpu_blas *blas;
  const schedule *schedule;
  const gemm_problem *problems;
  const gemm_formats *formats;
} gemm_call;

static void run_slot(const row_worker *worker, int64_t slot) {
  const gemm_call *call = worker->args;
  gemm_kind kind = call->schedule->kind;
  tile t;
  if (!schedule_tile(call->schedule, call->problems, (int32_t)slot, &t)) return;
  const gemm_problem *p = &call->problems[t.problem];
  const gemm_formats *formats = call->formats;
  gk_dtype b_format = dtype_is_quantized(formats->b.format) ? formats->b.format : kind.dtype;
  if (kind.form == FORM_NT && !dtype_is_quantized(formats->a.format) &&
      dots_beat_blas(b_format, t.rows, t.k)) {
    multiply_directly(kind, p, &formats->b, &t, worker->workspace);
  } else {
    multiply_tile(call->blas, kind, p, formats, &t, worker->workspace);
  }
  run_epilogue(kind, &p->out, &t, worker->workspace);
}

static gk_status run(queue *q, const schedule *s, const gemm_problem *problems,
                     const gemm_formats *formats) {
  q->path = "cpu";
  gk_status status = check_slots(q, s);
  if (status != GK_OK || s->slots == 0) return status;
  const cpu_blas *blas = cpu_blas_open(q);
  if (!blas) return GK_ERROR_DEVICE;
  return for_each_tile(q, s->slots, sizeof(workspace), run_slot,
                       &(gemm_call){blas, s, problems, formats});
}

gk_status cpu_grouped_gemm(queue *q, const grouped_gemm_args *args) {
  schedule s = grouped_schedule(args, SHAPE);
  gk_status status = run(q, &s, &args->problem, &args->formats);
  const gemm_output *out = &args->problem.out;
  quantize_args rounding = {args->formats.out, 1, out->data, args->kind.dtype, out->pitch};
  if (args->offsets) rounding.to.rows = args->offsets[args->groups];
  bool rounds = status == GK_OK && dtype_is_quantized(rounding.to.format) && rounding.to.rows > 0;
  return rounds ? cpu_quantize(q, &rounding) : status;
}

gk_status cpu_gemm_list(queue *q, const gemm_list_args *args) {
  int64_t *first_slot = queue_scratch(q, (size_t)args->count * sizeof *first_slot);
  if (!first_slot) return GK_ERROR_MEMORY;
  schedule s = list_schedule(args, SHAPE, first_slot);
  return run(q, &s, args->problems, &(gemm_formats){0});
}
