// MoE top-k gating for one token: its choice of experts, their weights, and the gradient.
//
// The choice is k arg-max reductions over the experts, each among those that rank below the last. A
// team of lanes works on the token: a warp on a GPU, and a single lane on the CPU, so that both run
// the same code. Every lane of the team must make every call.
#ifndef GK_KERNELS_OPS_ROUTING_ROUTER_H
#define GK_KERNELS_OPS_ROUTING_ROUTER_H

#include "common/activation.h"
#include "ops/routing/args.h"

#ifdef __CUDACC__
#include "cuda/warp_reduce.cuh"

#define TEAM_FUNCTION static inline __device__
#define TEAM_LANES 32U
#define TEAM_LANE (threadIdx.x % TEAM_LANES)
#define TEAM_SUM(value) warp_reduce(value, sum_op())
#define TEAM_MAX(value) warp_reduce(value, max_op())
#define TEAM_MAX_WORD(word) __reduce_max_sync(ALL_LANES, word)
#define TEAM_SYNC() __syncwarp()
#define UNFUSED_ADD(a, b) __fadd_rn(a, b)  // so that every kernel that routes chooses alike
#define TEAM_ROLLED _Pragma("unroll 1")    // short code starts sooner
#else
#define TEAM_FUNCTION static inline
#define TEAM_LANES 1U
#define TEAM_LANE 0U
#define TEAM_SUM(value) (value)
#define TEAM_MAX(value) (value)
#define TEAM_MAX_WORD(word) (word)
#define TEAM_SYNC() ((void)0)
#define UNFUSED_ADD(a, b) ((a) + (b))
#define TEAM_ROLLED
#endif

// Lane l takes l, l + TEAM_LANES, and so on, below `count`.
#define TEAM_LOOP(i, count) for (uint32_t i = TEAM_LANE; i < (uint32_t)(count); i += TEAM_LANES)

// The sort keys that a lane keeps in registers between choices. Any further ones are computed
// again.
#define CACHED_KEYS 4U

TEAM_FUNCTION float logit_of(const router_logits *logits, int64_t token, uint32_t expert) {
  return load_float(logits->data, logits->dtype, token * logits->experts + expert);
}

// ---- The softmax over all experts ----

typedef struct {
  float maximum, inverse_sum;
  float expected_count;  // of an expert drawn with these probabilities
} token_softmax;

// `counts` may be NULL.
TEAM_FUNCTION token_softmax softmax_of_token(const router_logits *logits, int64_t token,
                                             const int32_t *counts) {
  float maximum = -INFINITY, sum = 0, counted = 0;
  TEAM_LOOP(expert, logits->experts) {
    float logit = logit_of(logits, token, expert);
    maximum = logit > maximum ? logit : maximum;
  }
  maximum = TEAM_MAX(maximum);
  TEAM_LOOP(expert, logits->experts) {
    float term = exp_float(logit_of(logits, token, expert) - maximum);
    sum += term;
    if (counts) counted += term * (float)counts[expert];
  }
  float inverse_sum = 1 / TEAM_SUM(sum);
  token_softmax softmax = {maximum, inverse_sum, counts ? TEAM_SUM(counted) * inverse_sum : 0};
  return softmax;
}

TEAM_FUNCTION float probability_of(token_softmax softmax, float logit) {
  return exp_float(logit - softmax.maximum) * softmax.inverse_sum;
}

// ---- Forward ----

// A sort key is a positive integer that rises with a value and, in a tie, falls with an id. No two
// are equal, so the choices are distinct whatever the logits are.
TEAM_FUNCTION uint64_t sort_key(float value, uint32_t id) {
  uint32_t bits = value == 0 ? 0 : float_bits(value);
  uint32_t rank = value != value ? UINT32_MAX : bits >> 31 ? ~bits : bits | 0x80000000U;
  return (uint64_t)rank << 32 | (uint32_t)~id;
}

TEAM_FUNCTION uint64_t better_key(uint64_t best, uint64_t key, uint64_t ceiling) {
  return key <= ceiling && key > best ? key : best;
}

TEAM_FUNCTION uint64_t team_max_key(uint64_t key) {
  uint32_t rank = (uint32_t)(key >> 32), best = TEAM_MAX_WORD(rank);
  return (uint64_t)best << 32 | TEAM_MAX_WORD(rank == best ? (uint32_t)key : 0U);
}

TEAM_FUNCTION bool has_sigmoids(gk_gate gate) {
  return gate == GK_GATE_SIGMOID || gate == GK_GATE_SIGMOID_ALL;
}

// What one token's experts are ranked by.
typedef struct {
  const route_args *args;
  int64_t token;
  bool by_score;
  token_softmax softmax;  // if the scores are probabilities
  uint64_t groups;        // a bit for each group to choose from
} ranking;

TEAM_FUNCTION float merit_of(const ranking *r, uint32_t expert) {
  float logit = logit_of(&r->args->logits, r->token, expert);
  if (!r->by_score) return logit;
  float score =
      has_sigmoids(r->args->gate) ? 1 / (1 + exp_float(-logit)) : probability_of(r->softmax, logit);
  if (score != score) return logit;  // so that the NaN behind such a softmax is chosen
  return r->args->choice_bias ? UNFUSED_ADD(score, r->args->choice_bias[expert]) : score;
}

// The sum of its best two experts' merits.
TEAM_FUNCTION float group_merit(const ranking *r, uint32_t group) {
  uint32_t size = (uint32_t)(r->args->logits.experts / r->args->groups);
  float best = -INFINITY, second = -INFINITY;
  for (uint32_t expert = group * size; expert < (group + 1) * size; expert++) {
    float merit = merit_of(r, expert);
    if (merit != merit) return merit;
    second = fmaxf(second, fminf(best, merit));
    best = fmaxf(best, merit);
  }
  return size > 1 ? best + second : best;
}

TEAM_FUNCTION uint64_t choose_groups(const ranking *r) {
  uint64_t keys[MAX_EXPERT_GROUPS / TEAM_LANES], ceiling = UINT64_MAX, chosen = 0;
  for (uint32_t i = 0; i < MAX_EXPERT_GROUPS / TEAM_LANES; i++) {
    uint32_t group = i * TEAM_LANES + TEAM_LANE;
    keys[i] = group < (uint32_t)r->args->groups ? sort_key(group_merit(r, group), group) : 0;
  }
  for (int32_t choice = 0; choice < r->args->top_groups; choice++) {
    uint64_t best = 0;
    for (uint32_t i = 0; i < MAX_EXPERT_GROUPS / TEAM_LANES; i++) {
      best = better_key(best, keys[i], ceiling);
    }
    best = team_max_key(best);
    ceiling = best - 1;
    chosen |= (uint64_t)1 << ~(uint32_t)best % MAX_EXPERT_GROUPS;
  }
  return chosen;
}

TEAM_FUNCTION ranking ranking_of(const route_args *args, int64_t token) {
  ranking r = {args, token, args->choice_bias || args->groups > 0, {0, 0, 0}, 0};
  if (r.by_score && !has_sigmoids(args->gate)) {
    r.softmax = softmax_of_token(&args->logits, token, NULL);
  }
  if (args->groups > 0) r.groups = choose_groups(&r);
  return r;
}

// 0 for an expert outside the chosen groups.
TEAM_FUNCTION uint64_t expert_key(const ranking *r, uint32_t expert) {
  const route_args *args = r->args;
  bool is_out =
      r->groups && !(r->groups >> expert / (uint32_t)(args->logits.experts / args->groups) & 1);
  return is_out ? 0 : sort_key(merit_of(r, expert), expert);
}

// Writes the token's ids, each from the lane that reads it in a TEAM_LOOP.
TEAM_FUNCTION void choose_experts(const route_args *args, int64_t token) {
  const ranking r = ranking_of(args, token);
  uint32_t experts = (uint32_t)args->logits.experts;
  uint64_t cached[CACHED_KEYS], ceiling = UINT64_MAX;
  for (uint32_t i = 0; i < CACHED_KEYS; i++) {
    uint32_t expert = i * TEAM_LANES + TEAM_LANE;
    cached[i] = expert < experts ? expert_key(&r, expert) : 0;
  }
  for (uint32_t sorted = 1; sorted < CACHED_KEYS; sorted++) {  // the best first
    for (uint32_t i = sorted; i > 0; i--) {
      const uint64_t before = cached[i - 1], own = cached[i];
      cached[i - 1] = own > before ? own : before;
      cached[i] = own > before ? before : own;
    }
  }
  TEAM_ROLLED
  for (uint32_t choice = 0; choice < (uint32_t)args->top_k; choice++) {
    uint64_t best = cached[0];
    TEAM_ROLLED
    for (uint32_t e = CACHED_KEYS * TEAM_LANES + TEAM_LANE; e < experts; e += TEAM_LANES) {
      best = better_key(best, expert_key(&r, e), ceiling);
    }
    best = team_max_key(best);
    ceiling = best - 1;
    const bool is_taken = best == cached[0];
    for (uint32_t i = 0; i < CACHED_KEYS; i++) {
      cached[i] = !is_taken ? cached[i] : i + 1 < CACHED_KEYS ? cached[i + 1] : 0;
    }
    if (choice % TEAM_LANES == TEAM_LANE) {
      args->ids[token * args->top_k + choice] = (int32_t) ~(uint32_t)best;
    }
  }
}

// A weight is the exponential of this, normalised or not. Normalised sigmoids are the softmax of
// their logarithms, which stays finite where the sigmoids themselves all round to 0.
TEAM_FUNCTION float log_weight(const route_args *args, int64_t token, uint32_t expert) {
  float logit = logit_of(&args->logits, token, expert);
  if (!has_sigmoids(args->gate)) return logit;
  return (logit < 0 ? logit : 0) - log1pf(exp_float(-fabsf(logit)));
}

TEAM_FUNCTION void route_token(const route_args *args, int64_t token) {
  choose_experts(args, token);
  const int32_t *ids = args->ids + token * args->top_k;
  float *weights = args->weights + token * args->top_k, maximum = 0, sum = 1;
  if (args->gate != GK_GATE_SIGMOID_ALL) {
    bool over_all = args->gate == GK_GATE_SOFTMAX_ALL;
    int32_t terms = over_all ? args->logits.experts : args->top_k;
    maximum = -INFINITY;
    sum = 0;
    TEAM_LOOP(i, terms) {
      maximum = fmaxf(maximum, log_weight(args, token, over_all ? i : (uint32_t)ids[i]));
    }
    maximum = TEAM_MAX(maximum);
    TEAM_LOOP(i, terms) {
      sum += exp_float(log_weight(args, token, over_all ? i : (uint32_t)ids[i]) - maximum);
    }
    sum = TEAM_SUM(sum);
  }
  TEAM_LOOP(choice, args->top_k) {
    float term = exp_float(log_weight(args, token, (uint32_t)ids[choice]) - maximum);
    weights[choice] = term / sum * args->scale;
  }
}

// ---- The balance loss ----

typedef struct {
  float loss, tokens, assignments;  // the last two count those that have an expert
} balance_sums;

TEAM_FUNCTION float assignments_with_expert(const balance_loss_args *args, int64_t token) {
  if (!args->inverse) return 1;
  float count = 0;
  TEAM_LOOP(choice, args->top_k) count += (float)(args->inverse[token * args->top_k + choice] >= 0);
  return TEAM_SUM(count);
}

TEAM_FUNCTION balance_sums balance_of_token(const balance_loss_args *args, int64_t token) {
  balance_sums own = {0, 0, assignments_with_expert(args, token)};
  if (own.assignments == 0) return own;
  own.loss = softmax_of_token(&args->logits, token, args->counts).expected_count;
  own.tokens = 1;
  return own;
}

// One lane calls it, with the sums over all tokens.
TEAM_FUNCTION void finish_balance_loss(const balance_loss_args *args, balance_sums all) {
  *args->loss = all.loss * args->scale;
  if (!args->inverse) return;
  float tokens = (float)args->logits.tokens, assignments = tokens * (float)args->top_k;
  *args->correction = all.tokens > 0 ? tokens / all.tokens * (assignments / all.assignments) : 0;
  *args->loss *= *args->correction;
}

// ---- Backward ----

TEAM_FUNCTION float dweight_of(const route_backward_args *args, int64_t assignment) {
  int64_t row = args->position ? args->position[assignment] : assignment;
  float sum = 0;
  for (int64_t part = 0; part < args->parts; part++)
    sum += args->dweights[row * args->parts + part];
  return sum;
}

// The part of the gradient that reaches every expert, chosen or not, through its probability.
typedef struct {
  bool present;
  token_softmax softmax;
  float per_count, shift;
} dense_gradient;

// `mean` is the sum of weight times dweight over the token's choices.
TEAM_FUNCTION dense_gradient dense_gradient_of(const route_backward_args *args, int64_t token,
                                               float mean) {
  const balance_loss_args *balance = &args->balance;
  bool over_all = args->route.gate == GK_GATE_SOFTMAX_ALL;
  bool is_balanced = balance->counts && assignments_with_expert(balance, token) > 0;
  dense_gradient dense = {over_all || is_balanced, {0, 0, 0}, 0, over_all ? -mean : 0};
  if (dense.present) dense.softmax = softmax_of_token(&args->route.logits, token, balance->counts);
  if (is_balanced) {
    dense.per_count = args->dloss ? balance->scale * *args->dloss : balance->scale;
    if (balance->inverse) dense.per_count *= *balance->correction;
  }
  return dense;
}

TEAM_FUNCTION float dense_term(const route_backward_args *args, const dense_gradient *dense,
                               int64_t token, uint32_t expert) {
  const router_logits *logits = &args->route.logits;
  float direct = args->direct ? args->direct[token * logits->experts + expert] : 0;
  if (!dense->present) return direct;
  const int32_t *counts = args->balance.counts;
  float excess = counts ? (float)counts[expert] - dense->softmax.expected_count : 0;
  float term = probability_of(dense->softmax, logit_of(logits, token, expert)) *
               (dense->per_count * excess + dense->shift);
  return args->direct ? term + direct : term;
}

// The gradient that reaches a chosen expert through its own weight, on top of the dense part.
TEAM_FUNCTION float chosen_term(const route_backward_args *args, int64_t token, int64_t assignment,
                                float mean) {
  const route_args *route = &args->route;
  bool is_renormalised = route->gate == GK_GATE_SOFTMAX || route->gate == GK_GATE_SIGMOID;
  float dweight = dweight_of(args, assignment) - (is_renormalised ? mean / route->scale : 0);
  float dlog = route->weights[assignment] * dweight;
  if (!has_sigmoids(route->gate)) return dlog;
  return dlog * sigmoid(-logit_of(&route->logits, token, (uint32_t)route->ids[assignment]));
}

TEAM_FUNCTION void route_token_backward(const route_backward_args *args, int64_t token) {
  const route_args *route = &args->route;
  int64_t first = token * route->top_k, row = token * route->logits.experts;
  float mean = 0;
  TEAM_LOOP(choice, route->top_k) {
    mean += route->weights[first + choice] * dweight_of(args, first + choice);
  }
  mean = TEAM_SUM(mean);
  dense_gradient dense = dense_gradient_of(args, token, mean);
  TEAM_LOOP(expert, route->logits.experts) {
    store_float(args->dlogits, args->dtype, row + expert, dense_term(args, &dense, token, expert));
  }
  TEAM_SYNC();  // the chosen experts' elements are now written again, by other lanes
  TEAM_LOOP(choice, route->top_k) {
    uint32_t expert = (uint32_t)route->ids[first + choice];
    float own = chosen_term(args, token, first + choice, mean);
    store_float(args->dlogits, args->dtype, row + expert,
                own + dense_term(args, &dense, token, expert));
  }
}

#endif
