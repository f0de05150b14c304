// Which keys a query of paged attention sees, and where they lie, for every device.
//
// The candidates of a query are a list of slots, each of which holds a key or none. With a window
// or with nothing, the slots are consecutive keys. With a layout or selected blocks, they are the
// keys of the listed blocks, one block after another. So a kernel's time follows the list, and one
// loop serves all three.
#ifndef GK_KERNELS_OPS_PAGED_ATTENTION_KEYS_H
#define GK_KERNELS_OPS_PAGED_ATTENTION_KEYS_H

#include "common/fault.h"
#include "ops/paged_attention/args.h"

#define NO_KEY (-1)

HOST_DEVICE bool lists_blocks(const paged_attention_args *args) {
  return args->blocks || args->layout.batch > 0;
}

// The position of a sequence's first query, which is negative if that is padding.
HOST_DEVICE int32_t first_position(const paged_attention_args *args, int32_t sequence) {
  int64_t most = (int64_t)args->table_width * args->page_size.value;
  if (args->layout.batch > 0) most = min64(most, min64(args->layout.rows, args->layout.cols));
  const int32_t length = args->lengths[sequence];
  return (check_index(args->length_faults, length, most + 1) ? length : 0) - args->queries;
}

HOST_DEVICE bool sees_position(const paged_attention_args *args, int32_t query, int32_t key) {
  return key >= 0 && key <= query && query - key < args->window;
}

typedef struct {
  int32_t count;  // of slots
  int32_t first;  // key, or block in the layout's tables
  int32_t position;
  const int32_t *blocks;
} key_list;

// The list of `queries` consecutive queries of a head, from number `query` on. They are more than
// one only if there are no blocks to list. `start` is first_position.
HOST_DEVICE key_list list_keys(const paged_attention_args *args, int32_t sequence, int32_t head,
                               int32_t start, int32_t query, int32_t queries) {
  key_list list = {0, 0, start + query + queries - 1, NULL};
  if (list.position < 0) return list;
  if (args->blocks) {
    int64_t row = (int64_t)sequence * args->kv_heads + head / (args->heads / args->kv_heads);
    list.blocks = args->blocks + (row * args->queries + query) * args->block_count;
    list.count = args->block_count << args->block_shift;
  } else if (args->layout.batch > 0) {
    const layout_view *v = &args->layout;
    int32_t line = layout_line(v, head / (args->heads / v->batch), list.position >> v->shift);
    list.first = v->row_start[line];
    list.count = (v->row_start[line + 1] - list.first) << v->shift;
  } else {
    list.first = start + query < args->window ? 0 : start + query - args->window + 1;
    list.count = list.position + 1 - list.first;
  }
  return list;
}

// Entry i of selected blocks, or -1 if it is none, out of range, or the repeat of an earlier one.
HOST_DEVICE int32_t selected_block(const paged_attention_args *args, const key_list *list,
                                   int32_t i) {
  const int64_t keys = (int64_t)args->table_width * args->page_size.value;
  const int32_t block = list->blocks[i];
  if (block == -1) return -1;
  if (!check_index(args->block_faults, block, ((keys - 1) >> args->block_shift) + 1)) return -1;
  bool is_repeat = false;
  for (int32_t earlier = 0; earlier < i; earlier++) is_repeat |= list->blocks[earlier] == block;
  return is_repeat ? -1 : block;
}

// The key in a slot, or NO_KEY; slots past the list's end have none. In the list of several
// queries, each still has to ask sees_position.
HOST_DEVICE int32_t key_in_slot(const paged_attention_args *args, const key_list *list,
                                int32_t slot) {
  if (slot >= list->count) return NO_KEY;
  if (!lists_blocks(args)) return list->first + slot;
  const layout_view *v = &args->layout;
  const int32_t shift = args->blocks ? args->block_shift : v->shift, side = 1 << shift;
  const int32_t entry = list->first + (slot >> shift), inside = slot & (side - 1);
  const int32_t key =
      (args->blocks ? selected_block(args, list, entry) : v->col[entry]) * side + inside;
  const bool is_seen =
      sees_position(args, list->position, key) &&
      (args->blocks || layout_bit(v, v->mask[entry], list->position & (side - 1), inside));
  return is_seen ? key : NO_KEY;
}

// Where the cache has a position. `page` is negative for NO_KEY, or if the table's entry is wrong.
typedef struct {
  int32_t page, position;
} page_place;

HOST_DEVICE page_place place_of_key(const paged_attention_args *args, int32_t sequence,
                                    int32_t key) {
  page_place place = {-1, 0};
  if (key < 0) return place;
  const int32_t entry = (int32_t)quotient((uint32_t)key, args->page_size);
  const int32_t page = args->pages[(int64_t)sequence * args->table_width + entry];
  place.page = check_index(args->page_faults, page, args->page_count) ? page : -1;
  place.position = key - entry * (int32_t)args->page_size.value;
  return place;
}

// In elements from `rows->data`.
HOST_DEVICE int64_t row_offset(const head_rows *rows, int32_t outer, int32_t head,
                               int32_t position) {
  return outer * rows->outer + head * rows->head + position * rows->position;
}

#endif
