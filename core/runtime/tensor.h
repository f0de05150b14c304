// The inside of a tensor and of its storage.
#ifndef GK_RUNTIME_TENSOR_H
#define GK_RUNTIME_TENSOR_H

#include "runtime/context.h"
#include "runtime/shape.h"

typedef struct storage {
  atomic_int references;
  device *device;  // the storage holds a reference to its context
  block *block;    // NULL if the host program has lent the memory
  size_t lent_bytes;
  void (*release)(void *owner);  // tells the host that gk is done with it; may be NULL
  void *owner;
  uint64_t version;  // counts writes in place, so that a backward pass can notice them
  bool read_only;
  struct storage *lender;  // if this is a share of another context's storage
  atomic_int shares;       // in other contexts; while there are any, it cannot be written to
  uint64_t recording;  // the number of the latest graph to retain it, and its index in that list
  size_t recording_place;
} storage;

struct gk_tensor {
  atomic_int references;
  storage *storage;
  void *data;
  gk_dtype dtype;
  gk_shape shape;
  int64_t stride[GK_MAX_AXES];  // in elements, never negative
};

static inline device *tensor_device(const gk_tensor *t) {
  return t->storage->device;
}

static inline bool tensor_is_shared(const gk_tensor *t) {
  return atomic_load(&t->storage->shares) > 0;
}

// The data of a tensor that may be absent.
static inline void *data_or_null(const gk_tensor *t) {
  return t ? t->data : NULL;
}

void storage_retain(storage *s);
void storage_release(storage *s);

// A contiguous tensor of a valid shape. On NULL, the context has a message.
gk_tensor *tensor_new(device *dev, const char *what, gk_dtype dtype, gk_shape shape,
                      memory_use use);

// The same over `data`, in a new storage that has no block.
gk_tensor *tensor_over(device *dev, const char *what, gk_dtype dtype, gk_shape shape, void *data);

// A new tensor like `layout`, which lies in the storage that it names. NULL for lack of memory.
gk_tensor *tensor_view(const gk_tensor *layout);

void tensor_set_contiguous_strides(gk_tensor *t);
size_t tensor_bytes(const gk_tensor *t);
size_t tensor_span(const gk_tensor *t);  // the bytes from its first element to the end of its last

// Whether one element stands at several positions, as in an expanded view.
bool tensor_repeats(const gk_tensor *t);

// Whether the two may share an element, and whether they are the same elements in the same order.
bool tensors_overlap(const gk_tensor *a, const gk_tensor *b);
bool tensors_coincide(const gk_tensor *a, const gk_tensor *b);

// Makes any graph that is being recorded keep `s`. False for lack of memory.
bool retain_for_graph(storage *s, bool written);
device *graph_device(const gk_graph *graph);

// Sets a function to call before each launch of the graph, which runs only if that returns GK_OK.
// A graph with collectives in it uses this to make the ranks agree.
typedef gk_status launch_check(gk_context *cx);
void graph_set_launch_check(gk_graph *graph, launch_check *check);

#endif
