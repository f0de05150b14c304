// Tile schedules for grouped GEMM: which output tile of which problem a number stands for. The CPU,
// portable and sm90 kernels all use these functions, and the C tests prove them on the host.
//
// A schedule numbers slots. Each holds one tile or, where the sizes that only the device knows
// leave it unused, none. So the host can size the grid without reading the sizes, and finding a
// tile needs no table but the groups' offsets.
#ifndef GK_KERNELS_OPS_GEMM_SCHEDULE_H
#define GK_KERNELS_OPS_GEMM_SCHEDULE_H

#include "common/numeric.h"
#include "ops/gemm/args.h"

// The largest tile. Tile heights are multiples of `unit`, but for the last of a problem.
typedef struct {
  int32_t height, width, unit;
} tiling;

// The part of an operand that a tile reads: its corner, and how many rows from there are its own.
typedef struct {
  int32_t row, col, rows;
} window;

typedef struct {
  int32_t problem, group;
  int32_t row, col, rows, cols;  // in the output
  int32_t k;                     // the length of the reduction
  window a, b;
  int32_t first_term, first_out_block;  // a block-sparse tile has these in place of windows
} tile;

typedef struct {
  gemm_kind kind;
  tiling tiling;
  int64_t slots;
  int32_t count;                     // of groups, or of listed problems
  const int32_t *offsets, *by_size;  // for groups
  const int64_t *first_slot;         // for a list, else NULL
} schedule;

// In EPILOGUE_SWIGLU a tile's columns alternate between runs of this many gates and their values.
#define PAIR_RUN 32

// Rasterisation: tiles go down a band of at most this many rows of tiles before they move right, so
// that those in flight at one time share their operands in L2.
#define BAND_TILES 16

HOST_DEVICE int32_t ceil_div32(int32_t size, int32_t part) {
  return (int32_t)(((uint32_t)size + (uint32_t)part - 1) / (uint32_t)part);
}

HOST_DEVICE int32_t min32(int32_t a, int32_t b) {
  return a < b ? a : b;
}

HOST_DEVICE int32_t output_rows(gemm_form form, const gemm_problem *p) {
  return form == FORM_TN ? p->a.cols : p->a.rows;
}

HOST_DEVICE int32_t gemm_k(gemm_form form, const gemm_problem *p) {
  return form == FORM_TN ? p->a.rows : p->a.cols;
}

// The tiles of an output of m rows.
HOST_DEVICE int64_t tile_count(tiling shape, int32_t m, int32_t n) {
  return (int64_t)ceil_div32(m, shape.height) * ceil_div32(n, shape.width);
}

// Places tile `number` of an m by n output. The rows are shared out evenly, since a short last
// tile would load as much of b as a full one.
HOST_DEVICE void place_tile(tiling shape, int32_t m, int32_t n, int32_t number, tile *t) {
  int32_t down = ceil_div32(m, shape.height), across = ceil_div32(n, shape.width);
  int32_t band = ceil_div32(down, ceil_div32(down, BAND_TILES));
  int32_t top = number / (band * across) * band, within = number - top * across;
  int32_t band_height = min32(band, down - top), i = top + within % band_height;

  int32_t units = ceil_div32(m, shape.unit), each = units / down, taller = units % down;
  t->row = (i * each + min32(i, taller)) * shape.unit;
  t->rows = min32((each + (i < taller)) * shape.unit, m - t->row);
  t->col = within / band_height * shape.width;
  t->cols = min32(shape.width, n - t->col);
}

// Finds the windows of a placed tile, whose problem owns `a_rows` rows of a from `a_first` on.
HOST_DEVICE void open_windows(gemm_kind kind, const gemm_problem *p, int32_t a_first,
                              int32_t a_rows, tile *t) {
  int32_t n = p->out.n;
  if (kind.form == FORM_TN) {
    window a = {a_first, t->row, a_rows}, b = {a_first, t->col, a_rows};
    t->a = a;
    t->b = b;
    t->k = a_rows;
    t->row += t->group * p->a.cols;
    return;
  }
  t->k = p->a.cols;
  t->row += a_first;
  int halved = kind.epilogue == EPILOGUE_SWIGLU;  // b's window is then that of the gates
  window a = {t->row, 0, t->rows};
  window by_rows = {t->group * n + (t->col >> halved), 0, t->cols >> halved};
  window by_k = {t->group * t->k, t->col, t->k};
  t->a = a;
  t->b = kind.form == FORM_NT ? by_rows : by_k;
}

// The first slot of a listed problem, or of a group whose rows are the output's. The latter follows
// from the group's offset alone: no earlier group needs more rows of tiles than its whole ones and
// one more.
HOST_DEVICE int32_t first_slot_of(const schedule *s, int32_t across, int32_t i) {
  if (s->first_slot) return (int32_t)s->first_slot[i];
  return (s->offsets[i] / s->tiling.height + i) * across;
}

// The last problem or group that starts at or before `slot`.
HOST_DEVICE int32_t owner_of_slot(const schedule *s, int32_t across, int32_t slot) {
  int32_t low = 0, high = s->count - 1;
  while (low < high) {
    int32_t middle = high - (high - low) / 2;
    if (first_slot_of(s, across, middle) <= slot) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The tile in `slot`, if there is one. `problems` is the list, or the one grouped GEMM.
HOST_DEVICE bool schedule_tile(const schedule *s, const gemm_problem *problems, int32_t slot,
                               tile *t) {
  bool listed = s->first_slot != NULL;
  int32_t across = listed ? 0 : ceil_div32(problems->out.n, s->tiling.width), owner, number;
  if (!listed && s->kind.form == FORM_TN) {
    int32_t each = ceil_div32(problems->a.cols, s->tiling.height) * across;
    owner = s->by_size[slot / each];
    number = slot % each;
  } else {
    owner = owner_of_slot(s, across, slot);
    number = listed || s->offsets ? slot - first_slot_of(s, across, owner) : slot;
  }
  t->problem = listed ? owner : 0;
  t->group = listed ? 0 : owner;

  const gemm_problem *p = &problems[t->problem];
  int32_t n = p->out.n, a_first = s->offsets ? s->offsets[owner] : 0;
  int32_t a_rows = s->offsets ? s->offsets[owner + 1] - a_first : p->a.rows;
  int32_t m = s->kind.form == FORM_TN ? p->a.cols : a_rows;
  if (number >= tile_count(s->tiling, m, n)) return false;
  if (s->kind.epilogue == EPILOGUE_ADD && a_rows == 0) return false;
  place_tile(s->tiling, m, n, number, t);
  open_windows(s->kind, p, a_first, a_rows, t);
  return true;
}

// The stored row behind row `i` of a window, or -1 if that is not the window's own.
HOST_DEVICE int64_t window_row(const matrix *x, window w, int32_t i) {
  if (i >= w.rows) return -1;
  return x->gather ? x->gather[w.row + i] : w.row + i;
}

// The same for b in EPILOGUE_SWIGLU, where `i` is a column of the tile.
HOST_DEVICE int64_t paired_row(window w, int32_t n, int32_t i) {
  int32_t gate = i / (2 * PAIR_RUN) * PAIR_RUN + i % PAIR_RUN;
  return gate < w.rows ? w.row + gate + (i / PAIR_RUN % 2) * (n / 2) : -1;
}

// ---- Making schedules, on the host ----

static inline schedule grouped_schedule(const grouped_gemm_args *args, tiling shape) {
  const gemm_problem *p = &args->problem;
  int64_t row_slots =
      args->kind.form == FORM_TN       ? (int64_t)args->groups * ceil_div32(p->a.cols, shape.height)
      : p->a.rows > 0 && args->offsets ? (int64_t)p->a.rows / shape.height + args->groups
                                       : ceil_div32(p->a.rows, shape.height);
  schedule s = {args->kind,   shape,         row_slots * ceil_div32(p->out.n, shape.width),
                args->groups, args->offsets, args->by_size,
                NULL};
  return s;
}

// Fills in `first_slot`, which has an entry per problem.
static inline schedule list_schedule(const gemm_list_args *args, tiling shape,
                                     int64_t *first_slot) {
  schedule s = {args->kind, shape, 0, args->count, NULL, NULL, first_slot};
  for (int32_t i = 0; i < args->count; i++) {
    const gemm_problem *p = &args->problems[i];
    first_slot[i] = s.slots;
    s.slots += tile_count(shape, output_rows(args->kind.form, p), p->out.n);
  }
  return s;
}

static inline gk_status check_slots(queue *q, const schedule *s) {
  if (s->slots <= MAX_GEMM_SIZE) return GK_OK;
  return queue_fail(q, GK_ERROR_ARGUMENT, "too many tiles for one launch: %lld",
                    (long long)s->slots);
}

#endif
