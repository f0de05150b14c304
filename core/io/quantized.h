// Quantised tensors in safetensors files, as published checkpoints have them. One named N is a pair
// of tensors, its codes and its scales, and no metadata marks it:
//
//   fp8, fp8_rows   N, in F8_E4M3     N_scale_inv
//   mxfp4           N_blocks, in U8   N_scales
#ifndef GK_IO_QUANTIZED_H
#define GK_IO_QUANTIZED_H

#include "io/formats.h"
#include "runtime/quantized.h"

typedef struct {
  const char *codes, *scales;
} pair_suffixes;

static inline pair_suffixes suffixes_of(gk_dtype format) {
  return format == GK_MXFP4 ? (pair_suffixes){"_blocks", "_scales"}
                            : (pair_suffixes){"", "_scale_inv"};
}

// The length of what comes before the suffix, or -1 if the name ends otherwise.
int stem_length(const char *name, const char *suffix);

// Appends the pair of a quantised item to `contents`, as views.
void add_pair(op_frame *op, const gk_named_value *item, file_contents *contents);

typedef struct {
  gk_dtype dtype;
  gk_shape shape;
} loaded_as;

// Checks that a pair is whole and of a known layout. `named_as` is the format that its names
// suggest: GK_FP8 or GK_MXFP4.
bool describe_pair(op_frame *op, const char *path, gk_dtype named_as, const stored_tensor *codes,
                   const stored_tensor *scales, loaded_as *out);

// Refuses a tensor in no pair that looks like codes, since it would load without its scales.
bool check_unpaired(op_frame *op, const char *path, const stored_tensor *t);

#endif
