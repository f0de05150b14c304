// The ops of gk.sparse that work along rows, and gather and scatter.
#include "bind/runtime/sparse.h"

enum { ADD, SUB, MUL, DIV };
enum { ROW_SUM, ROW_MAX, SUM };

static int softmax(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s");
  int option = arg_options(c, 2, NAMES("scale"));
  double scale = OR_DEFAULT(arg_number, c, option, "scale", 1);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_softmax(c->cx, s, scale, y, saved));
  return c->results;
}

static int reduce(call *c) {
  static __typeof__(gk_sparse_sum) *const OPS[] = {gk_sparse_row_sum, gk_sparse_row_max,
                                                   gk_sparse_sum};
  const gk_sparse *s = arg_sparse(c, 1, "s");
  arg_end(c, 1);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, OPS[c->variant](c->cx, s, y, saved));
  return c->results;
}

static int by_row(call *c) {
  static __typeof__(gk_sparse_row_add) *const OPS[] = {gk_sparse_row_add, gk_sparse_row_sub,
                                                       gk_sparse_row_mul, gk_sparse_row_div};
  const gk_sparse *s = arg_sparse(c, 1, "s");
  const gk_tensor *v = arg_tensor(c, 2, "v");
  arg_end(c, 2);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, OPS[c->variant](c->cx, s, v, y, saved));
  return c->results;
}

static int broadcast_add(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *y = arg_tensor(c, 2, "y");
  const gk_layout *layout = arg_layout(c, 3, "layout");
  arg_end(c, 3);
  gk_sparse **out = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, (c->variant == ADD ? gk_sparse_broadcast_add : gk_sparse_broadcast_sub)(
              c->cx, x, y, layout, out, saved));
  return c->results;
}

// Reads `axis, index` or `{batch =, row =, col =}` from argument 2 on. Returns the next argument.
// A caller that reads further arguments has padded them.
static int arg_indices(call *c, const gk_sparse *index[3]) {
  if (lua_istable(c->L, 2)) {
    const char *const *keys = NAMES("batch", "row", "col");
    int first = arg_fields(c, 2, keys);
    for (int i = 0; i < 3; i++) index[i] = arg_optional_sparse(c, first + i, keys[i]);
    return 3;
  }
  if (lua_type(c->L, 2) != LUA_TNUMBER) {
    raise_argument(c, 2, "axis", "an integer or a table of indices");
  }
  int64_t axis = arg_integer(c, 2, "axis");
  if (axis == 0 || axis < -3 || axis > 3) raise_argument(c, 2, "axis", "in 1 .. 3 or -3 .. -1");
  index[axis > 0 ? axis - 1 : axis + 3] = arg_sparse(c, 3, "index");
  return 4;
}

static int gather(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s"), *index[3] = {0};
  arg_end(c, arg_indices(c, index) - 1);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_gather(c->cx, s, index, y, saved));
  return c->results;
}

static gk_scatter_reduction arg_reduction(call *c, int index, const char *name) {
  return (gk_scatter_reduction)arg_choice(c, index, name, NAMES("sum", "none"));
}

static int scatter(call *c) {
  const gk_sparse *s = arg_sparse(c, 1, "s"), *index[3] = {0};
  pad_arguments(c, 5);
  int next = arg_indices(c, index);
  const gk_layout *layout = arg_layout(c, next, "layout");
  int option = arg_options(c, next + 1, NAMES("reduce"));
  gk_scatter_reduction reduction = OR_DEFAULT(arg_reduction, c, option, "reduce", GK_SCATTER_SUM);
  gk_sparse **y = push_sparse(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_sparse_scatter(c->cx, s, index, layout, reduction, y, saved));
  return c->results;
}

void open_sparse_rows(const tables *t) {
  static const binding ops[] = {
      {"sparse.softmax", softmax},
      {"sparse.sum", reduce, SUM},
      {"sparse.row_sum", reduce, ROW_SUM},
      {"sparse.row_max", reduce, ROW_MAX},
      {"sparse.row_add", by_row, ADD},
      {"sparse.row_sub", by_row, SUB},
      {"sparse.row_mul", by_row, MUL},
      {"sparse.row_div", by_row, DIV},
      {"sparse.gather", gather},
      {"sparse.scatter", scatter},
      {0},
  };
  static const binding from_vectors[] = {
      {"sparse.broadcast_add", broadcast_add, ADD},
      {"sparse.broadcast_sub", broadcast_add, SUB},
      {0},
  };
  add_sparse_ops(t, ops);
  add_sparse_methods(t, ops);
  add_sparse_ops(t, from_vectors);
}
