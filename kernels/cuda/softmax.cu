// Softmax, logsumexp and cross-entropy, with a team for each row. The maximum and the sum come from
// one pass: each thread rescales its sum when its maximum grows.
#include "cuda/team.cuh"
#include "rowwise.h"

namespace {

__device__ exp_sum shifted_to(exp_sum s, float shift) {
  return {shift, s.sum * exp_float(s.shift - shift)};
}

__device__ exp_sum sum_exponentials(const team &t, const void *matrix) {
  exp_sum s = {-FLT_MAX, 0};
  TEAM_LOOP(column, t) {
    float8 x = t.load(matrix, column);
    int valid = int(min64(t.length - column, VECTOR));
    float largest = s.shift;
    EACH_ELEMENT(i) {
      if (i >= valid) x.at[i] = -INFINITY;
      largest = fmaxf(largest, x.at[i]);
    }
    s = shifted_to(s, fminf(largest, FLT_MAX));
    EACH_ELEMENT(i) s.sum += exp_float(x.at[i] - s.shift);
  }
  s = shifted_to(s, t.fold(s.shift, fold_max()));
  return {s.shift, t.fold(s.sum, fold_sum())};
}

TEAM_KERNEL void softmax(const __grid_constant__ softmax_args args, int team_size) {
  team t(args.rows, team_size);
  exp_sum s = sum_exponentials(t, args.x);
  float inverse = inverse_sum(s), logarithm = log_sum(s);
  TEAM_LOOP(column, t) {
    float8 x = t.load(args.x, column);
    EACH_ELEMENT(i) {
      float shifted = x.at[i] - s.shift;
      x.at[i] = args.logarithm ? shifted - logarithm : exp_float(shifted) * inverse;
    }
    t.store(args.y, column, x);
  }
}

TEAM_KERNEL void softmax_backward(const __grid_constant__ softmax_backward_args args,
                                  int team_size) {
  team t(args.rows, team_size);
  float total = 0;
  TEAM_LOOP(column, t) {
    float8 y = t.load(args.y, column), dy = t.load(args.dy, column);
    EACH_ELEMENT(i) total += softmax_term(args.logarithm, y.at[i], dy.at[i]);
  }
  total = t.fold(total, fold_sum());
  TEAM_LOOP(column, t) {
    float8 y = t.load(args.y, column), dy = t.load(args.dy, column);
    EACH_ELEMENT(i) dy.at[i] = softmax_gradient(args.logarithm, y.at[i], dy.at[i], total);
    t.store(args.dx, column, dy);
  }
}

TEAM_KERNEL void logsumexp(const __grid_constant__ logsumexp_args args, int team_size,
                           fault_sink faults) {
  team t(args.rows, team_size);
  exp_sum s = sum_exponentials(t, args.x);
  if (t.leads()) finish_logsumexp(&args, t.row, s, faults);
}

TEAM_KERNEL void logsumexp_backward(const __grid_constant__ logsumexp_backward_args args,
                                    int team_size) {
  team t(args.rows, team_size);
  if (!t.has_row) return;
  if (is_ignored(&args.labels, t.row)) {
    TEAM_LOOP(column, t) t.store(args.dx, column, {});
    return;
  }
  exp_sum s = args.sums[t.row];
  int64_t label = label_of(&args.labels, t.row);
  float dy = row_dy(&args, t.row), factor = dy * inverse_sum(s);
  TEAM_LOOP(column, t) {
    float8 x = t.load(args.x, column);
    EACH_ELEMENT(i)
    x.at[i] = exp_float(x.at[i] - s.shift) * factor - (column + i == label ? dy : 0);
    t.store(args.dx, column, x);
  }
}

// One block.
__global__ __launch_bounds__(LARGEST_TEAM) void total_loss(
    const __grid_constant__ total_loss_args args) {
  double total = 0;
  int64_t counted = 0;
  GRID_LOOP(row, args.count) {
    total += args.losses[row];
    counted += !is_ignored(&args.labels, row);
  }
  total = block_fold(total, fold_sum());
  counted = block_fold(counted, fold_sum());
  if (threadIdx.x == 0) finish_total_loss(&args, total, counted);
}

}  // namespace

gk_status cuda_softmax(queue *q, const softmax_args *args) {
  return launch_teams(q, softmax, *args);
}

gk_status cuda_softmax_backward(queue *q, const softmax_backward_args *args) {
  return launch_teams(q, softmax_backward, *args);
}

gk_status cuda_logsumexp(queue *q, const logsumexp_args *args) {
  return launch_teams(q, logsumexp, *args, queue_faults(q, "labels"));
}

gk_status cuda_logsumexp_backward(queue *q, const logsumexp_backward_args *args) {
  return launch_teams(q, logsumexp_backward, *args);
}

gk_status cuda_total_loss(queue *q, const total_loss_args *args) {
  return launch(q, total_loss, {1, LARGEST_TEAM}, *args);
}
