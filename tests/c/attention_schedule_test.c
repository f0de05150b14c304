// The columns of a layout take their turns at each row of dq in one order, and never deadlock.
#include "ops/attention/schedule.h"
#include "support.h"

enum { BATCH = 2, SIDE = 48, LINES = BATCH * SIDE, MOST_TILES = LINES * SIDE, MOST_BLOCKS = 40 };

// A band from `left` tiles before the diagonal to `right` after it, inside documents of `length`
// tiles. Of the tiles off the diagonal, `percent` are kept.
typedef struct {
  int32_t left, right, length, percent;
} pattern;

typedef struct {
  uint64_t seed;
  int32_t row_start[LINES + 1], col_start[LINES + 1], col_row[MOST_TILES];
  int32_t order[LINES], turns[MOST_TILES];
  layout_view view;
} schedule;

static int32_t below(schedule *s, int32_t limit) {
  s->seed = s->seed * 6364136223846793005U + 1442695040888963407U;
  return (int32_t)(s->seed >> 33) % limit;
}

static bool deal(schedule *s, pattern p) {
  int32_t count = 0, lengths[LINES] = {0};
  for (int32_t list = 0; list < LINES; list++) {
    for (int32_t row = 0, col = list % SIDE; row < SIDE; row++) {
      bool is_near = row - col <= p.left && col - row <= p.right;
      bool is_kept = row == col || below(s, 100) < p.percent;
      if (!is_near || !is_kept || row / p.length != col / p.length) continue;
      s->col_row[count++] = row;
      lengths[list - col + row]++;
    }
    s->col_start[list + 1] = count;
  }
  for (int32_t line = 0; line < LINES; line++) {
    s->row_start[line + 1] = s->row_start[line] + lengths[line];
  }
  s->view = (layout_view){.batch = BATCH,
                          .block_rows = SIDE,
                          .block_cols = SIDE,
                          .count = count,
                          .row_start = s->row_start,
                          .col_start = s->col_start,
                          .col_row = s->col_row};
  rank_lines(s->order, s->col_start, BATCH, SIDE, (ranked_line[SIDE]){0});
  return deal_turns(s->turns, &s->view, s->order, (row_visits[SIDE]){0});
}

typedef struct {
  int32_t entry, first, left;
} column_walk;

// Thread blocks claim the columns in order. Some block must always be able to take a step.
static void run_blocks(schedule *s, int32_t blocks) {
  column_walk walks[MOST_BLOCKS] = {0};
  int32_t had[LINES] = {0}, claimed = 0;
  for (int32_t done = 0; done < s->view.count; done++) {
    bool has_stepped = false;
    for (int32_t i = 0, start = below(s, blocks); i < blocks && !has_stepped; i++) {
      column_walk *w = &walks[(start + i) % blocks];
      while (w->left == 0 && claimed < LINES) {
        int32_t entry = claimed % BATCH, rank = claimed / BATCH;
        const int32_t *list = s->col_start + entry * SIDE + s->order[entry * SIDE + rank];
        *w = (column_walk){entry, list[0], list[1] - list[0]};
        claimed++;
      }
      if (w->left == 0) continue;
      int32_t n = w->first + w->left - 1, line = w->entry * SIDE + s->col_row[n];
      if (s->turns[n] / 2 != had[line]) continue;
      had[line]++;
      assert_int_equal(s->turns[n] % 2, had[line] == s->row_start[line + 1] - s->row_start[line]);
      w->left--;
      has_stepped = true;
    }
    assert_true(has_stepped);
  }
}

static void usual_layouts_take_turns(void **state) {
  static schedule s = {1};
  const pattern patterns[] = {{SIDE, 0, SIDE, 100}, {SIDE, SIDE, SIDE, 100}, {8, 0, SIDE, 100},
                              {3, 3, SIDE, 100},    {SIDE, 0, 13, 100},      {0, 0, SIDE, 100}};
  for (size_t i = 0; i < sizeof patterns / sizeof patterns[0]; i++) {
    assert_true(deal(&s, patterns[i]));
    for (int32_t blocks = 1; blocks <= MOST_BLOCKS; blocks += 3) run_blocks(&s, blocks);
  }
}

static void scattered_and_empty_rows_do_not(void **state) {
  static schedule s = {2};
  assert_false(deal(&s, (pattern){SIDE, SIDE, SIDE, 15}));
  assert_false(deal(&s, (pattern){SIDE, -1, SIDE, 100}));
}

static void random_layouts_finish(void **state) {
  static schedule s = {3};
  int32_t dealt = 0;
  for (int round = 0; round < 300; round++) {
    pattern p = {.left = below(&s, SIDE)};
    p.right = below(&s, 3);
    p.length = 1 + below(&s, SIDE);
    p.percent = 100 - below(&s, 12);
    if (!deal(&s, p)) continue;
    run_blocks(&s, 1 + below(&s, MOST_BLOCKS));
    dealt++;
  }
  assert_in_range(dealt, 30, 300);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(usual_layouts_take_turns),
      cmocka_unit_test(scattered_and_empty_rows_do_not),
      cmocka_unit_test(random_layouts_finish),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
