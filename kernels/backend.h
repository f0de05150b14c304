// The one table of functions that a device fills in.
//
// Each header in args/ describes a family of kernels and lists their names. Kernel `name` takes a
// `name_args`, and every back end defines it: cpu_name, cuda_name. The core has checked shapes and
// dtypes. A kernel queues its work, writes every element of its outputs, and never waits.
#ifndef GK_KERNELS_BACKEND_H
#define GK_KERNELS_BACKEND_H

#include "args/attention.h"
#include "args/copy.h"
#include "args/elementwise.h"
#include "args/group_norm.h"
#include "args/groups.h"
#include "args/hashing.h"
#include "args/indexing.h"
#include "args/matmul.h"
#include "args/memory.h"
#include "args/optim.h"
#include "args/products.h"
#include "args/random.h"
#include "args/reduce.h"
#include "args/rotary.h"
#include "args/routing.h"
#include "args/rowwise.h"
#include "args/sparse.h"
#include "args/sparse_matmul.h"
#include "args/sparse_rows.h"
#include "queue.h"

#define ALL_KERNELS(X)   \
  ATTENTION_KERNELS(X)   \
  COPY_KERNELS(X)        \
  ELEMENTWISE_KERNELS(X) \
  GROUP_NORM_KERNELS(X)  \
  GROUPS_KERNELS(X)      \
  HASHING_KERNELS(X)     \
  INDEXING_KERNELS(X)    \
  MATMUL_KERNELS(X)      \
  MEMORY_KERNELS(X)      \
  OPTIM_KERNELS(X)       \
  PRODUCTS_KERNELS(X)    \
  RANDOM_KERNELS(X)      \
  REDUCE_KERNELS(X)      \
  ROTARY_KERNELS(X)      \
  ROUTING_KERNELS(X)     \
  ROWWISE_KERNELS(X)     \
  SPARSE_KERNELS(X)      \
  SPARSE_ROWS_KERNELS(X) \
  SPARSE_MATMUL_KERNELS(X)

typedef struct {
  // Kernels finish before they return, and the host can address the memory.
  bool is_host;

  // The number of devices. With none, or when `open` returns NULL, `why` gets the reason.
  int (*count)(char *why, size_t size);
  // `open` makes a stream of its own unless `stream` points to the host's.
  queue *(*open)(int index, void *const *stream, char *why, size_t size);
  void (*close)(queue *q);
  void *(*stream)(queue *q);  // NULL on a device without streams

  // Bracket every call below but `allocate` and `release`: they make the device the thread's
  // current one, and put back the one that was.
  void (*enter)(queue *q);
  void (*leave)(queue *q);

  // Memory aligned to 256 bytes, or NULL. `release` may be called on any thread.
  void *(*allocate)(queue *q, size_t bytes);
  void (*release)(queue *q, void *memory);

  // Whether kernels can use an address of the host's. NULL on a device that cannot tell.
  bool (*reaches)(queue *q, const void *address);

  gk_status (*sync)(queue *q);
  gk_status (*timer_start)(queue *q, double lead);
  gk_status (*timer_stop)(queue *q, double *seconds);

  // NULL on a device without graphs. `capture_end` abandons the recording if `graph` is NULL.
  gk_status (*capture_begin)(queue *q);
  gk_status (*capture_end)(queue *q, void **graph);
  gk_status (*graph_launch)(queue *q, void *graph);
  void (*graph_release)(void *graph);

#define KERNEL_FIELD(name) gk_status (*name)(queue * q, const name##_args *args);
  ALL_KERNELS(KERNEL_FIELD)
#undef KERNEL_FIELD
} backend;

C_LINKAGE const backend *cpu_backend(void);
C_LINKAGE const backend *cuda_backend(void);  // counts no devices in a build without CUDA

#endif
