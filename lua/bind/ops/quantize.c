// Making quantised tensors, and taking them apart.
#include "bind/bind.h"

static int quantize(call *c) {
  const gk_tensor *w = arg_tensor(c, 1, "w");
  gk_dtype format = arg_quantized_dtype(c, 2, "format");
  arg_end(c, 2);
  gk_tensor **q = push_tensor(c);
  CORE(c, gk_quantize(c->cx, w, format, q));
  return c->results;
}

static int dequantize(call *c) {
  const gk_tensor *q = arg_tensor(c, 1, "q");
  int options = arg_options(c, 2, NAMES("dtype"));
  gk_dtype dtype = OR_DEFAULT(arg_dtype, c, options, "dtype", GK_F32);
  gk_tensor **w = push_tensor(c);
  CORE(c, gk_dequantize(c->cx, q, dtype, w));
  return c->results;
}

static int from_parts(call *c) {
  const gk_tensor *codes = arg_tensor(c, 1, "codes"), *scales = arg_tensor(c, 2, "scales");
  gk_dtype format = arg_quantized_dtype(c, 3, "format");
  arg_end(c, 3);
  gk_tensor **q = push_tensor(c);
  CORE(c, gk_quantized_new(c->cx, codes, scales, format, q));
  return c->results;
}

static int parts(call *c) {
  const gk_tensor *q = arg_tensor(c, 1, "self");
  arg_end(c, 1);
  gk_tensor **codes = push_tensor(c), **scales = push_tensor(c);
  CORE(c, gk_quantized_parts(c->cx, q, codes, scales));
  return c->results;
}

static int is_quantized(call *c) {
  arg_end(c, 1);
  lua_pushboolean(c->L, gk_dtype_is_quantized(gk_tensor_dtype(arg_tensor(c, 1, "self"))));
  return 1;
}

void open_quantize(const tables *t) {
  static const binding functions[] = {
      {"quantize", quantize},
      {"dequantize", dequantize},
      {"quantized", from_parts},
      {0},
  };
  static const binding methods[] = {{"parts", parts}, {"is_quantized", is_quantized}, {0}};
  add_functions(t->L, t->module, functions);
  add_functions(t->L, t->methods, methods);
}
