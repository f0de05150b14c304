// A cache of device memory. Blocks come in size classes, and a freed block serves the next request
// of its class. All of a device's work is in one order, so that needs no wait. Blocks from a host's
// allocator are counted here too, but not cached.
//
// While a graph is recorded, blocks come from its private pool and go back there: a replay writes
// to the recorded addresses, so nothing else may have them until the graph is gone.
#ifndef GK_RUNTIME_ALLOCATOR_H
#define GK_RUNTIME_ALLOCATOR_H

#include <pthread.h>
#include <stdatomic.h>

#include "backend.h"
#include "gk/interop.h"

#define MAX_ALLOCATION ((size_t)1 << 48)
#define SIZE_CLASSES 320

typedef enum {
  CHECK_NOTHING,
  CHECK_GUARDS,  // blocks are poisoned when handed out, and have guard bytes on both sides
  CHECK_EXACT,   // blocks have the very size asked for and are not cached, for memory checkers
} memory_check;

typedef struct pool pool;

typedef struct block {
  void *data;
  size_t bytes, size;         // asked for, and taken from the device
  pool *pool;                 // NULL if it is from the host's allocator
  struct block *next;         // links the free list; while the block is in use, its user's to set
  struct block *next_member;  // of a private pool
  uint64_t *version;          // the write counter of the storage that uses the block, or NULL
  gk_allocator_options host;
  void *host_owner;
} block;

struct pool {
  block *free[SIZE_CLASSES];
  block *members;  // of a private pool: all its blocks, free or in use
  size_t blocks_out;
  bool closed;  // its graph is gone, and the pool goes with its last block
};

typedef struct {
  const backend *backend;
  queue *queue;
  memory_check check;
  pthread_mutex_t lock;  // tensors may be released on any thread
  pool shared, *recording;
  atomic_size_t live;
  size_t peak, reserved, limit;
  // For the profiler: all bytes ever handed out, and a peak that it can reset without the user's.
  size_t taken, recent_peak;
} allocator;

static inline size_t host_alignment(const allocator *a) {
  return a->backend->is_host ? 64 : 256;
}

void allocator_init(allocator *a, const backend *backend, queue *q, memory_check check);
void allocator_destroy(allocator *a);

block *allocator_take(allocator *a, size_t bytes);  // NULL if the device or the limit refuses
// `*is_misaligned` tells whether that is the reason for a NULL.
block *allocator_take_from_host(allocator *a, const gk_allocator_options *host,
                                gk_allocation request, bool *is_misaligned);
void allocator_give(allocator *a, block *b);
void allocator_trim(allocator *a);

// Blocks come from a new private pool until allocator_stop_recording. NULL for lack of memory.
pool *allocator_start_recording(allocator *a);
void allocator_stop_recording(allocator *a);
void allocator_close_pool(allocator *a, pool *p);

// Counts a write to each block of a private pool that is in use, as a replay rewrites them all.
void allocator_count_replay(allocator *a, pool *p);

#endif
