// The inside of a gk_saved, which saved.c fills in and backward.c reads. Ops use only saved.h.
#ifndef GK_OPS_SAVED_STATE_H
#define GK_OPS_SAVED_STATE_H

#include <stdalign.h>

#include "ops/saved.h"

typedef enum { ENTRY_RESULT, ENTRY_GRADIENT, ENTRY_TENSOR, ENTRY_LAYOUT, ENTRY_KINDS } entry_kind;

// What the frame knows about one slot of an op's struct.
typedef struct {
  entry_kind kind;
  size_t offset;  // of the slot
  const char *name;
  bool present, is_optional, adds, adds_to_any;
  bool is_frozen;  // the gradient of a quantised argument
  gk_dtype dtype;
  gk_shape shape;
  gk_tensor *tensor;  // of an ENTRY_TENSOR
  gk_layout *layout;  // of an ENTRY_LAYOUT, or of a sparse result or gradient
  bool is_public, is_unread;
  uint64_t version;
  bool survives;  // no result of the forward call replaces it
} entry;

struct gk_saved {
  device *device;  // holds a reference to its context
  const char *op;
  backward_function *backward;
  agreement *agree;  // or NULL
  f32_support f32;
  gk_saved *inner;
  gk_saved **destination;  // the caller's, until the forward call ends
  entry *entries;          // sorted by offset
  int count, capacity, of_kind[ENTRY_KINDS], optional_results;
  bool has_sparse_gradient;
  size_t size;
  alignas(max_align_t) char slots[];  // the op's struct
};

#endif
