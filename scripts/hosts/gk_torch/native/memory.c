// gk's memory is tensors that PyTorch allocates. A result is such a tensor itself, so PyTorch can
// resize it, record streams on it and account for it like any other.
#include "native.h"

#define MAX_GPUS 16
#define DTYPES (GK_BOOL + 1)

// An op may have many small tables of indices, and gk's own cache gives those far sooner.
#define LEAST_TEMPORARY (32 << 10)

typedef struct block {
  PyObject *tensor;  // NULL once gk has let go
  const char *data;
  size_t size;
  gk_dtype dtype;
  bool is_listed, is_given;
  struct block *next;
} block;

// The GIL guards these.
static block *listed;  // the blocks of the call in progress
static struct { PyObject *type, *value, *traceback; } failure;

// PyTorch's memory is safe only on the stream that was current when it was allocated.
static bool is_current(int gpu, void *stream) {
  void *current = NULL;
  if (gpu >= 0 && host.exchange->current_stream(kDLCUDA, gpu, &current) != 0) return false;
  if (current == stream) return true;
  PyErr_Format(host.error_class,
               "a tensor is made on cuda:%d, but no argument is there, and `device` is not that",
               gpu);
  return false;
}

static PyObject *integers(const int64_t *values, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *item = PyLong_FromLongLong(values[i]);
    if (!item || PyTuple_SetItem(tuple, i, item) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

static PyObject *torch_dtype(gk_dtype dtype) {
  static PyObject *known[DTYPES];
  if (!known[dtype]) known[dtype] = PyDict_GetItemString(host.dtypes, gk_dtype_name(dtype));
  return known[dtype];
}

static bool is_current_gpu(int gpu) {
  PyObject *current = PyObject_CallNoArgs(host.current_gpu);
  bool is_it = current && PyLong_AsLong(current) == gpu;
  Py_XDECREF(current);
  return is_it;
}

static PyObject *new_empty(int gpu, gk_dtype dtype, const gk_shape *shape) {
  int64_t steps[GK_MAX_AXES], step = 1;
  for (int axis = shape->rank - 1; axis >= 0; step *= shape->size[axis--]) steps[axis] = step;
  PyObject *sizes = integers(shape->size, shape->rank), *strides = integers(steps, shape->rank);
  PyObject *tensor = NULL, *type = torch_dtype(dtype);
  if (sizes && strides && (gpu < 0 || is_current_gpu(gpu))) {
    tensor = PyObject_CallFunctionObjArgs(host.empty[gpu >= 0], sizes, strides, type, NULL);
  } else if (!PyErr_Occurred()) {
    tensor = PyObject_CallFunction(host.empty_on_gpu, "iOO", gpu, sizes, type);
  }
  Py_XDECREF(sizes);
  Py_XDECREF(strides);
  return tensor;
}

static block *new_block(int gpu, const gk_allocation *request) {
  if (!is_current(gpu, request->stream)) return NULL;
  gk_shape words = {1, {(int64_t)(request->bytes + 7) / 8}};
  gk_dtype dtype = request->shape ? request->dtype : GK_I64;
  PyObject *tensor = new_empty(gpu, dtype, request->shape ? request->shape : &words);
  DLTensor described;
  block *b = NULL;
  if (tensor && host.exchange->describe(tensor, &described) == 0) {
    b = malloc(sizeof *b);
    if (!b) PyErr_NoMemory();
  }
  if (!b) {
    Py_XDECREF(tensor);
    return NULL;
  }
  *b = (block){tensor, described.data, request->bytes, dtype, .is_listed = true, .next = listed};
  return listed = b;
}

static void forget_failure(void) {
  Py_CLEAR(failure.type);
  Py_CLEAR(failure.value);
  Py_CLEAR(failure.traceback);
}

// gk frees what it can after a failure and tries again, so the exception is only put aside.
static void *allocate(void *gpu, const gk_allocation *request, void **owner) {
  PyGILState_STATE gil = PyGILState_Ensure();
  forget_failure();
  block *b = *owner = new_block(*(const int *)gpu, request);
  if (!b) PyErr_Fetch(&failure.type, &failure.value, &failure.traceback);
  PyGILState_Release(gil);
  return b ? (void *)b->data : NULL;
}

static void release(void *gpu, void *memory, void *owner) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE gil = PyGILState_Ensure();
  block *b = owner;
  PyObject *tensor = b->tensor;
  b->tensor = NULL;
  if (!b->is_listed) free(b);
  Py_DECREF(tensor);
  PyGILState_Release(gil);
}

void use_torch_memory(void) {
  static int gpus[1 + MAX_GPUS];
  for (int gpu = -1; gpu < MAX_GPUS; gpu++) {
    gpus[1 + gpu] = gpu;
    gk_allocator_options allocator = {allocate, release, &gpus[1 + gpu], LEAST_TEMPORARY};
    gk_set_allocator(host.cx, device_of(gpu), &allocator);
  }
}

bool raise_allocation_error(void) {
  if (!failure.type) return false;
  PyErr_Restore(failure.type, failure.value, failure.traceback);
  failure.type = failure.value = failure.traceback = NULL;
  return true;
}

// A result will own its autograd node, and that the ctx, so the ctx must not own the result itself.
static bool hold_alias(block *b) {
  PyObject *result = b->tensor, *alias = PyObject_CallMethodObjArgs(result, names.detach, NULL);
  if (!alias) return false;
  Py_DECREF(b->tensor ? result : alias);
  if (b->tensor) b->tensor = alias;
  return true;
}

bool end_allocations(bool *is_held) {
  bool is_sound = !PyErr_Occurred();
  while (listed) {
    block *b = listed;
    if (is_sound && b->is_given && b->tensor) is_sound = *is_held = hold_alias(b);
    listed = b->next;
    b->is_listed = false;
    if (!b->tensor) free(b);
  }
  forget_failure();
  return is_sound;
}

// ---- Results ----

static block *unused_block(const gk_tensor *t) {
  uintptr_t data = (uintptr_t)gk_tensor_data(t);
  block *b = listed;
  while (b && !(b->tensor && data - (uintptr_t)b->data < b->size)) b = b->next;
  return b && !b->is_given ? b : NULL;
}

static bool has_form_of(const DLTensor *described, const gk_tensor *t) {
  const gk_shape *shape = gk_tensor_shape(t);
  bool is_alike = described->data == gk_tensor_data(t) && described->ndim == shape->rank;
  for (int axis = 0; is_alike && axis < shape->rank; axis++) {
    is_alike = described->shape[axis] == shape->size[axis] &&
               (shape->size[axis] == 1 || described->strides[axis] == gk_tensor_strides(t)[axis]);
  }
  return is_alike;
}

// Autograd counts neither step as a view, so the result may be changed in place.
static PyObject *restrided(const block *b, const gk_tensor *t) {
  gk_dtype dtype = gk_tensor_dtype(t);
  const gk_shape *shape = gk_tensor_shape(t);
  PyObject *typed = dtype == b->dtype
                        ? Py_NewRef(b->tensor)
                        : PyObject_CallMethod(b->tensor, "view", "O", torch_dtype(dtype));
  if (!typed) return NULL;
  size_t offset = (size_t)((const char *)gk_tensor_data(t) - b->data) / gk_dtype_size(dtype);
  PyObject *result =
      PyObject_CallMethod(typed, "as_strided_", "NNn", integers(shape->size, shape->rank),
                          integers(gk_tensor_strides(t), shape->rank), (Py_ssize_t)offset);
  Py_DECREF(typed);
  return result;
}

static PyObject *give_block(block *b, const gk_tensor *t) {
  DLTensor described;
  if (host.exchange->describe(b->tensor, &described) != 0) return NULL;
  b->is_given = true;
  bool is_it = b->dtype == gk_tensor_dtype(t) && has_form_of(&described, t);
  return is_it ? Py_NewRef(b->tensor) : restrided(b, t);
}

PyObject *tensor_to_python(const gk_tensor *t) {
  gk_dtype dtype = gk_tensor_dtype(t);
  if (gk_dtype_is_quantized(dtype)) {
    return PyErr_Format(host.error_class, "PyTorch has no dtype for a %s result",
                        gk_dtype_name(dtype));
  }
  block *b = unused_block(t);
  if (b) return give_block(b, t);
  gk_tensor *copy = NULL;
  if (!succeeded(gk_cast(host.cx, t, dtype, &copy, NULL))) return NULL;
  PyObject *result = give_block(unused_block(copy), copy);
  gk_tensor_release(copy);
  return result;
}
