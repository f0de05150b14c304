// Sampling on the CPU. A thread takes a row, finds its largest logit, then its cutoff as cutoff.h
// describes, and then draws. The draw makes random words for a whole stretch of tokens in a
// vectorised loop, but takes logarithms only for the few whose word could let them take the lead.
#include "cpu/cpu.h"
#include "ops/sampling/cutoff.h"

#define STRETCH 256

typedef struct {
  const sample_args *args;
  sample_row row;
  float top;  // the largest logit
} cpu_row;

typedef struct {
  histogram histogram;
  uint64_t ranks[];  // of the tokens in the window
} cutoff_workspace;

// The logits from `first` on, and how many of them there are, up to `most`.
static const float *view_logits(const cpu_row *r, int64_t first, int most, float *buffer,
                                int *count) {
  *count = (int)min64(most, r->args->length - first);
  return view_span(buffer, element_at(r->row.logits, r->row.dtype, first), r->row.dtype, 1, *count);
}

// Moves `at` to the next mark that is 1, if there is one.
static bool next_mark(const char *marks, int count, int *at) {
  const char *mark = memchr(marks + *at + 1, 1, (size_t)(count - *at - 1));
  if (mark) *at = (int)(mark - marks);
  return mark != NULL;
}

// ---- The largest logit ----

VECTORISED FLATTENED static uint32_t highest_logit_order(const float *x, int count) {
  uint32_t highest = 0;
  for (int i = 0; i < count; i++) {
    uint32_t order = logit_order(nan_as_infinity(x[i]));
    highest = order > highest ? order : highest;
  }
  return highest;
}

static contender find_top(const cpu_row *r) {
  float buffer[SPAN];
  uint32_t highest = 0;
  int64_t found = 0;
  int count, at = 0;
  for (int64_t first = 0; first < r->args->length; first += SPAN) {
    const float *x = view_logits(r, first, SPAN, buffer, &count);
    uint32_t order = highest_logit_order(x, count);
    if (order > highest) highest = order, found = first;
  }
  const float *x = view_logits(r, found, SPAN, buffer, &count);
  while (at < count - 1 && logit_order(nan_as_infinity(x[at])) != highest) at++;
  return (contender){nan_as_infinity(x[at]), 0, (int32_t)(found + at)};
}

// ---- The cutoff ----

static void accumulate(histogram *h) {
  for (int bin = 1; bin < BINS; bin++) {
    h->mass[bin] += h->mass[bin - 1];
    h->count[bin] += h->count[bin - 1];
  }
}

// A token that is left out gets no mass.
VECTORISED FLATTENED static void weigh_logits(const cpu_row *r, const float *restrict x, int count,
                                              int *restrict bins, float *restrict masses) {
  for (int i = 0; i < count; i++) {
    float z = log_weight(r->args, x[i], r->top);
    bool is_left_out = z < LEAST_LOG_WEIGHT;
    float mass = real_mass(is_left_out ? 0 : z);
    bins[i] = row_bin(x[i], r->top);
    masses[i] = is_left_out ? 0 : mass;
  }
}

static void fill_from_row(const cpu_row *r, histogram *h) {
  float buffer[SPAN], masses[SPAN];
  int bins[SPAN], count;
  memset(h, 0, sizeof *h);
  for (int64_t first = 0; first < r->args->length; first += SPAN) {
    const float *x = view_logits(r, first, SPAN, buffer, &count);
    weigh_logits(r, x, count, bins, masses);
    for (int i = 0; i < count; i++) {
      h->mass[bins[i]] += (uint64_t)(int64_t)masses[i];
      h->count[bins[i]] += masses[i] > 0;
    }
  }
  accumulate(h);
}

VECTORISED FLATTENED static void mark_window(const cpu_row *r, window w, const float *restrict x,
                                             int count, char *restrict marks) {
  for (int i = 0; i < count; i++) {
    int bin = row_bin(x[i], r->top);
    marks[i] = (char)((bin >= w.first) & (bin <= w.last));
  }
}

static int64_t list_window(const cpu_row *r, window w, uint64_t *ranks) {
  float buffer[SPAN];
  char marks[SPAN];
  int64_t listed = 0;
  int count;
  for (int64_t first = 0; first < r->args->length; first += SPAN) {
    const float *x = view_logits(r, first, SPAN, buffer, &count);
    mark_window(r, w, x, count, marks);
    for (int i = -1; next_mark(marks, count, &i);) {
      if (log_weight(r->args, x[i], r->top) < LEAST_LOG_WEIGHT) continue;
      ranks[listed++] = rank_of(x[i], (int32_t)first + i);
    }
  }
  return listed;
}

VECTORISED FLATTENED static void fill_from_ranks(const cpu_row *r, rank_range range,
                                                 const uint64_t *ranks, int64_t count,
                                                 histogram *h) {
  memset(h, 0, sizeof *h);
  for (int64_t i = 0; i < count; i++) {
    int bin = range_bin(&range, ranks[i]);
    if (bin < 0) continue;
    h->mass[bin] += mass_of(log_weight(r->args, ranked_logit(ranks[i]), r->top));
    h->count[bin]++;
  }
  accumulate(h);
}

static uint64_t find_cutoff(const cpu_row *r, cutoff_workspace *work) {
  fill_from_row(r, &work->histogram);
  window w = find_window(r->args, &work->histogram);
  int64_t count = list_window(r, w, work->ranks);
  uint64_t low = UINT64_MAX, high = 0;
  for (int64_t i = 0; i < count; i++) {
    if (work->ranks[i] < low) low = work->ranks[i];
    if (work->ranks[i] > high) high = work->ranks[i];
  }
  cutoff_search search = start_search(r->args, &w, low, high);
  do {
    fill_from_ranks(r, search.range, work->ranks, count, &work->histogram);
  } while (advance_search(r->args, &search, &work->histogram));
  return search.range.low;
}

// ---- The draw ----

// Makes a stretch's words, and marks the tokens whose log weight and noise might reach `lead`.
VECTORISED FLATTENED static void mark_contenders(const cpu_row *r, int64_t first,
                                                 const float *restrict x, int count, float lead,
                                                 uint32_t *restrict words, char *restrict marks) {
  for (int64_t i = 0; i < STRETCH / PHILOX_WORDS; i++) {
    philox_block block = philox(r->row.key, first / PHILOX_WORDS + i);
    for (int j = 0; j < PHILOX_WORDS; j++) words[i * PHILOX_WORDS + j] = block.word[j];
  }
  for (int i = 0; i < count; i++) {
    marks[i] = (char)(log_weight(r->args, x[i], r->top) + noise_bound(words[i]) >= lead);
  }
}

static contender draw_token(const cpu_row *r, int32_t top_id, uint64_t cutoff) {
  float buffer[STRETCH];
  uint32_t words[STRETCH];
  char marks[STRETCH];
  contender best = contend_alone(r->args, r->row.key, r->top, top_id);
  float lead = best.noise;
  int count;
  for (int64_t first = 0; first < r->args->length; first += STRETCH) {
    const float *x = view_logits(r, first, STRETCH, buffer, &count);
    if (cutoff > 0 && highest_logit_order(x, count) < cutoff >> TOKEN_BITS) continue;
    mark_contenders(r, first, x, count, lead, words, marks);
    for (int i = -1; next_mark(marks, count, &i);) {
      int32_t id = (int32_t)first + i;
      if (rank_of(x[i], id) < cutoff) continue;
      best = better(best, contend(r->args, x[i], id, words[i]));
      if (best.id == id) lead = log_weight(r->args, x[i], r->top) + best.noise;
    }
  }
  return best;
}

static void sample_one_row(const row_worker *worker, int64_t row) {
  const sample_args *args = worker->args;
  cpu_row r = {args, find_row(args, row, is_greedy(args) ? NULL : worker->queue->rng)};
  contender best = find_top(&r);
  if (!is_greedy(args) && chosen_id(best) >= 0) {
    r.top = (float)best.score;
    best = draw_token(&r, best.id, has_cutoff(args) ? find_cutoff(&r, worker->workspace) : 0);
  }
  args->ids[row] = chosen_id(best);
}

gk_status cpu_sample(queue *q, const sample_args *args) {
  size_t bytes = sizeof(cutoff_workspace) + (size_t)args->length * sizeof(uint64_t);
  return for_each_row(q, args->rows.count, args->length + (is_greedy(args) ? 0 : STRETCH),
                      has_cutoff(args) ? bytes : 0, sample_one_row, args);
}
