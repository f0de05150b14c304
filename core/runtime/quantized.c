// Where the codes and the scales of a quantised tensor lie in its storage.
#include "runtime/quantized.h"

static int64_t code_bytes(gk_dtype format, gk_shape shape) {
  return shape_product(shape, 0, shape.rank - 1) * code_pitch(format, shape_last(shape));
}

static int64_t scale_row_bytes(gk_shape shape) {
  return scale_pitch(shape_last(shape)) * (int64_t)sizeof(uint32_t);
}

gk_shape codes_shape(gk_dtype format, gk_shape shape) {
  if (format != GK_MXFP4) return shape;
  shape.size[shape.rank - 1] /= MX_BLOCK;
  shape.size[shape.rank++] = MX_BLOCK / 2;
  return shape;
}

gk_shape scales_shape(gk_dtype format, gk_shape shape) {
  int64_t *rows = &shape.size[shape.rank - 2], *cols = &shape.size[shape.rank - 1];
  *rows = scale_rows(format, (int32_t)*rows);
  *cols = ceil_div(*cols, format == GK_MXFP4 ? MX_BLOCK : FP8_BLOCK);
  return shape;
}

size_t quantized_bytes(gk_dtype format, gk_shape shape) {
  int64_t rows = shape_product(scales_shape(format, shape), 0, shape.rank - 1);
  return (size_t)(code_bytes(format, shape) + rows * scale_row_bytes(shape));
}

quantized tensor_quantized(const gk_tensor *t) {
  if (!t || !dtype_is_quantized(t->dtype)) return (quantized){0};
  uint8_t *codes = t->data;
  return (quantized){codes, (uint32_t *)(codes + code_bytes(t->dtype, t->shape)), t->dtype,
                     (int32_t)t->shape.size[t->shape.rank - 2], (int32_t)shape_last(t->shape)};
}

static const char *shape_lack(gk_dtype format, gk_shape shape) {
  if (shape.rank < 2) return "be [..., out, in]";
  if (max64(shape.size[shape.rank - 2], shape_last(shape)) > 1 << 30) {
    return "have at most 2^30 rows and columns";
  }
  if (format != GK_MXFP4) return NULL;
  if (shape.rank == GK_MAX_AXES) return "have at most 7 axes for mxfp4";  // its codes have one more
  return shape_last(shape) % MX_BLOCK ? "have a multiple of 32 columns for mxfp4" : NULL;
}

const char *shape_from_codes(gk_dtype format, gk_shape codes, gk_shape *shape) {
  *shape = codes;
  if (format == GK_MXFP4) {
    if (codes.rank < 3 || shape_last(codes) != MX_BLOCK / 2) return "be [..., out, in / 32, 16]";
    shape->size[--shape->rank - 1] *= MX_BLOCK;
  }
  return shape_is_valid(*shape) ? shape_lack(format, *shape) : "stand for fewer elements";
}

bool op_quantized_shape(op_frame *op, const char *name, gk_dtype format, gk_shape shape) {
  const char *lack = shape_lack(format, shape);
  return OP_REQUIRE(op, !lack, "%s must %s, got shape %s", name, lack, SHAPE_TEXT(shape));
}

bool op_plain(op_frame *op, const char *name, const gk_tensor *t) {
  return OP_REQUIRE(op, !dtype_is_quantized(t->dtype), "%s is quantised (%s): dequantize it first",
                    name, gk_dtype_name(t->dtype));
}

bool op_same_format(op_frame *op, gk_dtype dtype, const gk_tensor *t) {
  return OP_REQUIRE(op, dtype == t->dtype || !((TYPE(dtype) | TYPE(t->dtype)) & QUANTIZED_TYPES),
                    "cannot convert %s to %s: use %s", gk_dtype_name(t->dtype),
                    gk_dtype_name(dtype),
                    !dtype_is_quantized(t->dtype) ? "quantize to make a quantised tensor"
                    : dtype_is_quantized(dtype) ? "dequantize on a quantised tensor, then quantize"
                                                : "dequantize on a quantised tensor");
}

// A plain view from `offset` bytes on, in which a step along axis `row_axis` is `pitch` bytes.
static gk_tensor *part_of(op_frame *op, const gk_tensor *t, int64_t offset, gk_dtype dtype,
                          gk_shape shape, int row_axis, int64_t pitch) {
  gk_tensor layout = {
      .storage = t->storage, .data = (char *)t->data + offset, .dtype = dtype, .shape = shape};
  tensor_set_contiguous_strides(&layout);
  int64_t stride = pitch / dtype_size(dtype);
  for (int axis = row_axis; axis >= 0; stride *= shape.size[axis--]) layout.stride[axis] = stride;
  return op_view(op, &layout, 0, shape, layout.stride);
}

gk_tensor *op_words(op_frame *op, const gk_tensor *t) {
  if (!op_ok(op) || !t) return NULL;
  if (!dtype_is_quantized(t->dtype)) return (gk_tensor *)t;
  return part_of(op, t, 0, GK_I32, SHAPE((int64_t)(tensor_bytes(t) / sizeof(int32_t))), -1, 0);
}

gk_tensor *op_codes(op_frame *op, const gk_tensor *t) {
  if (!op_ok(op)) return NULL;
  return part_of(op, t, 0, GK_U8, codes_shape(t->dtype, t->shape), t->shape.rank - 2,
                 code_pitch(t->dtype, shape_last(t->shape)));
}

gk_tensor *op_scales(op_frame *op, const gk_tensor *t) {
  if (!op_ok(op)) return NULL;
  return part_of(op, t, code_bytes(t->dtype, t->shape), t->dtype == GK_MXFP4 ? GK_U8 : GK_F32,
                 scales_shape(t->dtype, t->shape), t->shape.rank - 2, scale_row_bytes(t->shape));
}

bool op_clear_padding(op_frame *op, gk_tensor *t) {
  if (!op_ok(op)) return false;
  int64_t codes = code_bytes(t->dtype, t->shape);
  int64_t first = shape_numel(codes_shape(t->dtype, t->shape)) < codes ? 0 : codes;
  gk_shape rest = SHAPE((int64_t)tensor_bytes(t) - first);
  return op_fill(op, part_of(op, t, first, GK_U8, rest, -1, 0), gk_integer(0));
}

bool op_reorder_codes(op_frame *op, gk_tensor *codes) {
  if (!op_ok(op) || gk_tensor_numel(codes) == 0) return op_ok(op);
  return OP_RUN(op, reorder_codes, codes->data, gk_tensor_numel(codes) / (int64_t)sizeof(uint32_t));
}
