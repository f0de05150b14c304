// The vocabulary that hosts, the core and the kernels share. Include <gk.h>, not this file.
#ifndef GK_TYPES_H
#define GK_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define GK_API extern "C" __attribute__((visibility("default")))
#else
#define GK_API __attribute__((visibility("default")))
#endif

typedef enum {
  GK_OK,
  GK_ERROR_ARGUMENT,  // a wrong shape, dtype, device or option
  GK_ERROR_DATA,      // a wrong value inside a tensor, such as an index out of range
  GK_ERROR_MEMORY,
  GK_ERROR_DEVICE,     // the device or one of its libraries is missing or has failed
  GK_ERROR_FILE,       // a file cannot be read or written, or is malformed
  GK_ERROR_CAPTURE,    // the call cannot be part of a recorded graph
  GK_ERROR_SCRIPT,     // a Lua script does not compile, or has raised an error
  GK_ERROR_CANCELLED,  // the host has stopped a script
} gk_status;

typedef enum {
  GK_F32,
  GK_F16,
  GK_BF16,
  GK_F64,  // serves storage and casts only
  GK_I32,
  GK_I64,
  GK_U8,
  GK_BOOL,  // one byte, 0 or 1

  // The formats of quantised tensors; see gk/quantize.h.
  GK_FP8,
  GK_FP8_ROWS,
  GK_MXFP4,
} gk_dtype;

// GK_ACT_GELU is the erf form.
typedef enum { GK_ACT_NONE, GK_ACT_RELU, GK_ACT_SIGMOID, GK_ACT_SILU, GK_ACT_GELU } gk_activation;

// How a router turns logits into the weights of the chosen experts.
typedef enum {
  GK_GATE_SOFTMAX,      // softmax over the chosen logits
  GK_GATE_SOFTMAX_ALL,  // softmax over all logits, not renormalised
  GK_GATE_SIGMOID,      // sigmoids of the chosen logits, divided by their sum
  GK_GATE_SIGMOID_ALL,  // sigmoids of the chosen logits, not renormalised
} gk_gate;

// How often a GPU reads the input of a norm. Where one pass cannot hold the data, two run.
typedef enum { GK_NORM_AUTO, GK_NORM_ONE_PASS, GK_NORM_TWO_PASS } gk_norm_algo;

#define GK_MAX_AXES 8

typedef struct {
  int rank;
  int64_t size[GK_MAX_AXES];
} gk_shape;

// A number that keeps all 64 bits of an integer.
typedef struct {
  bool is_integer;
  int64_t integer;
  double real;
} gk_scalar;

static inline gk_scalar gk_integer(int64_t value) {
  gk_scalar scalar = {true, value, (double)value};
  return scalar;
}

static inline gk_scalar gk_real(double value) {
  gk_scalar scalar = {false, 0, value};
  return scalar;
}

#endif
