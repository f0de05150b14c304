// The C interface of gk. These rules hold for every function in it.
//
// Errors. A function that can fail returns a gk_status and leaves a message for gk_last_error.
// It then has handed out nothing, and the context stays usable. On a GPU, wrong values inside a
// tensor are found later: the next gk_sync or read of a tensor reports the first of them.
// Two kinds of pointer are not checked, and must not be NULL unless the function says so: one that
// receives a result, and the object that a function belongs to, such as a context or a tokenizer.
//
// Results. A `gk_tensor **` is both a result and its optional destination. If it points to NULL,
// it receives a new tensor that the caller releases. If it points to a tensor, which must have the
// result's shape, dtype and device, the result is written there.
//
// Backward. A differentiable op ends in a `gk_saved **`. Pass NULL for the result alone, or
// receive what gk_backward needs.
//
// Options. A zeroed options struct, or NULL in its place, gives the defaults. An option whose
// default is not 0 is a plain argument, has a `has_` flag beside it, or says at its field what 0
// stands for. Later versions add fields at the end, so initialise the whole struct. The functions
// that take one are declared with GK_WITH_OPTIONS, which gk/options.h explains.
//
// Axes count from 0, and negative ones from the end. A set of axes is an int64_t, in which bit i
// stands for axis i.
//
// Threads. A context serves one thread at a time. Retaining and releasing is safe on any thread.
#ifndef GK_H
#define GK_H

#include "gk/attention.h"
#include "gk/backward.h"
#include "gk/context.h"
#include "gk/dist.h"
#include "gk/elementwise.h"
#include "gk/files.h"
#include "gk/group_norm.h"
#include "gk/groups.h"
#include "gk/hashing.h"
#include "gk/indexing.h"
#include "gk/interop.h"
#include "gk/layout.h"
#include "gk/losses.h"
#include "gk/matmul.h"
#include "gk/optim.h"
#include "gk/products.h"
#include "gk/quantize.h"
#include "gk/random.h"
#include "gk/reduce.h"
#include "gk/rotary.h"
#include "gk/routing.h"
#include "gk/rowwise.h"
#include "gk/shapes.h"
#include "gk/sparse.h"
#include "gk/sparse_matmul.h"
#include "gk/sparse_rows.h"
#include "gk/tensor.h"
#include "gk/tokenizer.h"
#include "gk/types.h"

#endif
