// MoE top-k routing of logits [tokens, experts], the load-balancing loss, and their gradient.
// Threads take whole tokens, for which router.h has the arithmetic.
#include "ops/routing/router.h"

#include "cpu/cpu.h"

static void for_each_token(queue *q, const router_logits *logits, range_function *visit,
                           const void *args) {
  parallel_for(q, logits->tokens, logits->tokens * logits->experts, visit, args);
}

static void route_tokens(task_range r) {
  FOR_RANGE (token, r) route_token(r.args, token);
}

gk_status cpu_route(queue *q, const route_args *args) {
  for_each_token(q, &args->logits, route_tokens, args);
  return GK_OK;
}

static void route_tokens_backward(task_range r) {
  FOR_RANGE (token, r) route_token_backward(r.args, token);
}

gk_status cpu_route_backward(queue *q, const route_backward_args *args) {
  for_each_token(q, &args->route.logits, route_tokens_backward, args);
  return GK_OK;
}

typedef struct {
  const balance_loss_args *args;
  balance_sums *terms;
} balance_call;

static void find_terms(task_range r) {
  const balance_call *call = r.args;
  FOR_RANGE (token, r) call->terms[token] = balance_of_token(call->args, token);
}

// One thread adds up the tokens' terms, so that the order does not depend on the thread count.
gk_status cpu_balance_loss(queue *q, const balance_loss_args *args) {
  const router_logits *logits = &args->logits;
  balance_sums *terms = queue_scratch(q, (size_t)logits->tokens * sizeof *terms);
  if (!terms) return GK_ERROR_MEMORY;
  for_each_token(q, logits, find_terms, &(balance_call){args, terms});
  double loss = 0, tokens = 0, assignments = 0;
  for (int64_t token = 0; token < logits->tokens; token++) {
    loss += terms[token].loss;
    tokens += terms[token].tokens;
    assignments += terms[token].assignments;
  }
  finish_balance_loss(args, (balance_sums){(float)loss, (float)tokens, (float)assignments});
  return GK_OK;
}
