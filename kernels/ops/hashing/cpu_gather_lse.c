// gather_lse by look-up tables, for x [rows, bits, 2] against `columns` codes.
//
// A score takes one look-up for each byte of the code, instead of one addition for each bit. Its
// weight goes into one histogram bin for each byte, and the sums for each bit are derived from the
// histograms at the end. A task takes LANES rows, one in each SIMD lane, and one part of the codes.
// It goes over them twice: for the largest exponents, and then for the weights. Scores and sums are
// f64.
#include "common/activation.h"
#include "cpu/cpu.h"
#include "ops/hashing/common.h"

#define LANES 8
#define BYTE_VALUES 256
#define RUN 64  // codes that go through each step together

// With few rows, the codes are split too, to occupy the threads. The split depends on the shape
// alone.
#define WANTED_TASKS 64
#define SHORTEST_PART 8192

#define EACH_LANE(lane) _Pragma("omp simd") for (int64_t lane = 0; lane < LANES; lane++)

typedef struct {
  double score[LANES];
  double weight[SIDES * LANES];
} byte_entry;

typedef struct {
  const gather_lse_args *args;
  lse_parts parts;
  int bytes;
} plan;

typedef struct {
  const gather_lse_args *args;
  int bytes;
  byte_entry *table;  // [bytes, BYTE_VALUES]
  int64_t first, end;
  int64_t label[LANES], set[MAX_SET_WORDS][LANES];  // of the rows: one or the other
  int64_t positives[LANES];
  double bound[LANES], shift[SIDES][LANES];
} task;

static inline byte_entry *entries_of(const task *t, int byte) {
  return t->table + (ptrdiff_t)byte * BYTE_VALUES;
}

static inline uint8_t byte_of(int64_t code, int byte) {
  return (uint8_t)((uint64_t)code >> 8 * byte);
}

static double half_difference(const gather_lse_args *args, int64_t row, int bit) {
  if (bit >= args->bits) return 0;
  int64_t at = 2 * (row * args->bits + bit);
  double zero = load_float(args->x, args->dtype, at),
         one = load_float(args->x, args->dtype, at + 1);
  return (one - zero) * args->scale * (LOG2_E / 2);
}

// Spare lanes repeat the last row.
VECTORISED static void fill_table(task *t, int64_t first_row) {
  memset(t->table, 0, (size_t)t->bytes * BYTE_VALUES * sizeof *t->table);
  for (int bit = 0; bit < 8 * t->bytes; bit++) {
    double h[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      h[lane] = half_difference(t->args, min64(first_row + lane, t->args->rows - 1), bit);
      t->bound[lane] += fabs(h[lane]);
    }
    byte_entry *clear = entries_of(t, bit / 8), *set = clear + (1 << bit % 8);
    for (int lower = 0; lower < 1 << bit % 8; lower++) {
      EACH_LANE(lane) {
        set[lower].score[lane] = clear[lower].score[lane] + h[lane];
        clear[lower].score[lane] -= h[lane];
      }
    }
  }
}

typedef struct {
  _Alignas(64) double scores[RUN][LANES];
  int64_t matches[RUN][LANES];  // not 0 for a positive
  int64_t codes[RUN];
  int count;
} code_run;

static void load_run(int64_t *to, integer_list list, int64_t first, int count) {
  load_integer_span(to, element_at(list.data, list.dtype, first), list.dtype, 1, count);
}

static inline uint32_t set_word(const gather_lse_args *args, integer_list sets, int64_t index,
                                int word) {
  uint32_t bits;
  memcpy(&bits, element_at(sets.data, GK_I32, index * args->set_words + word), sizeof bits);
  return bits;
}

// Spare lanes repeat the last row.
static void load_row_labels(task *t, int64_t first_row) {
  const gather_lse_args *args = t->args;
  const integer_list labels = args->row_labels;
  for (int lane = 0; lane < LANES; lane++) {
    int64_t row = min64(first_row + lane, args->rows - 1);
    if (!args->set_words) t->label[lane] = load_integer(labels.data, labels.dtype, row);
    for (int word = 0; word < args->set_words; word++) {
      t->set[word][lane] = set_word(args, labels, row, word);
    }
  }
}

VECTORISED static void match_labels(const task *t, int64_t first, code_run *restrict run) {
  int64_t labels[RUN];
  load_run(labels, t->args->code_labels, first, run->count);
  for (int j = 0; j < run->count; j++) {
    EACH_LANE(lane) run->matches[j][lane] = labels[j] == t->label[lane];
  }
}

VECTORISED static void match_sets(const task *t, int64_t first, code_run *restrict run) {
  memset(run->matches, 0, sizeof run->matches);
  for (int word = 0; word < t->args->set_words; word++) {
    for (int j = 0; j < run->count; j++) {
      const int64_t bits = set_word(t->args, t->args->code_labels, first + j, word);
      EACH_LANE(lane) run->matches[j][lane] |= bits & t->set[word][lane];
    }
  }
}

VECTORISED static void score_run(const task *t, int64_t first, code_run *restrict run) {
  const int count = run->count = (int)min64(RUN, t->end - first);
  load_run(run->codes, t->args->codes, first, count);
  (t->args->set_words ? match_sets : match_labels)(t, first, run);
  memset(run->scores, 0, sizeof run->scores);
  for (int byte = 0; byte < t->bytes; byte++) {
    const byte_entry *entries = entries_of(t, byte);
    for (int j = 0; j < count; j++) {
      const double *score = entries[byte_of(run->codes[j], byte)].score;
      EACH_LANE(lane) run->scores[j][lane] += score[lane];
    }
  }
}

VECTORISED static void find_shifts(task *t) {
  double most[LANES], least[LANES];
  int64_t positives[LANES] = {0};
  EACH_LANE(lane) most[lane] = -FLT_MAX, least[lane] = FLT_MAX;
  for (int64_t first = t->first; first < t->end; first += RUN) {
    code_run run;
    score_run(t, first, &run);
    for (int j = 0; j < run.count; j++) {
      EACH_LANE(lane) {
        double z = run.scores[j][lane];
        double negative = run.matches[j][lane] ? -FLT_MAX : z;
        double positive = run.matches[j][lane] ? z : FLT_MAX;
        most[lane] = negative > most[lane] ? negative : most[lane];
        least[lane] = positive < least[lane] ? positive : least[lane];
        positives[lane] += run.matches[j][lane] != 0;
      }
    }
  }
  // lse_totals stores a shift as f32, so it is rounded before the weights use it. From 2^24 up it
  // is not, since the rounding error could then overflow the weights.
  for (int lane = 0; lane < LANES; lane++) {
    t->positives[lane] = positives[lane];
    t->shift[NEGATIVES][lane] = fabs(most[lane]) < 0x1p24 ? (float)most[lane] : most[lane];
    t->shift[POSITIVES][lane] = fabs(least[lane]) < 0x1p24 ? (float)-least[lane] : -least[lane];
  }
}

VECTORISED static void accumulate_run(const task *t, int64_t first) {
  code_run run;
  score_run(t, first, &run);
  float weights[RUN * LANES] = {0};
  for (int64_t j = 0; j < run.count; j++) {
    EACH_LANE(lane) {
      double negative = run.scores[j][lane] - t->shift[NEGATIVES][lane];
      double positive = -run.scores[j][lane] - t->shift[POSITIVES][lane];
      double exponent = run.matches[j][lane] ? positive : negative;
      weights[j * LANES + lane] = (float)(LN_2 * exponent);
    }
  }
#pragma omp simd
  for (int i = 0; i < run.count * LANES; i++) weights[i] = exp_float(weights[i]);
  double sided[RUN][SIDES * LANES];
  for (int64_t j = 0; j < run.count; j++) {
    EACH_LANE(lane) {
      double weight = weights[j * LANES + lane];
      double positive = run.matches[j][lane] ? weight : 0;
      sided[j][NEGATIVES * LANES + lane] = weight - positive;
      sided[j][POSITIVES * LANES + lane] = positive;
    }
  }
  for (int byte = 0; byte < t->bytes; byte++) {
    byte_entry *entries = entries_of(t, byte);
    for (int j = 0; j < run.count; j++) {
      double *bins = entries[byte_of(run.codes[j], byte)].weight;
#pragma omp simd
      for (int i = 0; i < SIDES * LANES; i++) bins[i] += sided[j][i];
    }
  }
}

// Derives each bit's sums from the histograms. From a byte's top bit down, the bins with the bit
// set are added to those with it clear. The first bin is then the total.
VECTORISED static void store_part(const task *t, int rows, lse_totals *totals,
                                  lse_moments *moments) {
  int bits = t->args->bits;
  for (int bit = 8 * t->bytes - 1; bit >= 0; bit--) {
    byte_entry *clear = entries_of(t, bit / 8), *set = clear + (1 << bit % 8);
    for (int side = 0; side < SIDES; side++) {
      double moment[LANES] = {0};
      for (int lower = 0; lower < 1 << bit % 8; lower++) {
        EACH_LANE(lane) {
          moment[lane] +=
              set[lower].weight[side * LANES + lane] - clear[lower].weight[side * LANES + lane];
          clear[lower].weight[side * LANES + lane] += set[lower].weight[side * LANES + lane];
        }
      }
      for (int lane = 0; lane < rows && bit < bits; lane++) {
        moments[lane * bits + bit].of[side] = (float)moment[lane];
      }
    }
  }
  for (int lane = 0; lane < rows; lane++) {
    totals[lane].positives = (int)t->positives[lane];
    for (int side = 0; side < SIDES; side++) {
      totals[lane].shift[side] = t->bound[lane] < SCORE_LIMIT ? (float)t->shift[side][lane] : NAN;
      totals[lane].total[side] = (float)t->table->weight[side * LANES + lane];
    }
  }
}

static void run_task(const row_worker *worker, int64_t index) {
  const plan *p = worker->args;
  const gather_lse_args *args = p->args;
  int64_t part = index % p->parts.count, row = index / p->parts.count * LANES;
  task t = {args, p->bytes, worker->workspace, args->columns * part / p->parts.count,
            args->columns * (part + 1) / p->parts.count};
  load_row_labels(&t, row);
  fill_table(&t, row);
  find_shifts(&t);
  for (int64_t j = t.first; j < t.end; j += RUN) accumulate_run(&t, j);
  int64_t at = part * args->rows + row;
  store_part(&t, (int)min64(LANES, args->rows - row), p->parts.totals + at,
             p->parts.moments + at * args->bits);
}

// Merges the parts in order, with the rescaling of an online softmax.
static void finish_parts(const gather_lse_args *args, lse_parts parts, int64_t row, int bit) {
  lse_totals t = {{-FLT_MAX, -FLT_MAX}, {0, 0}, 0};
  lse_moments m = {{0, 0}};
  for (int part = 0; part < parts.count; part++) {
    int64_t at = part * args->rows + row;
    lse_totals more = parts.totals[at];
    lse_moments moments = parts.moments[at * args->bits + bit];
    t.positives += more.positives;
    for (int side = 0; side < SIDES; side++) {
      float shift = fmaxf(t.shift[side], more.shift[side]);
      float kept = exp2f(t.shift[side] - shift), added = exp2f(more.shift[side] - shift);
      t.shift[side] = shift;
      t.total[side] = t.total[side] * kept + more.total[side] * added;
      m.of[side] = m.of[side] * kept + moments.of[side] * added;
    }
  }
  finish_loss(args, row, bit, t, m);
}

static void finish_row(const row_worker *worker, int64_t row) {
  const plan *p = worker->args;
  int bits = p->args->bit_grads ? p->args->bits : 1;
  for (int bit = 0; bit < bits; bit++) finish_parts(p->args, p->parts, row, bit);
}

gk_status cpu_gather_lse(queue *q, const gather_lse_args *args) {
  int64_t groups = ceil_div(args->rows, LANES);
  int64_t parts = max64(1, min64(WANTED_TASKS / groups, args->columns / SHORTEST_PART));
  plan p = {args, {(int)parts}, (int)ceil_div(args->bits, 8)};
  if (!allocate_parts(q, args, &p.parts)) return GK_ERROR_MEMORY;
  size_t table_bytes = (size_t)p.bytes * BYTE_VALUES * sizeof(byte_entry);
  int64_t cost = LANES * (args->columns / parts + BYTE_VALUES);
  gk_status status = for_each_row(q, groups * parts, cost, table_bytes, run_task, &p);
  return status == GK_OK ? for_each_row(q, args->rows, args->bits, 0, finish_row, &p) : status;
}

static void store_gradients(task_range r) {
  const gather_lse_backward_args *args = r.args;
  FOR_RANGE (row, r) {
    for (int bit = 0; bit < args->bits; bit++) store_bit_gradient(args, row, bit);
  }
}

gk_status cpu_gather_lse_backward(queue *q, const gather_lse_backward_args *args) {
  parallel_for(q, args->rows, args->rows * args->bits, store_gradients, args);
  return GK_OK;
}
