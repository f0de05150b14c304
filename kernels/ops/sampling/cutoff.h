// Top-k and top-p without a sort, by radix selection. The CPU and the GPU share all of it but the
// filling of histograms.
//
// Tokens have ranks, of which no two are equal, and those that stay are those from some rank up:
// the cutoff. A histogram of the whole row leaves a window of bins in which the cutoff can lie.
// Histograms of ever narrower ranges of the ranks in that window then find it. They hold counts and
// fixed-point masses, so the order of the additions does not matter.
#ifndef GK_KERNELS_OPS_SAMPLING_CUTOFF_H
#define GK_KERNELS_OPS_SAMPLING_CUTOFF_H

#include "ops/sampling/common.h"

HOST_DEVICE bool has_cutoff(const sample_args *args) {
  return args->top_k > 0 || args->top_p < 1;
}

// ---- Ranks and masses ----

#define LAST_ID ((1 << TOKEN_BITS) - 1)

// An integer that sorts as the logit does. The two zeros tie.
HOST_DEVICE uint32_t logit_order(float logit) {
  uint32_t bits = float_bits(logit + 0.0F);
  return bits ^ ((uint32_t)((int32_t)bits >> 31) | 0x80000000U);
}

// Of equal logits, the one with the lower id has the higher rank.
HOST_DEVICE uint64_t rank_of(float logit, int32_t id) {
  return (uint64_t)logit_order(logit) << TOKEN_BITS | (uint32_t)(LAST_ID - id);
}

HOST_DEVICE float ranked_logit(uint64_t rank) {
  uint32_t order = (uint32_t)(rank >> TOKEN_BITS);
  return bits_float(order >> 31 ? order ^ 0x80000000U : ~order);
}

HOST_DEVICE int32_t ranked_id(uint64_t rank) {
  return LAST_ID - (int32_t)(rank & LAST_ID);
}

// The logarithm of a token's chance over that of the likeliest, whose logit is `top`.
HOST_DEVICE float log_weight(const sample_args *args, float logit, float top) {
  return (float)(((double)logit - (double)top) * args->inverse_temperature);
}

// The likeliest token has a mass of 2^MASS_BITS. A token below the least log weight would have less
// than 1, and no noise could make it win, so it is left out from the start.
#define MASS_BITS (63 - TOKEN_BITS)
#define LEAST_LOG_WEIGHT (-27.0F)

// 2^MASS_BITS e^z, for a log weight z that is not below the least. Its integer part is the mass.
HOST_DEVICE float real_mass(float z) {
  float whole = fmaf(z, LOG2_EF, 0x1.8p23F) - 0x1.8p23F, f = fmaf(whole, -LN_2F, z);
  float high = fmaf(f, fmaf(f, fmaf(f, 1 / 720.0F, 1 / 120.0F), 1 / 24.0F), 1 / 6.0F);
  float series = fmaf(f, fmaf(f, fmaf(f, high, 0.5F), 1), 1);
  return bits_float(float_bits(series) + ((uint32_t)((int32_t)whole + MASS_BITS) << 23));
}

HOST_DEVICE uint64_t mass_of(float z) {
  return (uint64_t)(int64_t)real_mass(z);
}

// ---- Histograms ----

#define BIN_BITS 10
#define BINS (1 << BIN_BITS)

// Lower bins hold higher ranks. The functions below take running sums: each bin with all before it.
typedef struct {
  uint64_t mass[BINS];
  uint32_t count[BINS];
} histogram;

// Some tokens together. As a goal, it is reached when either field is.
typedef struct {
  uint64_t mass;
  uint32_t count;
} tally;

HOST_DEVICE tally count_goal(int64_t count) {
  tally goal = {UINT64_MAX, (uint32_t)count};
  return goal;
}

// At least 1, so that the likeliest token stays.
HOST_DEVICE tally mass_goal(double share, uint64_t mass) {
  uint64_t part = (uint64_t)ceil(share * (double)mass);
  if (part > mass) part = mass;
  tally goal = {part > 0 ? part : 1, UINT32_MAX};
  return goal;
}

// `start`, and the bins before `bin`.
HOST_DEVICE tally tally_before(const histogram *sums, int bin, tally start) {
  if (bin > 0) start.mass += sums->mass[bin - 1], start.count += sums->count[bin - 1];
  return start;
}

// The first bin with which `start` reaches the goal.
HOST_DEVICE int bin_of_goal(const histogram *sums, tally start, tally goal) {
  int bin = 0;
  for (int step = BINS / 2; step > 0; step /= 2) {
    tally t = tally_before(sums, bin + step, start);
    if (t.mass < goal.mass && t.count < goal.count) bin += step;
  }
  return bin;
}

// ---- The window ----

// A bin in the histogram of a whole row, from the bits of a float: 128 bins for each doubling of
// the distance from the top plus a half. The last bin has all from a distance of 127 on.
HOST_DEVICE int row_bin(float logit, float top) {
  uint32_t bin = (float_bits(top - logit + 0.5F) - float_bits(0.5F)) >> 16;
  return (int)(bin < BINS ? bin : BINS - 1);
}

// The tokens of the bins before `first` stay, and those after `last` do not.
typedef struct {
  int first, last;
  tally before, total;  // the bins before `first`, and all
} window;

HOST_DEVICE tally top_k_goal(const sample_args *args, tally total) {
  return count_goal(min64(args->top_k, total.count));
}

// After top-k, top-p takes a share of a mass that is not known yet. It is above the mass before the
// last bin.
HOST_DEVICE window find_window(const sample_args *args, const histogram *sums) {
  tally none = {0, 0};
  window w = {0, 0, none, tally_before(sums, BINS, none)};
  uint64_t least_mass = w.total.mass;
  if (args->top_k > 0) {
    w.first = w.last = bin_of_goal(sums, none, top_k_goal(args, w.total));
    least_mass = tally_before(sums, w.last, none).mass;
  }
  if (args->top_p < 1) w.first = bin_of_goal(sums, none, mass_goal(args->top_p, least_mass));
  if (args->top_k == 0) w.last = w.first;
  w.before = tally_before(sums, w.first, none);
  return w;
}

// ---- The search within the window ----

// The token that reaches the goal has a rank from `low` to `high`. Those above are `before`.
typedef struct {
  uint64_t low, high;
  tally before;
} rank_range;

typedef struct {
  rank_range whole, range;
  tally goal;
} cutoff_search;

// `low` and `high` are the extreme ranks in the window.
HOST_DEVICE cutoff_search start_search(const sample_args *args, const window *w, uint64_t low,
                                       uint64_t high) {
  rank_range whole = {low, high, w->before};
  cutoff_search s = {
      whole, whole,
      args->top_k > 0 ? top_k_goal(args, w->total) : mass_goal(args->top_p, w->total.mass)};
  return s;
}

// A bin of the range's histogram is 2^shift ranks wide.
HOST_DEVICE int range_shift(const rank_range *r) {
  uint64_t excess = (r->high - r->low) >> BIN_BITS;
#ifdef __CUDA_ARCH__
  return 64 - __clzll((long long)excess);
#else
  return excess == 0 ? 0 : 64 - __builtin_clzll(excess);
#endif
}

// -1 for a rank outside the range.
HOST_DEVICE int range_bin(const rank_range *r, uint64_t rank) {
  return rank < r->low || rank > r->high ? -1 : (int)((r->high - rank) >> range_shift(r));
}

// Takes the histogram of the search's range, and narrows the range to one bin. Returns whether the
// search needs another histogram. If it does not, range.low is the cutoff.
HOST_DEVICE bool advance_search(const sample_args *args, cutoff_search *s, const histogram *sums) {
  rank_range *r = &s->range;
  int shift = range_shift(r), bin = bin_of_goal(sums, r->before, s->goal);
  tally through = tally_before(sums, bin + 1, r->before);
  uint64_t reach = ((uint64_t)1 << shift) - 1;
  r->before = tally_before(sums, bin, r->before);
  r->high -= (uint64_t)bin << shift;
  if (r->high - r->low > reach) r->low = r->high - reach;
  bool is_found = through.count == r->before.count + 1 || through.count == s->goal.count;
  if (!is_found && shift > 0) return true;
  if (s->goal.mass != UINT64_MAX || args->top_p == 1) return false;
  s->whole.low = r->low;  // that was top-k, and top-p follows
  s->range = s->whole;
  s->goal = mass_goal(args->top_p, through.mass);
  return true;
}

#endif
