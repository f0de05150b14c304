// The host loop of a multi-pass reduction: runs a device's passes until one part is left.
#include "ops/reduce/common.h"

// Points the results of a pass that is not the last at scratch memory.
static bool keep_partial_results(queue *q, reduce_pass *pass) {
  reduce_args *args = &pass->args;
  size_t count = (size_t)(args->size.outer * pass->parts * args->size.inner);
  gk_dtype sum_dtype = dtype_is_real(args->x_dtype) ? GK_F32 : GK_I64;
  args->y_dtype = is_sum(args->which) ? sum_dtype : args->x_dtype;
  args->y = queue_scratch(q, count * (size_t)dtype_size(args->y_dtype));
  if (!args->y || !args->position) return args->y != NULL;
  args->position = queue_scratch(q, count * sizeof *args->position);
  return args->position != NULL;
}

// A mean of floats is finite even where their sum is not. Its partial sums, which are kept in f32,
// are therefore divided by a power of two that is no less than the number of their terms.
static double partial_divisor(const reduce_pass *pass) {
  bool scales = pass->args.which == GK_MEAN && dtype_is_real(pass->args.x_dtype);
  double divisor = 1;
  while (scales && divisor < (double)pass->part_length) divisor *= 2;
  return divisor;
}

// `last` has all but its part length.
static gk_status run_passes(queue *q, reduce_pass last, reducer device) {
  for (;;) {
    last.part_length = device.part_length(last.args.size);
    if (last.args.size.length <= last.part_length) return device.run(q, &last);

    reduce_pass pass = last;
    pass.parts = ceil_div(pass.args.size.length, pass.part_length);
    pass.divisor = partial_divisor(&pass);
    last.divisor /= pass.divisor;
    if (!keep_partial_results(q, &pass)) return GK_ERROR_MEMORY;
    gk_status status = device.run(q, &pass);
    if (status != GK_OK) return status;

    last.args.x = pass.args.y;
    last.args.x_dtype = pass.args.y_dtype;
    last.args.size.length = pass.parts;
    last.origin = pass.args.position;
    last.of_high_words = false;
    last.follows = true;
  }
}

gk_status reduce_in_passes(queue *q, const reduce_args *args, reducer device) {
  if (args->size.outer == 0 || args->size.inner == 0) return GK_OK;
  reduce_pass last = {*args, .parts = 1, .divisor = 1};
  if (args->which != GK_MEAN) return run_passes(q, last, device);
  if (args->x_dtype == GK_I64) {
    reduce_pass high = last;
    high.of_high_words = true;
    high.args.y_dtype = GK_I64;
    last.high_sums = high.args.y =
        queue_scratch(q, (size_t)(args->size.outer * args->size.inner) * sizeof(int64_t));
    gk_status status = high.args.y ? run_passes(q, high, device) : GK_ERROR_MEMORY;
    if (status != GK_OK) return status;
  }
  last.divisor = (double)args->size.length;
  return run_passes(q, last, device);
}
