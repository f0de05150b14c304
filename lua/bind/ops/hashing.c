// The hashing loss, and binary codes.
#include "bind/bind.h"

static int gather_lse(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  gk_device device = gk_tensor_device(x);
  const gk_tensor *codes = arg_integers(c, 2, "codes", device);
  const gk_tensor *x_labels = arg_integers(c, 3, "x_labels", device);
  const gk_tensor *code_labels = arg_integers(c, 4, "code_labels", device);
  int options = arg_options(c, 5, NAMES("scale", "use_count", "label_sets"));
  double scale = OR_DEFAULT(arg_number, c, options, "scale", 1);
  bool use_count = OR_DEFAULT(arg_boolean, c, options + 1, "use_count", true);
  gk_gather_lse_options more = {OR_DEFAULT(arg_boolean, c, options + 2, "label_sets", false)};
  gk_tensor **loss = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_gather_lse_with(c->cx, x, codes, x_labels, code_labels, scale, use_count, &more, loss,
                             saved));
  return c->results;
}

static int pack_codes(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x");
  arg_end(c, 1);
  gk_tensor **codes = push_tensor(c);
  CORE(c, gk_pack_codes(c->cx, x, codes));
  return c->results;
}

static int unpack_codes(call *c) {
  const gk_tensor *codes = arg_integers(c, 1, "codes", default_device(c));
  int64_t bits = arg_integer(c, 2, "bits");
  int options = arg_options(c, 3, NAMES("dtype"));
  gk_dtype dtype = OR_DEFAULT(arg_dtype, c, options, "dtype", GK_F32);
  gk_tensor **x = push_tensor(c);
  CORE(c, gk_unpack_codes(c->cx, codes, bits, dtype, x));
  return c->results;
}

static int hamming_topk(call *c) {
  // An array goes where the other argument is.
  int placed = to_handle(c->L, 1, &TENSOR_HANDLE) ? 1 : to_handle(c->L, 2, &TENSOR_HANDLE) ? 2 : 0;
  gk_device device =
      placed ? gk_tensor_device(arg_tensor(c, placed, placed == 1 ? "queries" : "codes"))
             : default_device(c);
  const gk_tensor *queries = arg_integers(c, 1, "queries", device);
  const gk_tensor *codes = arg_integers(c, 2, "codes", device);
  int64_t k = arg_integer(c, 3, "k");
  int options = arg_options(c, 4, NAMES("bits"));
  bool narrow = gk_tensor_dtype(queries) == GK_I32 || gk_tensor_dtype(codes) == GK_I32;
  int64_t bits = OR_DEFAULT(arg_integer, c, options, "bits", narrow ? 32 : 64);
  gk_tensor **distances = push_tensor(c), **indices = push_tensor(c);
  CORE(c, gk_hamming_topk(c->cx, queries, codes, k, bits, distances, indices));
  return c->results;
}

void open_hashing(const tables *t) {
  static const binding ops[] = {{"gather_lse", gather_lse}, {0}};
  static const binding functions[] = {
      {"pack_codes", pack_codes},
      {"unpack_codes", unpack_codes},
      {"hamming_topk", hamming_topk},
      {0},
  };
  add_ops(t->L, t->module, ops);
  add_functions(t->L, t->module, functions);
}
