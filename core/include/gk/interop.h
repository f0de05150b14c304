// Working with a host's stream and memory.
//
// On a GPU, memory changes hands in the order of the context's stream. A buffer must be ready for
// work that is queued there, and such work may still be under way when a release callback runs or
// a tensor is exported. A host that does its own work on that stream need never wait.
#ifndef GK_INTEROP_H
#define GK_INTEROP_H

#include "gk/options.h"
#include "gk/tensor.h"

// ---- Streams ----

// Makes gk queue all its work for this GPU on a cudaStream_t of the host's, where NULL is the
// default stream. It must live until gk is given another, or the context ends. After a change, the
// new stream waits for what the old one holds. A capture can wait only for its own streams, and
// nothing outside it for them.
//
// The host may capture the stream into a graph of its own. That graph keeps what it needs of gk's
// own memory, and the context, for as long as it lives. Whatever would wait for the GPU fails with
// GK_ERROR_CAPTURE, and leaves the capture sound.
GK_API gk_status gk_set_stream(gk_context *cx, gk_device device, void *stream);

// The host's stream, or else the one that gk made.
GK_API gk_status gk_get_stream(gk_context *cx, gk_device device, void **stream);

// Reports a wrong value that a kernel has met on the device, as gk_sync does, but waits only if
// there is one. It is for a host that waits for the stream by itself.
GK_API gk_status gk_poll(gk_context *cx, gk_device device);

// ---- The host's allocator ----

// Later versions may add fields at the end.
typedef struct {
  size_t bytes;  // never 0
  void *stream;  // that will use the memory

  // If the bytes are exactly those of a tensor with a plain dtype, its form; else `shape` is NULL.
  const gk_shape *shape;
  gk_dtype dtype;
} gk_allocation;

typedef struct {
  // Memory that is aligned to 256 bytes on a GPU and to 64 on the CPU, or NULL. What it stores in
  // `*owner` is passed to `release`. It cannot call gk.
  void *(*allocate)(void *data, const gk_allocation *request, void **owner);

  // Called on the thread that lets go of the memory, perhaps while work on it is still queued. It
  // may release objects of gk, and call nothing else in it.
  void (*release)(void *data, void *memory, void *owner);
  void *data;

  // An op's temporaries of fewer bytes come from gk's own cache, which may well be faster.
  size_t min_temporary_bytes;
} gk_allocator_options;

// From here on, the device's tensors and scratch memory come from the host, and go back as soon as
// they are free. NULL restores gk's own allocator. That one always serves what outlives a call
// unasked, such as a layout's tables, and the graphs of gk_capture_begin. Limits apply to both.
GK_WITH_OPTIONS(gk_set_allocator, (cx, device, options), gk_context *cx, gk_device device,
                const gk_allocator_options *options);

// ---- Lent memory ----

typedef struct {
  void *data;  // the first element, aligned to its size
  gk_device device;
  gk_dtype dtype;
  gk_shape shape;
  const int64_t *strides;  // in elements and not negative, or NULL for row-major order
  bool read_only;          // implied by strides that may make elements overlap

  // Called once, when the last tensor, view, saved state or graph lets go of the memory, on the
  // thread where that happens. It may release objects of gk, and call nothing else in it.
  void (*release)(void *owner);  // may be NULL
  void *owner;
} gk_buffer;

// A tensor over the host's memory, with no copy. Unless it is read-only, it can be a destination.
// After a failure `release` is not called. `*out` is never a destination.
GK_API gk_status gk_tensor_from_buffer(gk_context *cx, const gk_buffer *buffer, gk_tensor **out);

// ---- Sharing between contexts ----

// A read-only tensor in `cx` over the memory of `t`, which may be quantised and belongs to another
// context. That context may be at work on another thread, unless it is writing to `t`. For as long
// as a share lives, it keeps the memory, and every write to it is refused.
//
// Two contexts' work on a GPU has no order. So call gk_sync on the owner before sharing, and on
// `cx` before the share is released.
GK_API gk_status gk_tensor_share(gk_context *cx, const gk_tensor *t, gk_tensor **out);

// ---- DLPack ----

struct DLManagedTensor;
struct DLManagedTensorVersioned;

// On success gk owns `managed`, and calls its deleter as it would a release callback.
GK_API gk_status gk_tensor_from_dlpack(gk_context *cx, struct DLManagedTensor *managed,
                                       gk_tensor **out);

// The caller owns `*out`, whose deleter may run on any thread, even after the context's release.
// This struct cannot say that a tensor is read-only, so such a tensor is copied. No other is.
GK_API gk_status gk_tensor_to_dlpack(gk_context *cx, const gk_tensor *t,
                                     struct DLManagedTensor **out);

// The same with the struct of DLPack 1, which has a read-only flag, so nothing is copied.
GK_API gk_status gk_tensor_from_dlpack_versioned(gk_context *cx,
                                                 struct DLManagedTensorVersioned *managed,
                                                 gk_tensor **out);
GK_API gk_status gk_tensor_to_dlpack_versioned(gk_context *cx, const gk_tensor *t,
                                               struct DLManagedTensorVersioned **out);

#endif
