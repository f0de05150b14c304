#include "ops/attention/schedule.h"

#include <stdlib.h>

#include "common/numeric.h"

static int longer_first(const void *left, const void *right) {
  const ranked_line *a = left, *b = right;
  return a->length != b->length ? b->length - a->length : a->place - b->place;
}

void rank_lines(int32_t *order, const int32_t *start, int32_t entries, int32_t count,
                ranked_line *room) {
  for (int32_t entry = 0; entry < entries; entry++, start += count, order += count) {
    for (int32_t i = 0; i < count; i++) room[i] = (ranked_line){start[i + 1] - start[i], i};
    qsort(room, (size_t)count, sizeof *room, longer_first);
    for (int32_t i = 0; i < count; i++) order[i] = room[i].place;
  }
}

// A column is walked from its last tile to its first. Returns by how many steps in all the entry's
// columns come to a row before the column whose turn they follow, or -1 if a row is empty.
static int64_t deal_entry(int32_t *turns, const layout_view *v, int32_t entry, const int32_t *order,
                          row_visits *rows) {
  const int32_t *row_start = v->row_start + (int64_t)entry * v->block_rows;
  const int32_t *col_start = v->col_start + (int64_t)entry * v->block_cols;
  for (int32_t row = 0; row < v->block_rows; row++) {
    if (row_start[row] == row_start[row + 1]) return -1;
    rows[row] = (row_visits){0};
  }
  int64_t early = 0;
  for (int32_t rank = 0; rank < v->block_cols; rank++) {
    int32_t first = col_start[order[rank]], end = col_start[order[rank] + 1];
    for (int32_t n = first; n < end; n++) {
      int32_t row = v->col_row[n], turn = rows[row].turns, step = end - 1 - n;
      turns[n] = 2 * turn + (turn + 1 == row_start[row + 1] - row_start[row]);
      early += max64(rows[row].step - step, 0);
      rows[row] = (row_visits){turn + 1, step};
    }
  }
  return early;
}

bool deal_turns(int32_t *turns, const layout_view *v, const int32_t *col_order, row_visits *room) {
  int64_t allowance = v->count / 4;  // for the ends of a band
  for (int32_t entry = 0; entry < v->batch && allowance >= 0; entry++) {
    int64_t early = deal_entry(turns, v, entry, col_order + (int64_t)entry * v->block_cols, room);
    allowance = early < 0 ? -1 : allowance - early;
  }
  return allowance >= 0;
}
