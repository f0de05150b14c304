// The frame in which every op runs. An op checks its arguments, allocates, and calls the back end:
//
//   op_frame op = op_begin(cx, "softmax");
//   if (!op_input(&op, "x", x, FLOAT_TYPES)) return op_end(&op);
//   const gk_tensor *in = op_contiguous(&op, x);
//   gk_tensor *out = op_result(&op, "y", y, x->dtype, x->shape);
//   OP_RUN(&op, softmax, .x = in->data, .y = out->data, ...);
//   return op_end(&op);
//
// The first failure sticks: from then on every call here does nothing and returns false or NULL,
// and takes NULL for a tensor. The frame owns every tensor that it returns. op_end hands the
// results over, or releases them after a failure.
#ifndef GK_RUNTIME_OP_H
#define GK_RUNTIME_OP_H

#include <inttypes.h>

#include "common/numeric.h"
#include "runtime/profile.h"
#include "runtime/tensor.h"

// The frame tracks every tensor that the op touches. It owns the temporaries and the results; a
// target is a caller's tensor that the op writes in place.
typedef enum { ROLE_INPUT, ROLE_TEMPORARY, ROLE_RESULT, ROLE_TARGET } frame_role;

typedef struct {
  frame_role role;
  gk_tensor *tensor;
  gk_tensor **slot;  // a result's: it receives `tensor`, or holds the destination to copy it to
} tracked_tensor;

#define INLINE_TRACKED 12

// The addresses of the first `sorted` tracked tensors: see overlaps.c.
typedef struct {
  struct extent *extents;
  int capacity, sorted;
} address_index;

typedef struct op_frame {
  gk_context *cx;
  const char *name;  // static, and the same as in Lua
  gk_status status;
  device *device;
  const char *device_source;  // the argument that set the device
  bool copies_results;        // some destination is written only at the end
  bool ranks_know;            // in a collective: every rank has been told of the failure
  bool is_backward;           // the op's backward pass, which a profile lists apart
  profile_call profiled;
  int count, capacity;
  tracked_tensor inline_tracked[INLINE_TRACKED], *spilled;
  address_index touched, overwritten;
  block *blocks;  // the kernels' scratch memory
  struct host_memory *host;

  // An object of a higher layer that shares the op's fate, such as the state saved for backward.
  // op_end calls the function after its last write, to hand the object over or to release it.
  void *attachment;
  void (*end_attachment)(struct op_frame *op);
} op_frame;

// Every frame must reach op_end, and an inner frame before the one around it.
static inline op_frame op_begin(gk_context *cx, const char *name) {
  return (op_frame){
      .cx = cx, .name = name, .profiled = profile_enter(cx), .capacity = INLINE_TRACKED};
}

gk_status op_end(op_frame *op);

static inline bool op_ok(const op_frame *op) {
  return op->status == GK_OK;
}

static inline tracked_tensor *op_tracked(op_frame *op) {
  return op->spilled ? op->spilled : op->inline_tracked;
}

// ---- Checks. Each returns whether the op is still free of failures. ----

// Fails with a message, to which the op's name is prefixed.
bool op_fail(op_frame *op, gk_status status, const char *format, ...) PRINTF_LIKE(3);

// The message's values are evaluated only if the condition does not hold.
#define OP_REQUIRE(op, condition, ...) \
  (!op_ok(op) ? false : (condition) ? true : (op_fail(op, GK_ERROR_ARGUMENT, __VA_ARGS__), false))

// Takes on the status of a call that has left its own message.
bool op_check(op_frame *op, gk_status status);

// The caller's options as this version's `type`, with 0 for what the caller's version lacks. It
// fails the op if an option of a later version is set. Never read `options` directly.
#define OP_OPTIONS(op, type, options, size) \
  (*(type *)op_options(op, &(type){0}, sizeof(type), options, size))
static inline void *op_options(op_frame *op, void *own, size_t own_size, const void *options,
                               size_t options_size) {
  op_check(op, gk_options_copy(op->cx, op->name, own, own_size, options, options_size));
  return own;
}

// Declares a tensor that the op reads, before any result. The first one sets the op's device.
bool op_declare(op_frame *op, const char *name, const gk_tensor *t, unsigned types);
static inline bool op_input(op_frame *op, const char *name, const gk_tensor *t, unsigned types) {
  return op_declare(op, name, t, types) && t;
}
static inline bool op_optional(op_frame *op, const char *name, const gk_tensor *t, unsigned types) {
  return t ? op_declare(op, name, t, types) : op_ok(op);
}

// Declares a tensor that the op changes in place.
bool op_target(op_frame *op, const char *name, gk_tensor *t, unsigned types);

// Sets the device of an op that has no tensor to take it from.
bool op_device(op_frame *op, gk_device id);

bool op_rank(op_frame *op, const char *name, const gk_tensor *t, int rank);
bool op_shape(op_frame *op, const char *name, const gk_tensor *t, gk_shape shape);
bool op_valid_shape(op_frame *op, gk_shape shape);
bool op_dtype(op_frame *op, const char *name, gk_dtype dtype, unsigned types);
bool op_same_dtype(op_frame *op, const char *name_a, const gk_tensor *a, const char *name_b,
                   const gk_tensor *b);

// Checks an axis of `t`, and turns a negative one into its position.
bool op_axis(op_frame *op, const gk_tensor *t, int *axis);

// ---- Memory ----

// A contiguous tensor, overlapping no input, in which to compute the result for `slot`.
gk_tensor *op_result(op_frame *op, const char *name, gk_tensor **slot, gk_dtype dtype,
                     gk_shape shape);

gk_tensor *op_temporary(op_frame *op, gk_dtype dtype, gk_shape shape);

// The same for what a cache will keep. It never lies in a host's memory pool, which may belong to
// one stream or one graph.
gk_tensor *op_lasting(op_frame *op, gk_dtype dtype, gk_shape shape);

// Permutes the strides of an unwritten result or temporary, so that its axes lie in memory in the
// same order as those of `model`. The last axis stays innermost. A caller's destination is left as
// it is.
void op_order_like(op_frame *op, gk_tensor *t, const gk_tensor *model);

// Zeroed host memory for `count` items, until op_end.
void *op_host_memory(op_frame *op, size_t count, size_t item_size);

// Takes over a reference, such as another op's result. NULL stays NULL.
gk_tensor *op_adopt(op_frame *op, gk_tensor *t);

// A view of `t` that starts `offset` elements in. With no strides it is contiguous.
gk_tensor *op_view(op_frame *op, const gk_tensor *t, int64_t offset, gk_shape shape,
                   const int64_t *stride);

// `t` itself if it is contiguous (and of this dtype), else a copy. NULL stays NULL.
const gk_tensor *op_contiguous(op_frame *op, const gk_tensor *t);
const gk_tensor *op_as(op_frame *op, const gk_tensor *t, gk_dtype dtype);

// `t` itself, or a copy if it overlaps `target` so that an elementwise kernel could overwrite an
// element before reading it.
const gk_tensor *op_unaliased(op_frame *op, const gk_tensor *t, const gk_tensor *target);

// Whether `t` overlaps a tensor that the op has declared so far.
bool op_overlaps(op_frame *op, const gk_tensor *t);

// Whether op_end will copy a result over part of `t`.
bool op_overwrites(op_frame *op, const gk_tensor *t);

// ---- Kernels ----

// The stride of `t` along one axis of a shape of `rank` axes that it is broadcast to.
int64_t broadcast_stride(const gk_tensor *t, int rank, int axis);

// A walk over `shape`, to which each tensor must broadcast. A NULL tensor gets NULL data.
walk make_walk(gk_shape shape, int count, const gk_tensor *const *tensors);
#define WALK(shape, ...)                                                                    \
  make_walk(shape, (int)(sizeof((const gk_tensor *[]){__VA_ARGS__}) / sizeof(gk_tensor *)), \
            (const gk_tensor *[]){__VA_ARGS__})

// Runs a kernel on the op's device. The fields are evaluated only if the op has not failed.
#define OP_RUN(op, kernel, ...) OP_RUN_ARGS(op, kernel, (&(kernel##_args){__VA_ARGS__}))
#define OP_RUN_ARGS(op, kernel, args) \
  (op_ok(op) ? op_leave(op, (op)->device->backend->kernel(op_enter(op), args)) : false)
queue *op_enter(op_frame *op);
bool op_leave(op_frame *op, gk_status status);

// Copies bytes of the op's device to the host, and waits for them.
bool op_download(op_frame *op, void *target, const void *source, size_t bytes);

// `from` is broadcast and converted. The two must not overlap.
bool op_copy(op_frame *op, gk_tensor *to, const gk_tensor *from);
bool op_add(op_frame *op, gk_tensor *to, const gk_tensor *from);
bool op_fill(op_frame *op, gk_tensor *to, gk_scalar value);

#endif
