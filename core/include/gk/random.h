// Random tensors, and counting ones.
//
// Each device of a context has a Philox4x32-10 generator. From one state, every device draws the
// same bits. A replayed graph draws new numbers.
#ifndef GK_RANDOM_H
#define GK_RANDOM_H

#include "gk/options.h"
#include "gk/tensor.h"

typedef struct {
  uint64_t seed;      // Philox's key
  uint64_t position;  // its next counter
} gk_rng_state;

// Restarts the generator of every device, those that open later too. The first seed is 0.
GK_API gk_status gk_seed(gk_context *cx, uint64_t seed);

// One device's generator. Reading it waits for the device.
GK_API gk_status gk_get_rng_state(gk_context *cx, gk_device device, gk_rng_state *state);
GK_API gk_status gk_set_rng_state(gk_context *cx, gk_device device, gk_rng_state state);

// Uniform in [0, 1), and standard normal, in f32, f16 or bf16.
GK_API gk_status gk_rand(gk_context *cx, gk_device device, gk_dtype dtype, gk_shape shape,
                         gk_tensor **y);
GK_API gk_status gk_randn(gk_context *cx, gk_device device, gk_dtype dtype, gk_shape shape,
                          gk_tensor **y);

// Uniform over 0 .. high - 1, all of which `dtype` must hold exactly.
GK_API gk_status gk_randint(gk_context *cx, gk_device device, gk_dtype dtype, int64_t high,
                            gk_shape shape, gk_tensor **y);

// 0 .. count - 1, which `dtype` must hold exactly, in a random order.
GK_API gk_status gk_randperm(gk_context *cx, gk_device device, gk_dtype dtype, int64_t count,
                             gk_tensor **y);

// Draws `count` i64 positions along the last axis of `weights`, with chances in proportion to them.
// A row is wrong data if a weight is negative or not finite, or too few are positive.
GK_API gk_status gk_multinomial(gk_context *cx, const gk_tensor *weights, int64_t count,
                                bool replacement, gk_tensor **y);

#define GK_SAMPLE_MAX_VOCABULARY (1 << 24)

typedef struct {
  int64_t top_k;  // keeps so many of the likeliest tokens, of equal ones the first; 0 means all
  double top_p;   // then the fewest of those whose share reaches this, at most 1; 0 means 1

  // With these, a row's draw depends on its logits, seed and position alone, and the device's
  // generator is not used. Both have the shape of `ids`.
  const gk_tensor *seeds;      // i64
  const gk_tensor *positions;  // i32 or i64, and only with seeds; NULL means 0
} gk_sample_options;

// Draws an i64 position along the last axis of `logits`, by softmax(logits / temperature). A
// temperature of 0 takes the first of the largest, and draws nothing. A row with a NaN or with no
// finite maximum gives -1.
GK_WITH_OPTIONS(gk_sample, (cx, logits, temperature, options, ids), gk_context *cx,
                const gk_tensor *logits, double temperature, const gk_sample_options *options,
                gk_tensor **ids);

// Multiplies each element by 0 with probability p, and else by 1 / (1 - p). A p of 0 draws nothing.
// Gradients: x. By-products: "mask", true for the elements that stay, unless p is 0.
GK_API gk_status gk_dropout(gk_context *cx, const gk_tensor *x, double p, gk_tensor **y,
                            gk_saved **saved);

// ---- Counting ----

// 0 .. count - 1. An integer type must hold them all; a float type rounds them.
GK_API gk_status gk_arange(gk_context *cx, gk_device device, gk_dtype dtype, int64_t count,
                           gk_tensor **y);

// first, first + step, ... while before `end`. An integer type takes integers alone.
GK_API gk_status gk_arange_from(gk_context *cx, gk_device device, gk_dtype dtype, gk_scalar first,
                                gk_scalar end, gk_scalar step, gk_tensor **y);

// `count` evenly spaced numbers from `first` to `last`, both included. An integer type truncates.
GK_API gk_status gk_linspace(gk_context *cx, gk_device device, gk_dtype dtype, double first,
                             double last, int64_t count, gk_tensor **y);

// A matrix with 1 on its diagonal, and 0 elsewhere.
GK_API gk_status gk_eye(gk_context *cx, gk_device device, gk_dtype dtype, int64_t rows,
                        int64_t columns, gk_tensor **y);

#endif
