// Attention on the key blocks that each token selects, as in Native Sparse Attention and MoBA. The
// tensors and the words for them are those of ../attention/args.h.
//
// It is dispatched as an expert layer is. Keys are cut into tiles, and a token and one tile that it
// sees are a pair. Sorted by tile, the pairs' queries, in all heads of their GQA group, fill whole
// GEMMs against that tile, whatever the size of the group. A query's results from its several tiles
// are then merged in a fixed order.
//
// Tokens are numbered through the batch and the key heads, and pair p belongs to token p / slots.
// A head's tokens are cut into sections, which are sorted apart. That keeps a section's queries in
// the cache, and bounds the memory for its partial results.
//
// Scores are in base 2, so a total has a shift of 0.
#ifndef GK_KERNELS_OPS_SELECTED_ATTENTION_ARGS_H
#define GK_KERNELS_OPS_SELECTED_ATTENTION_ARGS_H

#include "ops/attention/args.h"

#define MIN_SELECTED_BLOCK 16

// A pair's list is section * (tiles + 1) + tile. The last list of a section has its dead pairs:
// those that name no block, a tile that the token has already, or only keys that it may not see.
typedef struct {
  int32_t tile, tiles;             // the keys of a tile, at most 64; and the tiles of a head
  int32_t slots;                   // the pairs of a token
  int32_t section_rows, sections;  // of a head

  const uint64_t *keys;  // [pairs] a bit for each key that the token sees in the tile; 0 if dead
  const int32_t *lists;  // [pairs] sorted
  const int32_t *order;  // [pairs] the pair at each place of `lists`
  const int32_t *start;  // [lists + 1] the first place of each list
} pair_lists;

typedef struct {
  int32_t tile, section_rows;
  bool hopper;
  int32_t list_queries;  // a section grows until its average list has at least this many
} selected_plan;

// Of `problem`, the kernels use the tensors, the sizes, the scale, `lse`, `dlse` and `totals`. It
// has a query and a key.
typedef struct {
  attention_args problem;
  bool hopper;
  pair_lists by_section;  // for out or dq
  pair_lists by_head;     // for dk and dv, with one section a head
} selected_attention_args;

typedef selected_attention_args selected_attention_backward_args;

typedef struct {
  const attention_args *problem;
  selected_plan *plan;  // the result, on the host
} plan_selected_attention_args;

// Sets each pair's keys and list. An index other than -1 that is out of range is a fault.
typedef struct {
  pair_lists sizes;
  const void *indices;  // [tokens][count]
  gk_dtype dtype;
  int32_t count, block, rows, cols;
  int64_t tokens;
  bool causal;
  uint64_t *keys;
  int32_t *lists;
} find_pairs_args;

// A list's head of k and v, and its tile.
typedef struct {
  int32_t batch, head, tile;
} key_tile;

HOST_DEVICE key_tile tile_of_list(const attention_args *a, const pair_lists *p, int32_t list) {
  const int32_t nth = list / (p->tiles + 1) / p->sections;
  const key_tile at = {nth / a->kv_heads, nth % a->kv_heads, list % (p->tiles + 1)};
  return at;
}

// The first token of a section, counted through all heads.
HOST_DEVICE int64_t section_token(const attention_args *a, const pair_lists *p, int64_t section) {
  return section / p->sections * a->rows + section % p->sections * p->section_rows;
}

#define SELECTED_ATTENTION_KERNELS(X) \
  X(plan_selected_attention) X(find_pairs) X(selected_attention) X(selected_attention_backward)

#endif
