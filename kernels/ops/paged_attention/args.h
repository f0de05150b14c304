// Causal attention of each sequence's last few positions on a paged KV cache. The lengths and the
// page table are read on the device, so one recorded launch serves every step of decoding. keys.h
// says which keys a query sees and where they lie.
#ifndef GK_KERNELS_OPS_PAGED_ATTENTION_ARGS_H
#define GK_KERNELS_OPS_PAGED_ATTENTION_ARGS_H

#include "common/divisor.h"
#include "common/layout_view.h"
#include "ops/attention/args.h"

// [sequences or pages, heads, positions, features]. The features are contiguous, and the strides
// are in elements.
typedef struct {
  void *data;
  int64_t outer, head, position;
} head_rows;

// What happens to a row of q, and of the new keys, before it is rounded to its dtype and used: an
// RMSNorm over the head, and then rotary positions on its first 2 `pairs` features.
typedef struct {
  const void *q_norm, *k_norm;  // [size] and of q's dtype, or NULL
  float eps;
  int32_t pairs;  // 0 for no rotation; the rest is as in rotary_args
  bool interleaved;
  const double *frequencies;
  double log2_ratio;
  float scale;
} head_steps;

// Sequence b has lengths[b] positions, the last `queries` of which are those of q. A query before
// position 0 is padding: it adds nothing to the cache, and its result is 0, like that of any query
// with no key. No size is 0, lengths up to table_width page_size are below 2^30, and batch heads
// queries is below 2^31.
typedef struct {
  gk_dtype dtype;
  int32_t batch, heads, kv_heads, queries;
  int32_t size, value_size;  // up to 256
  head_rows q, y;
  head_rows k, v;  // of the queries' positions, to be written to the cache first; or no data
  head_rows keys, values;
  head_steps steps;

  const int32_t *lengths;  // [batch]
  const int32_t *pages;    // [batch, table_width]: the page of each `page_size` positions
  int32_t table_width, page_count;
  fast_divisor page_size;

  // A query sees no later key, and only those that each of these allows. There are no `blocks`
  // together with a layout.
  int32_t window;         // keys, with its own; INT32_MAX for all
  layout_view layout;     // of the whole sequence, with a batch of 1, kv_heads or heads; or 0
  const int32_t *blocks;  // [batch, kv_heads, queries, block_count], or NULL; -1 is none
  int32_t block_count, block_shift;

  score_options scores;
  const void *sinks;  // [heads], or NULL
  gk_dtype sinks_dtype;

  // What is out of range is reported and counts as absent: a length as 0, a page or a block as one
  // whose keys are not seen and not written. A length past the layout's rows or columns is out of
  // range too. Only the pages of keys that are seen or written are looked at.
  fault_sink length_faults, page_faults, block_faults;
} paged_attention_args;

#define PAGED_ATTENTION_KERNELS(X) X(paged_attention)

#endif
