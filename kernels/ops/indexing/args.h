// Concatenation, index_select, gather, scatter, top-k and binary search, and the scatter-adds that
// are their gradients.
#ifndef GK_KERNELS_OPS_INDEXING_ARGS_H
#define GK_KERNELS_OPS_INDEXING_ARGS_H

#include "common/walk.h"
#include "ops/rowwise/args.h"

// A contiguous matrix that is a range of the whole matrix's columns. Sizes are in bytes.
typedef struct {
  char *data;
  int64_t start, width;
} concat_part;

#define MAX_CONCAT_PARTS 32

// Copies the parts into the whole matrix or, with `split`, out of it.
typedef struct {
  char *whole;
  int64_t rows, width;
  bool split;
  int count;
  concat_part parts[MAX_CONCAT_PARTS];
} concat_args;

// index_select: y[o][i] = x[o][ids[i]], for contiguous x of [outer, size] slices and y of
// [outer, count].
typedef struct {
  const char *x;
  int64_t outer, size, count, slice_bytes;
  const void *ids;
  gk_dtype ids_dtype;
  const char *ids_name;
  char *y;
} take_args;

// The elements of a tensor that an index picks along one axis. The walk has the index's shape.
enum { PICK_TENSOR, PICK_INDEX, PICK_SOURCE, PICK_WINS };  // the last two for `put` alone
typedef struct {
  walk walk;             // PICK_TENSOR stays at position 0 of the axis
  int64_t size, stride;  // of that axis in the tensor
  const char *name;      // of the index, for faults
} picks;

// Copies the picked elements to the contiguous y.
typedef struct {
  picks picks;
  void *y;
} gather_args;

// Writes each picked element's offset in the tensor.
typedef struct {
  picks picks;
  int64_t *offsets;
} locate_args;

// Writes to each picked element. The first three steps run on a table of i64, and find the last
// pick of each of its elements, in the walk's order. They touch no other element of it.
typedef enum {
  PUT_RESET,
  PUT_CLAIM,     // an atomic maximum of the pick's number
  PUT_CHECK,     // sets the bool PICK_WINS if the claim has held
  PUT_STORE,     // copies PICK_SOURCE, of the tensor's dtype, where PICK_WINS is set or has no data
  PUT_IN_ORDER,  // the same with no PICK_WINS, on the CPU alone, where the last pick then wins
  PUT_ADD,       // adds an integer PICK_SOURCE to an i64 tensor; the atomics' order changes no sum
} put_step;

typedef struct {
  picks picks;
  put_step step;
} put_args;

// For each of `count` values of each row, the position of the first element of that row of `sorted`
// that is greater, or else the last position.
typedef struct {
  int64_t rows, length, count;
  const int64_t *sorted;  // [rows, length]
  const int64_t *values;  // [rows, count], or NULL for 0 .. count - 1
  int64_t *y;             // like the values
} search_args;

// A deterministic scatter-add: each picked element gains the sum of the dy that picked it, and the
// others are left alone. The index and dy are contiguous, as [..., line, inner]. Duplicate indices
// are searched for along each line, in quadratic time, so a line of 1 promises that there are none.
typedef struct {
  picks picks;
  const void *dy;
  gk_dtype dy_dtype;
  int64_t line, inner;
} scatter_args;

// Whether the CPU needs no search for `count` picks, since it can afford a sum for each of the
// axis's `size` positions. A line of any length then takes linear time.
#define SMALL_TABLE 65536
static inline bool scatters_by_table(int64_t count, int64_t line, int64_t size) {
  int64_t positions_per_pick = size <= SMALL_TABLE && size <= count ? 32 : 4;
  return line > 2 && count > 0 && size > 0 && size / positions_per_pick <= line;
}

// A segmented sum over sorted ids, which is a scatter-add without atomics: dx[o][id] is the sum of
// dy[o][order[p]] for p in the id's segment, offsets[id] .. offsets[id + 1] - 1. Ids of `size`
// or more are dropped. With `add`, the offsets may be NULL: the work then follows the ids alone.
//
// A long segment would keep one thread busy, so it is summed as a tree. A chunk of level L is an
// aligned range of 2^(CHUNK_BITS L) sorted positions. The kernel runs once for each level from 1
// up, to sum the chunks that lie inside one segment, and then once more to sum each segment from
// the largest chunks that it contains.
#define CHUNK_BITS 4
#define MAX_LEVELS 7

typedef struct {
  int64_t outer, count, size, inner;  // dy is [outer, count, inner], and dx [outer, size, inner]
  const int32_t *sorted, *order, *offsets;  // as sort_ids writes them
  const void *dy;
  gk_dtype dy_dtype;
  int levels;                     // the number that are summed already
  float *chunks[MAX_LEVELS + 1];  // by level: [outer, whole chunks, inner]
  void *dx;                       // NULL to sum the next level instead
  gk_dtype dx_dtype;
  bool add;
} segment_sum_args;

// `values` and `indices` have k columns, and k is at least 1.
typedef struct {
  row_layout rows;  // of any dtype
  int64_t k;
  const void *x;
  void *values;
  int64_t *indices;
  bool smallest;  // come first, in the place of the largest
} topk_args;

#define INDEXING_KERNELS(X) \
  X(concat) X(take) X(gather) X(locate) X(put) X(search) X(scatter) X(segment_sum) X(topk)

#endif
