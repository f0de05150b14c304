// The inside of a groups object.
#ifndef GK_LAYOUT_GROUPS_H
#define GK_LAYOUT_GROUPS_H

#include "layout/sort.h"

struct gk_groups {
  atomic_int references;
  gk_shape shape;  // of the ids that it was made from
  sorted_ids sorted;
};

// Declares the tensors of `groups` as inputs of the op, and gives them. `source` is each row's
// position along all but the last axis of the ids: its token, where that axis holds the choices.
bool op_groups(op_frame *op, const gk_groups *groups, sorted_ids *out);

#endif
