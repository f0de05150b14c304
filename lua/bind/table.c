#include "bind/bind.h"

gk_tensor *push_tensor_from_value(call *c, int index, const char *name, gk_device device,
                                  gk_dtype dtype) {
  gk_scalar value = arg_scalar(c, index, name);
  gk_tensor **t = push_tensor(c);
  CORE(c, gk_empty(c->cx, device, dtype, (gk_shape){0}, t));
  CORE(c, gk_fill(c->cx, *t, value));
  return *t;
}
