#include "runtime/allocator.h"

#include <stdlib.h>

#define SMALLEST_BLOCK 512

// A GPU's cache is emptied when an allocation fails. On the CPU, the system overcommits and malloc
// rarely fails, so the cache is emptied once it exceeds twice the peak by this much.
#define HOST_CACHE_SLACK ((size_t)64 << 20)

// Sizes are rounded up to one of eight steps per power of two, which wastes at most an eighth.
static int size_class(size_t bytes, size_t *size) {
  if (bytes <= SMALLEST_BLOCK) {
    *size = SMALLEST_BLOCK;
    return 0;
  }
  int power = 63 - __builtin_clzll(bytes - 1), shift = power - 3;
  size_t steps = ((bytes - 1) >> shift) + 1;  // 9 to 16
  *size = steps << shift;
  return (power - 9) * 8 + (int)steps - 8;
}

static size_t guard_size(const allocator *a) {
  return a->check == CHECK_GUARDS ? GUARD_BYTES : 0;
}

static block *new_block(allocator *a, size_t size) {
  block *b = malloc(sizeof *b);
  char *memory = b ? a->backend->allocate(a->queue, size) : NULL;
  if (!memory) {
    free(b);
    return NULL;
  }
  *b = (block){.data = memory + guard_size(a), .size = size};
  a->reserved += size;
  return b;
}

static void delete_block(allocator *a, block *b) {
  a->reserved -= b->size;
  a->backend->release(a->queue, (char *)b->data - guard_size(a));
  free(b);
}

static block *pop(pool *p, int index) {
  block *b = p->free[index];
  if (b) p->free[index] = b->next;
  return b;
}

static void push(pool *p, block *b) {
  size_t size;
  int index = size_class(b->size, &size);
  b->pool = p;
  b->version = NULL;
  b->next = p->free[index];
  p->free[index] = b;
}

// Freeing GPU memory waits for the device, which a recording cannot do.
static void trim(allocator *a) {
  if (a->recording) return;
  for (int index = 0; index < SIZE_CLASSES; index++) {
    while (a->shared.free[index]) delete_block(a, pop(&a->shared, index));
  }
}

static block *find_block(allocator *a, int index, size_t size) {
  block *b = NULL;
  if (a->check != CHECK_EXACT) {
    if (a->recording) b = pop(a->recording, index);
    if (!b) b = pop(&a->shared, index);
    if (b) return b;
  }
  if (a->backend->is_host && a->reserved > 2 * a->peak + HOST_CACHE_SLACK) trim(a);
  b = new_block(a, size);
  if (b) return b;
  trim(a);
  return new_block(a, size);
}

static void hand_out(allocator *a, block *b) {
  pool *p = a->recording ? a->recording : &a->shared;
  if (a->recording && b->pool != p) {
    b->next_member = p->members;
    p->members = b;
  }
  b->pool = p;
  p->blocks_out++;
}

void allocator_init(allocator *a, const backend *backend, queue *q, memory_check check) {
  *a = (allocator){.backend = backend, .queue = q, .check = check, .limit = q->capacity};
  pthread_mutex_init(&a->lock, NULL);
}

void allocator_destroy(allocator *a) {
  trim(a);
  pthread_mutex_destroy(&a->lock);
}

static void count_taken(allocator *a, size_t size) {
  a->live += size;
  a->taken += size;
  size_t live = a->live;
  if (live > a->peak) a->peak = live;
  if (live > a->recent_peak) a->recent_peak = live;
}

block *allocator_take(allocator *a, size_t bytes) {
  if (bytes > MAX_ALLOCATION) return NULL;
  size_t size;
  int index = size_class(bytes + 2 * guard_size(a), &size);
  if (a->check == CHECK_EXACT) size = bytes > 0 ? bytes : 1;
  pthread_mutex_lock(&a->lock);
  block *b = a->live + size <= a->limit ? find_block(a, index, size) : NULL;
  if (b) {
    b->bytes = bytes;
    hand_out(a, b);
    count_taken(a, size);
  }
  pthread_mutex_unlock(&a->lock);
  return b;
}

// The lock is never held across the host's functions, which may take locks of their own.
block *allocator_take_from_host(allocator *a, const gk_allocator_options *host,
                                gk_allocation request, bool *is_misaligned) {
  if (request.bytes > MAX_ALLOCATION) return NULL;
  size_t bytes = request.bytes, size = (bytes > 0 ? bytes : 1) + 2 * guard_size(a);
  block *b = a->live + size <= a->limit ? malloc(sizeof *b) : NULL;
  if (!b) return NULL;
  if (size != bytes) request = (gk_allocation){size};
  request.stream = a->backend->stream ? a->backend->stream(a->queue) : NULL;
  void *owner = NULL;
  char *memory = host->allocate(host->data, &request, &owner);
  *is_misaligned = (uintptr_t)memory % host_alignment(a) != 0;
  if (!memory || *is_misaligned) {
    if (memory) host->release(host->data, memory, owner);
    free(b);
    return NULL;
  }
  *b = (block){memory + guard_size(a), bytes, size, .host = *host, .host_owner = owner};
  pthread_mutex_lock(&a->lock);
  a->reserved += size;
  count_taken(a, size);
  pthread_mutex_unlock(&a->lock);
  return b;
}

static void give_to_host(allocator *a, block *b) {
  pthread_mutex_lock(&a->lock);
  a->live -= b->size;
  a->reserved -= b->size;
  pthread_mutex_unlock(&a->lock);
  b->host.release(b->host.data, (char *)b->data - guard_size(a), b->host_owner);
  free(b);
}

void allocator_give(allocator *a, block *b) {
  if (!b->pool) {
    give_to_host(a, b);
    return;
  }
  pthread_mutex_lock(&a->lock);
  pool *p = b->pool;
  a->live -= b->size;
  p->blocks_out--;
  push(p->closed ? &a->shared : p, b);
  if (p->closed && p->blocks_out == 0) free(p);
  if (a->check == CHECK_EXACT) trim(a);
  pthread_mutex_unlock(&a->lock);
}

void allocator_trim(allocator *a) {
  pthread_mutex_lock(&a->lock);
  trim(a);
  pthread_mutex_unlock(&a->lock);
}

static void set_recording(allocator *a, pool *p) {
  pthread_mutex_lock(&a->lock);
  a->recording = p;
  pthread_mutex_unlock(&a->lock);
}

pool *allocator_start_recording(allocator *a) {
  pool *p = calloc(1, sizeof *p);
  set_recording(a, p);
  return p;
}

void allocator_stop_recording(allocator *a) {
  set_recording(a, NULL);
}

void allocator_close_pool(allocator *a, pool *p) {
  pthread_mutex_lock(&a->lock);
  for (int index = 0; index < SIZE_CLASSES; index++) {
    while (p->free[index]) push(&a->shared, pop(p, index));
  }
  p->closed = true;
  if (p->blocks_out == 0) free(p);
  pthread_mutex_unlock(&a->lock);
}

void allocator_count_replay(allocator *a, pool *p) {
  pthread_mutex_lock(&a->lock);
  for (const block *b = p->members; b; b = b->next_member) {
    if (b->version) ++*b->version;
  }
  pthread_mutex_unlock(&a->lock);
}
