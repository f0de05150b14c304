// Softmax and its relatives, norms, and the losses.
#include "bind/bind.h"

#define DEFAULT_EPS 1e-5

enum { SOFTMAX, LOG_SOFTMAX, LOGSUMEXP };

static int along_axis(call *c) {
  static gk_status (*const OPS[])(gk_context *, const gk_tensor *, int, gk_tensor **,
                                  gk_saved **) = {gk_softmax, gk_log_softmax, gk_logsumexp};
  const gk_tensor *x = arg_tensor(c, 1, "x");
  // A reduction without an axis would be expected to cover all elements, so logsumexp needs one.
  int axis = c->variant != LOGSUMEXP && lua_isnoneornil(c->L, 2) ? -1 : arg_axis(c, 2, x);
  arg_end(c, 2);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, OPS[c->variant](c->cx, x, axis, y, saved));
  return c->results;
}

static double arg_eps(call *c, int options) {
  int eps = arg_options(c, options, NAMES("eps"));
  return OR_DEFAULT(arg_number, c, eps, "eps", DEFAULT_EPS);
}

static int rms_norm(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *weight = arg_optional_tensor(c, 2, "weight");
  double eps = arg_eps(c, 3);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_rms_norm(c->cx, x, weight, eps, y, saved));
  return c->results;
}

static int layer_norm(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *weight = arg_optional_tensor(c, 2, "weight");
  const gk_tensor *bias = arg_optional_tensor(c, 3, "bias");
  double eps = arg_eps(c, 4);
  gk_tensor **y = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_layer_norm(c->cx, x, weight, bias, eps, y, saved));
  return c->results;
}

static gk_loss_reduction arg_reduction(call *c, int index, const char *name) {
  return (gk_loss_reduction)arg_choice(c, index, name, NAMES("mean", "sum", "none"));
}

static int cross_entropy(call *c) {
  const gk_tensor *logits = arg_tensor(c, 1, "logits");
  const gk_tensor *labels = arg_integers(c, 2, "labels", gk_tensor_device(logits));
  int reduction = arg_options(c, 3, NAMES("reduction", "ignore_index", "label_smoothing"));
  int ignored = reduction + 1;
  gk_cross_entropy_options options = {
      .reduction = OR_DEFAULT(arg_reduction, c, reduction, "reduction", GK_LOSS_MEAN),
      .has_ignore_index = !lua_isnil(c->L, ignored),
      .ignore_index = OR_DEFAULT(arg_integer, c, ignored, "ignore_index", 0),
      .label_smoothing = OR_DEFAULT(arg_number, c, reduction + 2, "label_smoothing", 0),
  };
  gk_tensor **loss = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, gk_cross_entropy(c->cx, logits, labels, &options, loss, saved));
  return c->results;
}

enum { MSE, BINARY_CROSS_ENTROPY };

static int elementwise_loss(call *c) {
  const gk_tensor *x = arg_tensor(c, 1, "x"), *target = arg_tensor(c, 2, "target");
  bool is_mse = c->variant == MSE;
  int option =
      arg_options(c, 3, is_mse ? NAMES("reduction") : NAMES("reduction", "weight", "pos_weight"));
  gk_loss_reduction how = OR_DEFAULT(arg_reduction, c, option, "reduction", GK_LOSS_MEAN);
  const gk_tensor *weight = is_mse ? NULL : arg_optional_tensor(c, option + 1, "weight");
  const gk_tensor *positive = is_mse ? NULL : arg_optional_tensor(c, option + 2, "pos_weight");
  gk_tensor **loss = push_tensor(c);
  gk_saved **saved = push_saved(c);
  CORE(c, is_mse ? gk_mse_loss(c->cx, x, target, how, loss, saved)
                 : gk_binary_cross_entropy_with_logits(c->cx, x, target, weight, positive, how,
                                                       loss, saved));
  return c->results;
}

void open_rowwise(const tables *t) {
  static const binding methods[] = {
      {"softmax", along_axis, SOFTMAX},
      {"log_softmax", along_axis, LOG_SOFTMAX},
      {"logsumexp", along_axis, LOGSUMEXP},
      {0},
  };
  static const binding others[] = {
      {"rms_norm", rms_norm},
      {"layer_norm", layer_norm},
      {"cross_entropy", cross_entropy},
      {"mse_loss", elementwise_loss, MSE},
      {"binary_cross_entropy_with_logits", elementwise_loss, BINARY_CROSS_ENTROPY},
      {0},
  };
  add_ops(t->L, t->module, methods);
  add_functions(t->L, t->methods, methods);
  add_ops(t->L, t->module, others);
}
