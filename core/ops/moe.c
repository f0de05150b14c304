// The fused expert layer. With T tokens of width D, k choices each and experts of width H:
//
//   logits [T, E] -> ids, weights [T, k] -> sort
//   h [T k, 2 H] = gathered x times up, and s [T k, H] = SwiGLU(h), in one product
//   s times down, and the weighted combine
//
// Of the [T k, ...] tensors only h is saved. With p = gathered dy times down, a weight's gradient
// is the dot product of p and s, so backward has no need of the experts' results.
#include "ops/matmul.h"
#include "ops/products.h"
#include "ops/routing.h"
#include "runtime/saved.h"

enum {
  KEPT_X,
  KEPT_ROUTER,
  KEPT_UP,
  KEPT_DOWN,
  KEPT_LOGITS,
  KEPT_WEIGHTS,
  KEPT_H,
  KEPT_OFFSETS,
  KEPT_BY_SIZE,
  KEPT_ORDER,
  KEPT_INVERSE,
  KEPT_SOURCE,
  KEPT_IDS,
  KEPT_COUNTS,
};
enum { GRAD_X, GRAD_ROUTER, GRAD_UP, GRAD_DOWN };

// `t` as a contiguous [T, D] of this dtype.
static gk_tensor *as_tokens(op_frame *op, const gk_tensor *t, gk_dtype dtype) {
  if (!op_ok(op)) return NULL;
  gk_shape shape = SHAPE(shape_product(t->shape, 0, t->shape.rank - 1), shape_last(t->shape));
  return op_view(op, op_as(op, t, dtype), 0, shape, NULL);
}

static const gk_tensor *transposed(op_frame *op, const gk_tensor *t) {
  if (!op_ok(op)) return NULL;
  return op_view(op, t, 0, SHAPE(t->shape.size[1], t->shape.size[0]),
                 (int64_t[]){t->stride[1], t->stride[0]});
}

// What the product of dy and down leaves, by sorted row.
typedef struct {
  gk_tensor *dh, *weighted, *dweights;  // `weighted` is s times the row's weight
} hidden_gradient;

static hidden_gradient backward_to_hidden(op_frame *op, const gk_tensor *const *kept,
                                          partition groups, matrix dy) {
  const gk_tensor *h = kept[KEPT_H];
  int64_t rows = h->shape.size[0], hidden = h->shape.size[1] / 2;
  gk_tensor *scale = op_temporary(op, GK_F32, SHAPE(rows));
  op_take_rows(op, scale, op_view(op, kept[KEPT_WEIGHTS], 0, SHAPE(rows), NULL), kept[KEPT_ORDER]);

  hidden_gradient g = {op_temporary(op, h->dtype, h->shape),
                       op_temporary(op, h->dtype, SHAPE(rows, hidden)),
                       op_temporary(op, GK_F32, SHAPE(rows, ceil_div(hidden, DOT_COLUMNS)))};
  product p = {dy, op_matrix(op, "down", kept[KEPT_DOWN]), output_of(g.dh)};
  p.out.n = (int32_t)hidden;
  p.out.raw = h->data;
  p.out.scale = data_or_null(scale);
  p.out.scaled = data_or_null(g.weighted);
  p.out.dots = data_or_null(g.dweights);
  op_grouped_product(op, (product_kind){h->dtype, FORM_NN, EPILOGUE_SWIGLU_BACKWARD}, groups, p);
  return g;
}

static const gk_tensor *backward_to_logits(op_frame *op, const backward_call *call,
                                           const gk_tensor *dweights) {
  const gk_moe_options *o = call->params;
  const gk_tensor *const *kept = call->tensor;
  route_gradient g = {.logits = kept[KEPT_LOGITS],
                      .ids = kept[KEPT_IDS],
                      .weights = kept[KEPT_WEIGHTS],
                      .gate = o->gate,
                      .dweights = dweights,
                      .position = kept[KEPT_INVERSE],
                      .counts = kept[KEPT_COUNTS],
                      .balance = (float)o->balance};
  gk_tensor *dlogits = op_temporary(op, kept[KEPT_ROUTER]->dtype, g.logits->shape);
  return op_route_backward(op, &g, dlogits) ? dlogits : NULL;
}

static void backward_to_x(op_frame *op, const gk_tensor *const *kept, partition groups, matrix dh,
                          const gk_tensor *dlogits, gk_tensor *grad) {
  gk_tensor *dx = as_tokens(op, grad, grad->dtype);
  if (!dx) return;
  const gk_tensor *router = kept[KEPT_ROUTER];
  gk_tensor *by_router = router->dtype == dx->dtype ? dx : op_temporary(op, GK_F32, dx->shape);
  op_matmul(op, by_router, dlogits, router, false);
  if (by_router != dx) op_copy(op, dx, by_router);

  gk_tensor *rows = op_temporary(op, dx->dtype, SHAPE(dh.rows, dx->shape.size[1]));
  product p = {dh, op_matrix(op, "up", kept[KEPT_UP]), output_of(rows)};
  op_grouped_product(op, (product_kind){dx->dtype, FORM_NN}, groups, p);
  op_combine(op, dx, rows, kept[KEPT_INVERSE], NULL, dx);
}

static void moe_backward(op_frame *op, const backward_call *call) {
  const gk_tensor *const *kept = call->tensor;
  gk_tensor *const *grad = call->grad;
  const gk_tensor *x = kept[KEPT_X];
  partition groups = {kept[KEPT_OFFSETS], kept[KEPT_BY_SIZE]};
  matrix dy = op_gathered(op, "dy", call->dy[0], kept[KEPT_SOURCE]);
  hidden_gradient hidden = backward_to_hidden(op, kept, groups, dy);
  matrix dh = op_matrix(op, "h", hidden.dh);
  const gk_tensor *dlogits = backward_to_logits(op, call, hidden.dweights);

  if (grad[GRAD_DOWN]) {
    op_weight_gradient(op, x->dtype, groups, dy, op_matrix(op, "h", hidden.weighted),
                       grad[GRAD_DOWN], call->add[GRAD_DOWN]);
  }
  if (grad[GRAD_UP]) {
    op_weight_gradient(op, x->dtype, groups, dh, op_gathered(op, "x", x, kept[KEPT_SOURCE]),
                       grad[GRAD_UP], call->add[GRAD_UP]);
  }
  if (grad[GRAD_ROUTER]) {
    op_matmul(op, grad[GRAD_ROUTER], transposed(op, dlogits),
              as_tokens(op, x, kept[KEPT_ROUTER]->dtype), call->add[GRAD_ROUTER]);
  }
  if (grad[GRAD_X]) backward_to_x(op, kept, groups, dh, dlogits, grad[GRAD_X]);
}

static bool check_layer(op_frame *op, const gk_tensor *x, const gk_tensor *router,
                        const gk_tensor *up, const gk_tensor *down) {
  if (!op_input(op, "x", x, FLOAT_TYPES) ||
      !op_input(op, "router", router, TYPE(GK_F32) | TYPE(x->dtype)) ||
      !op_input(op, "up", up, FLOAT_TYPES) || !op_input(op, "down", down, FLOAT_TYPES) ||
      !op_same_dtype(op, "x", x, "up", up) || !op_same_dtype(op, "x", x, "down", down) ||
      !OP_REQUIRE(op, x->shape.rank >= 1, "x must have at least one axis, got shape []") ||
      !op_rank(op, "router", router, 2) || !op_rank(op, "down", down, 3)) {
    return false;
  }
  int64_t experts = router->shape.size[0], width = shape_last(x->shape);
  int64_t hidden = down->shape.size[2];
  return op_shape(op, "router", router, SHAPE(experts, width)) &&
         op_shape(op, "down", down, SHAPE(experts, width, hidden)) &&
         op_shape(op, "up", up, SHAPE(experts, 2 * hidden, width));
}

typedef struct {
  gk_tensor *logits, *ids, *weights;
  sorted_ids sorted;
} routing;

static bool route_tokens(op_frame *op, const gk_tensor *x, const gk_tensor *router, int64_t top_k,
                         gk_gate gate, routing *r) {
  int64_t tokens = shape_product(x->shape, 0, x->shape.rank - 1), experts = router->shape.size[0];
  if (!OP_REQUIRE(op, tokens <= MAX_PRODUCT_SIZE / top_k,
                  "%" PRId64 " tokens times top_k = %" PRId64 " is more than %d rows", tokens,
                  top_k, MAX_PRODUCT_SIZE)) {
    return false;
  }
  gk_shape choices = x->shape;
  choices.size[choices.rank - 1] = top_k;
  r->logits = op_temporary(op, GK_F32, SHAPE(tokens, experts));
  r->ids = op_temporary(op, GK_I32, choices);
  r->weights = op_temporary(op, GK_F32, choices);
  return op_matmul(op, r->logits, as_tokens(op, x, router->dtype), transposed(op, router), false) &&
         op_route(op, r->logits, gate, r->ids, r->weights) &&
         op_sort(op, "ids", r->ids, experts, top_k, &r->sorted);
}

// Each sorted row's result from its expert. `h` receives the first product, unless it is NULL.
static const gk_tensor *run_experts(op_frame *op, const gk_tensor *x, const gk_tensor *up,
                                    const gk_tensor *down, const sorted_ids *sorted, gk_tensor *h) {
  int64_t rows = sorted->source->shape.size[0];
  gk_tensor *s = op_temporary(op, x->dtype, SHAPE(rows, down->shape.size[2]));
  product first = {op_gathered(op, "x", x, sorted->source), op_matrix(op, "up", up), output_of(s)};
  first.out.n = (int32_t)up->shape.size[1];
  first.out.raw = data_or_null(h);
  op_grouped_product(op, (product_kind){x->dtype, FORM_NT, EPILOGUE_SWIGLU}, sorted->partition,
                     first);

  gk_tensor *results = op_temporary(op, x->dtype, SHAPE(rows, down->shape.size[1]));
  product second = {op_matrix(op, "h", s), op_matrix(op, "down", down), output_of(results)};
  op_grouped_product(op, (product_kind){x->dtype, FORM_NT}, sorted->partition, second);
  return results;
}

static void save_routing(op_frame *op, const routing *r, const gk_tensor *h, int64_t top_k) {
  gk_tensor *loss = op_temporary(op, GK_F32, SCALAR_SHAPE);
  op_balance_loss(op, r->logits, r->sorted.sizes, top_k, loss);
  const gk_tensor *own[] = {r->logits,
                            r->weights,
                            h,
                            r->sorted.offsets,
                            r->sorted.partition.by_size,
                            r->sorted.order,
                            r->sorted.inverse,
                            r->sorted.source};
  for (size_t i = 0; i < sizeof own / sizeof own[0]; i++) save_tensor(op, "the routing", own[i]);
  save_by_product(op, "ids", r->ids);
  save_by_product(op, "counts", r->sorted.sizes);
  save_report(op, "balance_loss", loss);
}

gk_status gk_moe(gk_context *cx, const gk_tensor *x, const gk_tensor *router, const gk_tensor *up,
                 const gk_tensor *down, int64_t top_k, const gk_moe_options *options, gk_tensor **y,
                 gk_saved **saved) {
  op_frame op = op_begin(cx, "moe");
  gk_moe_options o = options ? *options : (gk_moe_options){0};
  routing r;
  if (!check_layer(&op, x, router, up, down) ||
      !op_check_router(&op, router->shape.size[0], top_k, o.gate) ||
      !OP_REQUIRE(&op, isfinite(o.balance), "balance must be finite, got %g", o.balance) ||
      !route_tokens(&op, x, router, top_k, o.gate, &r)) {
    return op_end(&op);
  }
  gk_shape h_shape = SHAPE(gk_tensor_numel(r.ids), up->shape.size[1]);
  gk_tensor *h = saved ? op_temporary(&op, x->dtype, h_shape) : NULL;
  const gk_tensor *results = run_experts(&op, x, up, down, &r.sorted, h);
  gk_tensor *out = op_result(&op, "y", y, x->dtype, x->shape);
  op_combine(&op, out, results, r.sorted.inverse, r.weights, NULL);

  if (op_save(&op, saved, moe_backward, &o, sizeof o)) {
    const gk_tensor *arguments[] = {x, router, up, down};
    static const char *const names[] = {"x", "router", "up", "down"};
    save_result(&op, out);
    for (int i = GRAD_X; i <= GRAD_DOWN; i++) {
      (i == GRAD_X ? save_gradient : save_weight_gradient)(&op, names[i], arguments[i]);
      save_tensor(&op, names[i], arguments[i]);
    }
    save_routing(&op, &r, h, top_k);
  }
  return op_end(&op);
}
