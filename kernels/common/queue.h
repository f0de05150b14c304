// What a kernel sees of its device: where to get scratch memory and where to report trouble.
#ifndef GK_KERNELS_COMMON_QUEUE_H
#define GK_KERNELS_COMMON_QUEUE_H

#include "gk/types.h"

#ifdef __cplusplus
#define C_LINKAGE extern "C"
#else
#define C_LINKAGE
#endif

// Marks a function that compiles as C for the host and as CUDA for both sides.
#ifdef __CUDACC__
#define HOST_DEVICE static inline __host__ __device__
#else
#define HOST_DEVICE static inline
#endif

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

typedef enum {
  FAULT_NONE,
  FAULT_RANGE,     // `value` is outside 0 .. limit - 1
  FAULT_NEGATIVE,  // `value` is negative
  FAULT_SUM,       // the values add up to `value`, not to `limit`
  FAULT_EXCESS,    // the values add up to more than `limit`
  FAULT_ZERO,      // a divisor is zero
  FAULT_WEIGHTS,  // row `value` has a weight that is negative or not finite, or not `limit` above 0
  FAULT_GUARD,    // byte `value` was written, outside a buffer of `limit` bytes
} fault_kind;

// The first wrong value that a kernel met. The strings are static.
typedef struct {
  int kind;
  const char *op, *argument;
  int64_t value, limit;
} fault_record;

// Where, and in whose name, a kernel reports a wrong value. Kernels take it by value.
typedef struct {
  fault_record *record;
  const char *op, *argument;
} fault_sink;

typedef struct {
  uint64_t seed, position;
} rng_state;

// One device of one context. A back end's own state begins with this struct.
typedef struct queue queue;
struct queue {
  // Set by the back end when it opens the device.
  char model[256];
  char identity[16];  // a GPU's UUID
  const char *best_path;
  int sm_count;  // on the CPU, its threads
  int capability;
  size_t capacity;
  size_t shared_bytes;  // the most shared memory that a GPU's block can have; 0 on the CPU
  fault_record *fault;  // the device writes it, and the host reads it after a sync
  rng_state *rng;       // in device memory, so that a replayed graph draws new numbers

  // Set by the core for each kernel.
  const char *op;
  void *(*scratch)(void *owner, size_t bytes);
  void *owner;

  // Set by kernels.
  const char *path;  // by those that have several
  char message[512];
};

// Device memory for the running op, aligned to 256 bytes. On NULL, return GK_ERROR_MEMORY.
static inline void *queue_scratch(queue *q, size_t bytes) {
  return q->scratch(q->owner, bytes);
}

static inline fault_sink queue_faults(const queue *q, const char *argument) {
  fault_sink sink = {q->fault, q->op, argument};
  return sink;
}

// Keeps a message and returns `status`.
C_LINKAGE gk_status queue_fail(queue *q, gk_status status, const char *format, ...) PRINTF_LIKE(3);

#endif
