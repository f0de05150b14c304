// Quantised tensors from C: their bytes in memory, destinations, and the calls that refuse them.
#include "common/quantized.h"
#include "support.h"

static const gk_dtype FORMATS[] = {GK_FP8, GK_FP8_ROWS, GK_MXFP4};
#define EACH_FORMAT(f) for (const gk_dtype *f = FORMATS; f < FORMATS + 3; f++)

enum { MATRICES = 2, ROWS = 130 };

// Edge blocks and padding, as far as the format has them.
static gk_shape shape_for(gk_dtype format) {
  return SHAPE(MATRICES, ROWS, format == GK_MXFP4 ? 672 : 667);
}

static gk_tensor *new_quantized(gk_context *cx, gk_device device, gk_dtype format) {
  gk_tensor *w = NULL, *q = NULL;
  OK(gk_randn(cx, device, GK_BF16, shape_for(format), &w));
  OK(gk_quantize(cx, w, format, &q));
  gk_tensor_release(w);
  return q;
}

static void assert_same_bytes(gk_context *cx, const gk_tensor *a, const gk_tensor *b) {
  gk_tensor *x, *y;
  OK(gk_to(cx, a, CPU, gk_tensor_dtype(a), &x));
  OK(gk_to(cx, b, CPU, gk_tensor_dtype(a), &y));
  assert_int_equal(gk_tensor_nbytes(x), gk_tensor_nbytes(y));
  assert_memory_equal(gk_tensor_data(x), gk_tensor_data(y), gk_tensor_nbytes(x));
  RELEASE(x, y);
}

static void assert_zeros(const uint8_t *row, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; i++) assert_int_equal(row[i], 0);
}

// The kernels of the products read a tensor on the CPU through these places.
static void check_memory(gk_context *cx, const gk_tensor *t) {
  gk_dtype format = gk_tensor_dtype(t);
  int32_t cols = (int32_t)gk_tensor_shape(t)->size[2];
  quantized q = {gk_tensor_data(t), NULL, format, ROWS, cols};
  q.scales = (uint32_t *)codes_of_row(&q, MATRICES, 0);
  assert_ptr_equal(scales_of_row(&q, MATRICES, 0), q.codes + gk_tensor_nbytes(t));
  gk_tensor *w = NULL;
  OK(gk_dequantize(cx, t, GK_F32, &w));
  const float *values = gk_tensor_data(w);
  int64_t scale_bytes = format == GK_MXFP4 ? cols / MX_BLOCK : 4 * ceil_div(cols, FP8_BLOCK);
  for (int i = 0; i < MATRICES * ROWS; i++) {
    int matrix = i / ROWS, row = i % ROWS;
    for (int col = 0; col < cols; col++) {
      assert_int_equal(float_bits(*values++), float_bits(quantized_element(&q, matrix, row, col)));
    }
    assert_zeros(codes_of_row(&q, matrix, row), cols * code_bits(format) / 8,
                 code_pitch(format, cols));
    assert_zeros((const uint8_t *)scales_of_row(&q, matrix, row), scale_bytes,
                 4 * scale_pitch(cols));
  }
  gk_tensor_release(w);
}

static void memory_has_the_definition_and_zeros(gk_context *cx, gk_device device) {
  EACH_FORMAT(format) {
    gk_tensor *q = new_quantized(cx, device, *format), *on_cpu, *nans = NULL, *codes = NULL,
              *scales = NULL, *again = NULL;
    OK(gk_to(cx, q, CPU, *format, &on_cpu));
    check_memory(cx, on_cpu);
    gk_tensor_release(on_cpu);
    OK(gk_quantized_parts(cx, q, &codes, &scales));
    OK(gk_quantized_new(cx, codes, scales, *format, &again));
    assert_same_bytes(cx, q, again);

    // A scale that is NaN must not reach the padding.
    OK(gk_empty(cx, device, GK_F16, shape_for(*format), &nans));
    OK(gk_fill(cx, nans, gk_real(NAN)));
    OK(gk_quantize(cx, nans, *format, &q));
    OK(gk_quantized_parts(cx, q, &codes, &scales));
    OK(gk_quantized_new(cx, codes, scales, *format, &again));
    assert_same_bytes(cx, q, again);
    RELEASE(q, nans, codes, scales, again);
  }
}

static void memory_on_the_cpu(void **state) {
  memory_has_the_definition_and_zeros(*state, CPU);
}

static void memory_on_a_gpu(void **state) {
  need_gpu(*state);
  memory_has_the_definition_and_zeros(*state, (gk_device){GK_CUDA, 0});
}

// Fresh memory may hold anything.
static void padding_is_written_into_a_destination(void **state) {
  gk_context *cx = *state;
  EACH_FORMAT(format) {
    gk_tensor *q = new_quantized(cx, CPU, *format), *w = NULL, *codes = NULL, *scales = NULL;
    OK(gk_dequantize(cx, q, GK_F32, &w));
    OK(gk_quantized_parts(cx, q, &codes, &scales));
    memset(gk_tensor_data(q), 0xFF, gk_tensor_nbytes(q));
    OK(gk_quantized_new(cx, codes, scales, *format, &q));
    check_memory(cx, q);
    memset(gk_tensor_data(q), 0xFF, gk_tensor_nbytes(q));
    OK(gk_quantize(cx, w, *format, &q));
    check_memory(cx, q);
    RELEASE(q, w, codes, scales);
  }
}

static void destinations_may_be_views(void **state) {
  gk_context *cx = *state;
  gk_tensor *q = new_quantized(cx, CPU, GK_MXFP4), *codes = NULL, *scales = NULL, *w = NULL;
  OK(gk_quantized_parts(cx, q, &codes, &scales));
  OK(gk_dequantize(cx, q, GK_F16, &w));
  gk_tensor *room, *shifted, *odd, *columns, *rows, *packed;
  OK(gk_empty(cx, CPU, GK_U8, SHAPE(gk_tensor_numel(codes) + 1), &room));
  OK(gk_narrow(cx, room, 0, 1, gk_tensor_numel(codes), &shifted));
  OK(gk_reshape(cx, shifted, *gk_tensor_shape(codes), &odd));
  OK(gk_quantized_parts(cx, q, &odd, &scales));
  assert_same_bytes(cx, odd, codes);
  OK(gk_empty(cx, CPU, GK_F16, SHAPE(MATRICES, 672, ROWS), &columns));
  OK(gk_transpose(cx, columns, 1, 2, &rows));
  OK(gk_dequantize(cx, q, GK_F16, &rows));
  OK(gk_contiguous(cx, rows, &packed));
  assert_same_bytes(cx, packed, w);

  gk_tensor *same = q, *before = NULL;
  OK(gk_cast(cx, q, GK_MXFP4, &before, NULL));
  OK(gk_cast(cx, q, GK_MXFP4, &same, NULL));
  assert_ptr_equal(same, q);
  assert_same_bytes(cx, q, before);
  FAILS(gk_quantize(cx, w, GK_FP8, &q), GK_ERROR_ARGUMENT, "q must be fp8, got mxfp4");
  FAILS(gk_quantize(cx, w, GK_FP8, &w), GK_ERROR_ARGUMENT, "q must be fp8, got f16");
  FAILS(gk_quantize(cx, w, GK_F16, &q), GK_ERROR_ARGUMENT, "format must be fp8, fp8_rows or mxfp4");
  FAILS(gk_dequantize(cx, before, GK_F16, &q), GK_ERROR_ARGUMENT, "w is quantised (mxfp4)");
  FAILS(gk_quantized_parts(cx, q, &codes, NULL), GK_ERROR_ARGUMENT, "scales has nowhere to go");
  FAILS(gk_quantized_new(cx, NULL, scales, GK_MXFP4, &q), GK_ERROR_ARGUMENT, "codes is missing");
  RELEASE(q, codes, scales, w, room, shifted, odd, columns, rows, packed, before);
}

static void a_format_is_no_dtype_for_other_calls(void **state) {
  gk_context *cx = *state;
  EACH_FORMAT(format) {
    const char *name = gk_dtype_name(*format);
    assert_true(gk_dtype_is_quantized(*format) && gk_dtype_size(*format) == 0);
    gk_shape shape = SHAPE(1, 32);
    gk_tensor *ids = NULL, *t = NULL;
    OK(gk_arange(cx, CPU, GK_I64, 2, &ids));
    FAILS(gk_empty(cx, CPU, *format, shape, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_rand(cx, CPU, *format, shape, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_randn(cx, CPU, *format, shape, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_randint(cx, CPU, *format, 2, shape, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_randperm(cx, CPU, *format, 2, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_arange(cx, CPU, *format, 2, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_arange_from(cx, CPU, *format, gk_integer(0), gk_integer(2), gk_integer(1), &t),
          GK_ERROR_ARGUMENT, name);
    FAILS(gk_linspace(cx, CPU, *format, 0, 1, 2, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_eye(cx, CPU, *format, 32, 32, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_one_hot(cx, ids, 32, *format, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_unpack_codes(cx, ids, 32, *format, &t), GK_ERROR_ARGUMENT, name);
    FAILS(gk_cast(cx, ids, *format, &t, NULL), GK_ERROR_ARGUMENT, "use quantize");
    gk_buffer lent = {.data = &shape, .dtype = *format, .device = CPU, .shape = shape};
    FAILS(gk_tensor_from_buffer(cx, &lent, &t), GK_ERROR_ARGUMENT, name);
    assert_null(t);
    gk_tensor_release(ids);
  }
  assert_false(gk_dtype_is_quantized(GK_U8));
  assert_null(gk_dtype_name(GK_MXFP4 + 1));
}

static void its_bytes_do_not_leave(void **state) {
  gk_context *cx = *state;
  gk_tensor *q = new_quantized(cx, CPU, GK_FP8), *t = NULL;
  struct DLManagedTensor *managed;
  size_t bytes = gk_tensor_nbytes(q);
  const char *why = "is quantised (fp8): dequantize it first";
  FAILS(gk_tensor_read(cx, q, gk_tensor_data(q), bytes), GK_ERROR_ARGUMENT, why);
  FAILS(gk_tensor_write(cx, q, gk_tensor_data(q), bytes), GK_ERROR_ARGUMENT, why);
  FAILS(gk_tensor_to_dlpack(cx, q, &managed), GK_ERROR_ARGUMENT, why);
  FAILS(gk_fill(cx, q, gk_integer(0)), GK_ERROR_ARGUMENT, why);
  FAILS(gk_select(cx, q, 0, 0, &t), GK_ERROR_ARGUMENT, why);
  gk_tensor_release(q);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CONTEXT_TEST(memory_on_the_cpu),
      CONTEXT_TEST(memory_on_a_gpu),
      CONTEXT_TEST(padding_is_written_into_a_destination),
      CONTEXT_TEST(destinations_may_be_views),
      CONTEXT_TEST(a_format_is_no_dtype_for_other_calls),
      CONTEXT_TEST(its_bytes_do_not_leave),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
