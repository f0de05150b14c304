// The C part of gk_torch: one interpreter, in PyTorch's memory and on its current stream. It knows
// PyTorch only through Python and DLPack, so one build serves many versions.
#ifndef GK_TORCH_NATIVE_H
#define GK_TORCH_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "gk_lua.h"
#include "io/dlpack_versioned.h"

// The table of functions that DLPack 1.3 has a tensor type publish. Each returns 0, or sets a
// Python exception.
typedef struct {
  uint32_t major, minor;
  void *older_table, *allocate;
  int (*lend)(void *tensor, struct DLManagedTensorVersioned **out);
  int (*adopt)(struct DLManagedTensorVersioned *managed, void **tensor);
  int (*describe)(void *tensor, DLTensor *out);
  int (*current_stream)(DLDeviceType type, int32_t index, void **stream);
} dlpack_exchange;

// What `start` is given or makes. The classes are PyTorch's, and those of values.py.
typedef struct {
  PyObject *parameter_class;
  PyObject *tensor_class, *value_class, *layout_class, *sparse_class, *error_class;
  PyObject *dtypes;    // a dict of PyTorch's, by gk's names
  PyObject *empty[2];  // of sizes, strides and a dtype: on the CPU, and on the current GPU
  PyObject *current_gpu, *empty_on_gpu;
  const dlpack_exchange *exchange;
  gk_context *cx;
  gk_interpreter *lua;
} host_state;

extern host_state host;

// Strings that the module makes once.
// clang-format off
#define NAMES(X) \
  X(capsule) X(detach) X(dict) X(is_meta) X(is_neg) X(list) X(request) X(requires_grad) \
  X(resolve_neg) X(sparse) X(to_save)
// clang-format on
#define NAME_FIELD(name) PyObject *name;
typedef struct {
  NAMES(NAME_FIELD)
} python_names;

extern python_names names;

static inline bool is_a(PyObject *object, PyObject *class) {
  return PyObject_TypeCheck(object, (PyTypeObject *)class);
}

// The functions below need the GIL, and fail with a Python exception.

// Raises the context's message unless `status` is GK_OK.
bool succeeded(gk_status status);

// Puts gk on PyTorch's current stream.
bool follow_stream(int gpu);

static inline gk_device device_of(int gpu) {
  return gpu < 0 ? (gk_device){GK_CPU, 0} : (gk_device){GK_CUDA, gpu};
}

// ---- Calls (module.c) ----

// Calls a function of calls.lua, as `call` in _native.pyi describes. With `token_out`, the function
// saves a record, which that then owns, and `is_held` tells whether it holds the result's memory.
PyObject *call_lua(const gk_value *function, PyObject *given, int gpu, PyObject *seed,
                   PyObject **token_out, bool *is_held);

// ---- Eager calls (eager.c): see _native.pyi ----

PyObject *start_eager(PyObject *module, PyObject *given);
PyObject *apply(PyObject *module, PyObject *const *given, Py_ssize_t count);
PyObject *forward(PyObject *module, PyObject *given);
PyObject *saving(PyObject *module, PyObject *given);
PyObject *addresses(PyObject *module, PyObject *tensors);

// ---- Memory (memory.c) ----

void use_torch_memory(void);

// A tensor of PyTorch's own. It has the memory of `t` if this call allocated that and has not yet
// given it away, and else a copy.
PyObject *tensor_to_python(const gk_tensor *t);

// If an allocation of this call has failed, raises PyTorch's reason and returns true.
bool raise_allocation_error(void);

// Ends a call, and sets `*is_held` if gk still holds memory that tensor_to_python has given away.
// It fails if the call has.
bool end_allocations(bool *is_held);

// ---- Values (values.c) ----

// The value borrows its strings and handles from the object. Free it even after a failure. `gpu`
// is -1 until a tensor is on one, which then becomes the call's, and gk follows its stream.
bool value_from_python(PyObject *object, gk_value *out, int *gpu, int depth);
void free_value(gk_value value);
bool check_depth(int depth);

PyObject *value_to_python(gk_value value);

// What the capsule of a LuaValue holds.
const gk_value *capsule_value(PyObject *capsule);

#endif
