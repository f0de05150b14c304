// What ops that rotate their own rows share with gk_rotary.
#ifndef GK_OPS_ROTARY_H
#define GK_OPS_ROTARY_H

#include "gk/rotary.h"
#include "runtime/op.h"

// Checks the frequencies, the features, the base and the scale for the rows of `x`, and fills in
// their defaults. Messages put `prefix` before an option's name.
bool check_rotation(op_frame *op, gk_rotary_options *o, const char *prefix, const char *name,
                    const gk_tensor *x);

// With no table, pair i has the frequency 2^(i log2_ratio).
static inline double rotary_log2_ratio(const gk_rotary_options *o) {
  return -2 * log2(o->base) / (double)o->features;
}

#endif
