// Quantising and dequantising on the CPU. To quantise, a task takes a panel of 512 columns from a
// row of blocks, which has 16 bytes of scales. It reads the panel twice: for each block's largest
// magnitude, and then for the codes. To dequantise, a task takes a row.
#include "cpu/cpu.h"
#include "cpu/codes.h"

// ---- Quantising ----

#define PANEL_WORDS 4
#define PANEL (PANEL_WORDS * SCALE_COLUMNS)
#define MOST_BLOCKS (PANEL / MX_BLOCK)

typedef struct {
  int64_t matrix;
  int32_t row, first, cols;
  int blocks;
} panel;

static int block_cols(gk_dtype format) {
  return format == GK_MXFP4 ? MX_BLOCK : FP8_BLOCK;
}

static panel find_panel(const quantized *q, int64_t task) {
  int64_t across = ceil_div(q->cols, PANEL), band = task / across;
  int32_t bands = scale_rows(q->format, q->rows);
  panel p = {band / bands, (int32_t)(band % bands) << block_shift(q->format),
             (int32_t)(task % across) * PANEL};
  p.cols = (int32_t)min64(PANEL, q->cols - p.first);
  p.blocks = (int)ceil_div(p.cols, block_cols(q->format));
  return p;
}

static inline void raise_blocks(uint32_t *restrict largest, const float *restrict x, int blocks,
                                int width) {
  for (int b = 0; b < blocks; b++, x += width) {
    uint32_t most = largest[b];
    for (int i = 0; i < width; i++)
      most = magnitude_bits(x[i]) > most ? magnitude_bits(x[i]) : most;
    largest[b] = most;
  }
}

VECTORISED FLATTENED static void raise_largest(uint32_t *largest, const float *x, int blocks,
                                               gk_dtype format) {
  if (format == GK_MXFP4) {
    raise_blocks(largest, x, blocks, MX_BLOCK);
  } else {
    raise_blocks(largest, x, blocks, FP8_BLOCK);
  }
}

VECTORISED FLATTENED static void encode_e4m3_panel(uint8_t *restrict codes, const float *restrict x,
                                                   const float *restrict factors, int cols) {
  for (int b = 0; b * FP8_BLOCK < cols; b++, x += FP8_BLOCK, codes += FP8_BLOCK) {
    int64_t count = min64(FP8_BLOCK, cols - b * FP8_BLOCK);
    for (int64_t i = 0; i < count; i++) codes[i] = (uint8_t)float_to_e4m3(x[i] * factors[b]);
  }
}

VECTORISED FLATTENED static void encode_e2m1_panel(uint32_t *restrict words,
                                                   const float *restrict x,
                                                   const float *restrict factors, int cols) {
  uint8_t codes[PANEL];
  for (int64_t b = 0; b < cols / MX_BLOCK; b++, x += MX_BLOCK) {
    uint8_t *block = codes + b * MX_BLOCK;
    for (int i = 0; i < MX_BLOCK; i++) block[i] = (uint8_t)float_to_e2m1(x[i] * factors[b]);
  }
  for (int64_t w = 0; w < cols / 8; w++) {
    uint64_t eight;
    memcpy(&eight, codes + 8 * w, sizeof eight);
    eight = (eight | eight >> 4) & 0x00FF00FF00FF00FF;
    eight = (eight | eight >> 8) & 0x0000FFFF0000FFFF;
    words[w] = reorder_e2m1((uint32_t)(eight | eight >> 16));
  }
}

// A row of the panel as f32, with zeros up to the end of its last block.
static void load_panel_row(float *to, const quantize_args *args, panel p, int32_t row) {
  int64_t source = args->gather ? args->gather[row] : p.matrix * args->to.rows + row;
  load_at(to, args->x, args->dtype, source * args->pitch + p.first, p.cols);
  for (int i = p.cols; i < p.blocks * block_cols(args->to.format); i++) to[i] = 0;
}

// Writes the panel's scales, and gives their reciprocals.
static void choose_scales(const quantized *q, panel p, const uint32_t *largest, float *factors) {
  uint32_t words[PANEL_WORDS] = {0};
  for (int b = 0; b < p.blocks; b++) {
    if (q->format == GK_MXFP4) {
      words[b / 4] |= mx_scale(largest[b]) << b % 4 * 8;
      factors[b] = 1 / e8m0_to_float(mx_scale(largest[b]));
    } else {
      words[b] = float_bits(fp8_scale(largest[b]));
      factors[b] = 1 / bits_float(words[b]);
    }
  }
  memcpy(scales_of_row(q, p.matrix, p.row) + p.first / SCALE_COLUMNS, words, sizeof words);
}

static void quantize_panel(const row_worker *worker, int64_t task) {
  const quantize_args *args = worker->args;
  const quantized *q = &args->to;
  panel p = find_panel(q, task);
  int32_t end = (int32_t)min64(q->rows, p.row + (1 << block_shift(q->format)));
  float x[PANEL], factors[MOST_BLOCKS] = {0};
  uint32_t largest[MOST_BLOCKS] = {0};
  int32_t back = end;
  do {  // from the last row, which leaves the first in x
    load_panel_row(x, args, p, --back);
    raise_largest(largest, x, p.blocks, q->format);
  } while (back > p.row);
  choose_scales(q, p, largest, factors);
  for (int32_t row = p.row; row < end; row++) {
    if (row > p.row) load_panel_row(x, args, p, row);
    uint8_t *codes = codes_of_row(q, p.matrix, row) + code_pitch(q->format, p.first);
    if (q->format == GK_MXFP4) {
      encode_e2m1_panel((uint32_t *)codes, x, factors, p.cols);
    } else {
      encode_e4m3_panel(codes, x, factors, p.cols);
      memset(codes + p.cols, 0, (size_t)(code_pitch(q->format, p.cols) - p.cols));
    }
  }
}

gk_status cpu_quantize(queue *q, const quantize_args *args) {
  const quantized *to = &args->to;
  int64_t tasks = args->matrices * scale_rows(to->format, to->rows) * ceil_div(to->cols, PANEL);
  int64_t length = args->matrices * to->rows * to->cols / tasks;
  return for_each_row(q, tasks, length, 0, quantize_panel, args);
}

// ---- Dequantising ----

static void dequantize_row(const row_worker *worker, int64_t row) {
  const dequantize_args *args = worker->args;
  int64_t cols = args->from.cols;
  for (int64_t col = 0; col < cols; col += SPAN) {
    int64_t count = min64(SPAN, cols - col), at = row * cols + col;
    float buffer[SPAN], *y = args->dtype == GK_F32 ? (float *)args->y + at : buffer;
    load_quantized_span(y, &args->from, row, col, count);
    if (y == buffer) store_at(args->y, args->dtype, at, y, count);
  }
}

gk_status cpu_dequantize(queue *q, const dequantize_args *args) {
  return for_each_row(q, args->matrices * args->from.rows, args->from.cols, 0, dequantize_row,
                      args);
}

// ---- Reordering ----

VECTORISED static void reorder_words(task_range r) {
  uint32_t *words = ((const reorder_codes_args *)r.args)->words;
  FOR_RANGE (i, r) words[i] = reorder_e2m1(words[i]);
}

gk_status cpu_reorder_codes(queue *q, const reorder_codes_args *args) {
  parallel_for(q, args->count, args->count, reorder_words, args);
  return GK_OK;
}
