// Quantised tensors as the pairs that a file holds, and the checks of a pair that a file offers.
#include "io/quantized.h"

void add_pair(op_frame *op, const gk_named_value *item, file_contents *contents) {
  const gk_tensor *q = item->tensor;
  pair_suffixes suffix = suffixes_of(q->dtype);
  contents->tensors[contents->count++] =
      (file_item){op_format(op, "%s%s", item->name, suffix.codes), op_codes(op, q),
                  q->dtype == GK_MXFP4 ? HOLDS_E2M1 : HOLDS_E4M3};
  contents->tensors[contents->count++] =
      (file_item){op_format(op, "%s%s", item->name, suffix.scales), op_scales(op, q)};
}

int stem_length(const char *name, const char *suffix) {
  int length = (int)strlen(name) - (int)strlen(suffix);
  return length >= 0 && strcmp(name + length, suffix) == 0 ? length : -1;
}

static bool has_type(const stored_tensor *t, const char *name) {
  return strcmp(t->type->safetensors, name) == 0;
}

static bool check_types(op_frame *op, const char *path, bool is_mx, const stored_tensor *codes,
                        const stored_tensor *scales) {
  const char *wanted = is_mx ? "U8" : "F8_E4M3";
  bool is_scale = has_type(scales, "F8_E8M0") ||
                  (is_mx ? has_type(scales, "U8")
                         : dtype_is_float(scales->type->dtype) && !scales->type->decode);
  return FILE_REQUIRE(op, path, has_type(codes, wanted),
                      "tensor \"%.200s\" has the scales \"%.200s\", so it must be %s, but is %s",
                      codes->name, scales->name, wanted, codes->type->safetensors) &&
         FILE_REQUIRE(op, path, is_scale, "the scales \"%.200s\" must be %s or F8_E8M0, but are %s",
                      scales->name, is_mx ? "U8" : "F32, F16, BF16", scales->type->safetensors);
}

bool describe_pair(op_frame *op, const char *path, gk_dtype named_as, const stored_tensor *codes,
                   const stored_tensor *scales, loaded_as *out) {
  bool is_mx = named_as == GK_MXFP4;
  if (!check_types(op, path, is_mx, codes, scales)) return false;
  *out = (loaded_as){named_as};
  const char *lack = shape_from_codes(named_as, codes->shape, &out->shape);
  if (lack) {
    return file_fail(op, path, "the codes \"%.200s\" must %s, got shape %s", codes->name, lack,
                     SHAPE_TEXT(codes->shape));
  }
  gk_shape wanted = scales_shape(named_as, out->shape);
  if (shape_equal(scales->shape, wanted)) return true;
  out->dtype = GK_FP8_ROWS;
  return FILE_REQUIRE(op, path,
                      !is_mx && shape_equal(scales->shape, scales_shape(GK_FP8_ROWS, out->shape)),
                      "the scales \"%.200s\" must have shape %s for codes of shape %s, got %s: gk "
                      "reads blocks of %s",
                      scales->name, SHAPE_TEXT(wanted), SHAPE_TEXT(codes->shape),
                      SHAPE_TEXT(scales->shape), is_mx ? "1 by 32" : "128 by 128 or 1 by 128");
}

bool check_unpaired(op_frame *op, const char *path, const stored_tensor *t) {
  pair_suffixes mx = suffixes_of(GK_MXFP4);
  int stem = stem_length(t->name, mx.codes);
  gk_shape shape;
  bool is_mx = stem >= 0 && has_type(t, "U8") && !shape_from_codes(GK_MXFP4, t->shape, &shape);
  bool is_fp8 = strncmp(t->type->safetensors, "F8_", 3) == 0 && !has_type(t, "F8_E8M0");
  return FILE_REQUIRE(op, path, !is_mx && !is_fp8,
                      "tensor \"%.200s\" holds %s codes, but there is no \"%.*s%s\" with their "
                      "scales; without the option quantized it loads unscaled",
                      t->name, is_mx ? "mxfp4" : t->type->safetensors,
                      is_mx && stem < 200 ? stem : 200, t->name,
                      is_mx ? mx.scales : suffixes_of(GK_FP8).scales);
}
