// Builds the walk on which strided kernels run.
#include "runtime/op.h"

int64_t broadcast_stride(const gk_tensor *t, int rank, int axis) {
  int own = t ? axis - (rank - t->shape.rank) : -1;
  return own < 0 || t->shape.size[own] == 1 ? 0 : t->stride[own];
}

walk make_walk(gk_shape shape, int count, const gk_tensor *const *tensors) {
  walk w = {.operands = count, .count = shape_numel(shape), .size = {1}};
  for (int i = 0; i < count; i++) {
    if (!tensors[i]) continue;
    w.operand[i].data = tensors[i]->data;
    w.operand[i].dtype = tensors[i]->dtype;
    w.operand[i].stride[0] = 1;
  }
  for (int axis = 0; axis < shape.rank; axis++) {
    int64_t size = shape.size[axis], stride[WALK_OPERANDS];
    if (size == 1) continue;
    bool runs_on = w.rank > 0;
    for (int i = 0; i < count; i++) {
      stride[i] = broadcast_stride(tensors[i], shape.rank, axis);
      runs_on = runs_on && w.operand[i].stride[w.rank - 1] == stride[i] * size;
    }
    if (!runs_on) w.size[w.rank++] = 1;
    w.size[w.rank - 1] *= size;
    for (int i = 0; i < count; i++) w.operand[i].stride[w.rank - 1] = stride[i];
  }
  if (w.rank == 0) w.rank = 1;
  return w;
}
