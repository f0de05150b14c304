// Dense batched GEMM on OpenBLAS: c [m, n] = a [m, k] b [k, n].
//
// Threads take tiles of c, and each tile is a single-threaded SGEMM. The tiling depends on the
// sizes alone, so any number of threads gives the same bits. Where c is too small to keep
// threads busy, K is split too, and the parts are added in order. 16-bit operands are converted to
// f32 in buffers, K_CHUNK steps of K at a time, unless dots.h is faster on them as they lie.
#include "cpu/cpu.h"
#include "cpu/blas.h"
#include "cpu/dots.h"

enum {
  MAX_SIDE = 512,
  ENOUGH_TILES = 16,
  // SGEMM packs the operands of each tile again. Below this sum of sides, that costs more than
  // another thread gains.
  MIN_SIDES = 192,
  MIN_WORK = 1 << 19,    // the multiplications that are worth another thread
  SMALL_RESULT = 4096,   // the most elements of c for which K is split
  SHORTEST_PART = 2048,  // of K
  MOST_PARTS = 64,
  TINY_WORK = 256,  // the multiplications for which a call of SGEMM costs more than they do
  K_CHUNK = 256,    // steps of K that are widened at a time
};

typedef struct {
  int64_t rows, columns;
} extent;

// Part of a matrix, from its first element on.
typedef struct {
  void *data;
  gk_dtype dtype;
  matrix_layout layout;
} float_matrix;

static int64_t tile_count(const matmul_args *args, extent tile) {
  return args->batch.count * ceil_div(args->m, tile.rows) * ceil_div(args->n, tile.columns);
}

static int64_t result_count(const matmul_args *args) {
  return args->batch.count * args->m * args->n;
}

// The side of the fewest equal tiles that are no longer than `most`, in whole vectors.
static int64_t even_side(int64_t size, int64_t most) {
  return min64(size, round_up(ceil_div(size, ceil_div(size, most)), 16));
}

static extent choose_tile(const matmul_args *args) {
  extent tile = {even_side(args->m, MAX_SIDE), even_side(args->n, MAX_SIDE)};
  while (tile_count(args, tile) < ENOUGH_TILES && tile.rows + tile.columns > MIN_SIDES &&
         args->k > MIN_WORK / (tile.rows * tile.columns)) {
    int64_t *longer = tile.rows >= tile.columns ? &tile.rows : &tile.columns;
    *longer = round_up(ceil_div(*longer, 2), 16);
  }
  return tile;
}

static float_matrix submatrix(float_matrix x, int64_t row, int64_t column) {
  int64_t pitch = x.layout.pitch;
  x.data = element_at(x.data, x.dtype,
                      x.layout.transposed ? column * pitch + row : row * pitch + column);
  return x;
}

// A packed f32 copy in `buffer`, in the same order.
static float_matrix widen(float_matrix x, extent size, float *buffer) {
  int64_t lines = x.layout.transposed ? size.columns : size.rows;
  int64_t length = x.layout.transposed ? size.rows : size.columns;
  // Lines with no gap between them, such as the single elements of a vector, are converted at once.
  int64_t run = x.layout.pitch == length ? lines : 1;
  for (int64_t line = 0; line < lines; line += run) {
    load_at(buffer + line * length, x.data, x.dtype, line * x.layout.pitch, run * length);
  }
  return (float_matrix){buffer, GK_F32, {x.layout.transposed, length}};
}

// For a tiny product, and for an outer product, which is bound by writing c.
VECTORISED static void gemm_by_rows(const float_matrix *c, const float_matrix *a,
                                    const float_matrix *b, extent size, int64_t k, bool add) {
  int64_t a_row = a->layout.transposed ? 1 : a->layout.pitch,
          a_step = a->layout.transposed ? a->layout.pitch : 1;
  int64_t b_step = b->layout.transposed ? 1 : b->layout.pitch,
          b_column = b->layout.transposed ? b->layout.pitch : 1;
  const float *left = a->data, *right = b->data;
  for (int64_t i = 0; i < size.rows; i++, left += a_row) {
    float *restrict row = (float *)c->data + i * c->layout.pitch;
    if (k == 1) {
      for (int64_t j = 0; j < size.columns; j++)
        row[j] = (add ? row[j] : 0) + *left * right[j * b_column];
      continue;
    }
    for (int64_t j = 0; j < size.columns; j++) {
      float sum = 0;
      for (int64_t s = 0; s < k; s++) sum += left[s * a_step] * right[s * b_step + j * b_column];
      row[j] = (add ? row[j] : 0) + sum;
    }
  }
}

static void gemm_f32(const cpu_blas *blas, float_matrix c, float_matrix a, float_matrix b,
                     extent size, int64_t k, bool add) {
  if (k == 1 || (k <= 8 && size.rows * size.columns * k <= TINY_WORK)) {
    gemm_by_rows(&c, &a, &b, size, k, add);
    return;
  }
  cpu_sgemm(blas, a.layout.transposed, b.layout.transposed, size.rows, size.columns, k, a.data,
            a.layout.pitch, b.data, b.layout.pitch, add ? 1.0F : 0.0F, c.data, c.layout.pitch);
}

// For the operands, and after them for the sums.
static int64_t operand_floats(extent tile, int64_t k) {
  return max64((tile.rows + tile.columns) * K_CHUNK, DOTS_ROWS * min64(k, DOTS_LONGEST_K));
}

static int64_t buffer_floats(extent tile, int64_t k) {
  return round_up(operand_floats(tile, k) + tile.rows * tile.columns, 64);
}

static void gemm_16_bit(const cpu_blas *blas, float_matrix c, float_matrix a, float_matrix b,
                        extent size, int64_t k, bool add, float *buffer) {
  float *b_buffer = buffer + size.rows * K_CHUNK, *c_buffer = buffer + operand_floats(size, k);
  float_matrix sums =
      add ? widen(c, size, c_buffer) : (float_matrix){c_buffer, GK_F32, {false, size.columns}};
  bool is_direct =
      !a.layout.transposed && b.layout.transposed && dots_beat_blas(a.dtype, size.rows, k);
  if (is_direct) {
    cpu_dots(&(dots_args){sums.data, a.data, b.data, a.dtype, size.rows, size.columns, k,
                          sums.layout.pitch, a.layout.pitch, b.layout.pitch, .add = add},
             buffer);
  }
  for (int64_t first = 0; !is_direct && first < k; first += K_CHUNK) {
    int64_t chunk_k = min64(K_CHUNK, k - first);
    gemm_f32(blas, sums, widen(submatrix(a, 0, first), (extent){size.rows, chunk_k}, buffer),
             widen(submatrix(b, first, 0), (extent){chunk_k, size.columns}, b_buffer), size,
             chunk_k, add || first > 0);
  }
  for (int64_t row = 0; row < size.rows; row++) {
    store_span(submatrix(c, row, 0).data, c.dtype, 1, c_buffer + row * size.columns, size.columns);
  }
}

static float_matrix batch_matrix(const strided *operand, int64_t offset, matrix_layout layout) {
  return (float_matrix){element_at(operand->data, operand->dtype, offset), operand->dtype, layout};
}

typedef struct {
  const cpu_blas *blas;
  const matmul_args *args;
  extent tile;
  int64_t tiles, part_k, parts;
  float *partials;  // [parts, batch, m, n], or NULL if there is one part
} matmul_call;

static void compute_tile(const row_worker *worker, int64_t task) {
  const matmul_call *call = worker->args;
  const matmul_args *args = call->args;
  extent tile = call->tile;
  int64_t part = task / call->tiles, number = task % call->tiles;
  int64_t across = ceil_div(args->n, tile.columns), down = ceil_div(args->m, tile.rows), at[3];
  int64_t row = number / across % down * tile.rows, column = number % across * tile.columns;
  int64_t first = part * call->part_k, k = min64(call->part_k, args->k - first);
  extent size = {min64(tile.rows, args->m - row), min64(tile.columns, args->n - column)};
  const strided *operand = args->batch.operand;
  walk_offsets(&args->batch, number / across / down, 3, at);
  float_matrix c = batch_matrix(&operand[0], at[0], (matrix_layout){false, args->n});
  if (call->partials) {
    c.data = call->partials + part * result_count(args) + at[0];
    c.dtype = GK_F32;
  }
  c = submatrix(c, row, column);
  float_matrix a = submatrix(batch_matrix(&operand[1], at[1], args->a), row, first);
  float_matrix b = submatrix(batch_matrix(&operand[2], at[2], args->b), first, column);
  bool add = (args->add || args->bias) && !call->partials;
  for (int64_t i = 0; add && args->bias && i < size.rows; i++) {
    memcpy(submatrix(c, i, 0).data, element_at(args->bias, c.dtype, column),
           (size_t)(size.columns * dtype_size(c.dtype)));
  }
  if (dtype_is_half(a.dtype)) {
    gemm_16_bit(call->blas, c, a, b, size, k, add, worker->workspace);
  } else {
    gemm_f32(call->blas, c, a, b, size, k, add);
  }
}

static void add_parts(const matmul_call *call) {
  const matmul_args *args = call->args;
  const strided *c = &args->batch.operand[0];
  int64_t count = result_count(args);
  for (int64_t i = 0; i < count; i++) {
    double sum = args->add ? load_float(c->data, c->dtype, i) : 0;
    if (args->bias) sum = load_float(args->bias, c->dtype, i % args->n);
    for (int64_t part = 0; part < call->parts; part++) sum += call->partials[part * count + i];
    store_real(c->data, c->dtype, i, sum);
  }
}

// About as many elements as a step of K costs a tile: those that it reads, and its multiplications.
static int64_t step_cost(extent tile) {
  return (tile.rows + tile.columns + tile.rows * tile.columns / 8) / 4 + 1;
}

static int64_t part_length(const matmul_args *args, extent tile) {
  if (result_count(args) > SMALL_RESULT || tile_count(args, tile) >= ENOUGH_TILES) return args->k;
  int64_t shortest = max64(SHORTEST_PART, PARALLEL_ELEMENTS / step_cost(tile));
  return round_up(max64(shortest, ceil_div(args->k, MOST_PARTS)), K_CHUNK);
}

gk_status cpu_matmul(queue *q, const matmul_args *args) {
  matmul_call call = {cpu_blas_open(q), args, choose_tile(args)};
  if (!call.blas) return GK_ERROR_DEVICE;
  call.tiles = tile_count(args, call.tile);
  call.part_k = min64(args->k, part_length(args, call.tile));
  call.parts = ceil_div(args->k, call.part_k);
  if (call.parts > 1) {
    call.partials = queue_scratch(q, (size_t)(call.parts * result_count(args)) * sizeof(float));
    if (!call.partials) return GK_ERROR_MEMORY;
  }
  int64_t floats =
      dtype_is_half(args->batch.operand[1].dtype) ? buffer_floats(call.tile, call.part_k) : 0;
  int64_t cost =
      call.tile.rows * call.tile.columns + min64(call.part_k, MIN_WORK) * step_cost(call.tile);
  gk_status status = for_each_row(q, call.tiles * call.parts, cost, (size_t)floats * sizeof(float),
                                  compute_tile, &call);
  if (status == GK_OK && call.partials) add_parts(&call);
  return status;
}
