// The inside of a gk_saved, which saved.c writes and backward.c reads.
#ifndef GK_RUNTIME_SAVED_STATE_H
#define GK_RUNTIME_SAVED_STATE_H

#include <stdalign.h>

#include "runtime/saved.h"

typedef enum { ENTRY_RESULT, ENTRY_GRADIENT, ENTRY_TENSOR, ENTRY_KINDS } entry_kind;

typedef struct {
  entry_kind kind;
  const char *name;
  bool present, adds;
  gk_dtype dtype;
  gk_shape shape;
  gk_tensor *tensor;  // of an ENTRY_TENSOR
  gk_layout *layout;  // if it is sparse
  bool is_public, is_unread;
  uint64_t version;
  bool survives;  // no result of the forward call replaces it
} entry;

struct gk_saved {
  device *device;  // holds a reference to its context
  const char *op;
  backward_function *backward;
  agreement *agree;  // or NULL
  gk_saved *inner;
  entry *entries;
  int count, capacity, of_kind[ENTRY_KINDS];
  alignas(max_align_t) char params[];
};

#endif
