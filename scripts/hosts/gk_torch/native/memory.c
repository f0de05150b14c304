// gk's memory is vectors of bytes that PyTorch allocates. A result becomes a tensor over the same
// storage, so PyTorch can resize it, record streams on it and account for it like any other.
#include "native.h"

#define MAX_GPUS 16

typedef struct block {
  PyObject *bytes;  // NULL once gk has let go
  const char *data;
  size_t size;
  bool is_listed, is_given;
  struct block *next;
} block;

// The GIL guards these.
static block *listed;  // the blocks of the call in progress
static PyObject *allocators[1 + MAX_GPUS];
static struct {
  PyObject *type, *value, *traceback;
} failure;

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

// The size is a multiple of every dtype's.
static block *new_block(PyObject **allocator, size_t bytes, void *stream) {
  int gpu = (int)(allocator - allocators) - 1;
  if (!is_current(gpu, stream)) return NULL;
  if (!*allocator) *allocator = PyObject_CallFunction(host.allocator, "i", gpu);
  size_t size = (bytes + 7) / 8 * 8;
  PyObject *vector = *allocator ? PyObject_CallFunction(*allocator, "n", (Py_ssize_t)size) : NULL;
  DLTensor described;
  block *b = NULL;
  if (vector && host.exchange->describe(vector, &described) == 0) {
    b = malloc(sizeof *b);
    if (!b) PyErr_NoMemory();
  }
  if (!b) {
    Py_XDECREF(vector);
    return NULL;
  }
  *b = (block){vector, described.data, size, .is_listed = true, .next = listed};
  return listed = b;
}

static void forget_failure(void) {
  Py_CLEAR(failure.type);
  Py_CLEAR(failure.value);
  Py_CLEAR(failure.traceback);
}

// gk frees what it can after a failure and tries again, so the exception is only put aside.
static void *allocate(void *allocator, size_t bytes, void *stream, void **owner) {
  PyGILState_STATE gil = PyGILState_Ensure();
  forget_failure();
  block *b = *owner = new_block(allocator, bytes, stream);
  if (!b) PyErr_Fetch(&failure.type, &failure.value, &failure.traceback);
  PyGILState_Release(gil);
  return b ? (void *)b->data : NULL;
}

static void release(void *allocator, void *memory, void *owner) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE gil = PyGILState_Ensure();
  block *b = owner;
  PyObject *bytes = b->bytes;
  b->bytes = NULL;
  if (!b->is_listed) free(b);
  Py_DECREF(bytes);
  PyGILState_Release(gil);
}

void use_torch_memory(void) {
  for (int gpu = -1; gpu < MAX_GPUS; gpu++) {
    gk_allocator allocator = {allocate, release, &allocators[1 + gpu]};
    gk_set_allocator(host.cx, device_of(gpu), &allocator);
  }
}

bool raise_allocation_error(void) {
  if (!failure.type) return false;
  PyErr_Restore(failure.type, failure.value, failure.traceback);
  failure.type = failure.value = failure.traceback = NULL;
  return true;
}

bool end_allocations(void) {
  bool is_held = false;
  while (listed) {
    block *b = listed;
    listed = b->next;
    is_held |= b->is_given && b->bytes;
    b->is_listed = false;
    if (!b->bytes) free(b);
  }
  forget_failure();
  return is_held;
}

// ---- Results ----

static block *unused_block(const gk_tensor *t) {
  uintptr_t data = (uintptr_t)gk_tensor_data(t);
  block *b = listed;
  while (b && !(b->bytes && data - (uintptr_t)b->data < b->size)) b = b->next;
  return b && !b->is_given ? b : NULL;
}

static PyObject *integers(const int64_t *values, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *item = PyLong_FromLongLong(values[i]);
    if (!item || PyTuple_SetItem(tuple, i, item) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

// Autograd does not count a change of dtype as a view, so the result may be changed in place.
static PyObject *give_block(block *b, const gk_tensor *t, PyObject *dtype) {
  static PyObject *view, *as_strided;
  if (!view) view = PyUnicode_InternFromString("view");
  if (!as_strided) as_strided = PyUnicode_InternFromString("as_strided_");
  const gk_shape *shape = gk_tensor_shape(t);
  size_t bytes = (size_t)((const char *)gk_tensor_data(t) - b->data);
  PyObject *sizes = integers(shape->size, shape->rank);
  PyObject *strides = integers(gk_tensor_strides(t), shape->rank);
  PyObject *offset = PyLong_FromSize_t(bytes / gk_dtype_size(gk_tensor_dtype(t)));
  bool is_ready = view && as_strided && sizes && strides && offset;
  b->is_given = true;
  PyObject *flat = is_ready ? PyObject_CallMethodObjArgs(b->bytes, view, dtype, NULL) : NULL;
  PyObject *result =
      flat ? PyObject_CallMethodObjArgs(flat, as_strided, sizes, strides, offset, NULL) : NULL;
  Py_XDECREF(flat);
  Py_XDECREF(sizes);
  Py_XDECREF(strides);
  Py_XDECREF(offset);
  return result;
}

PyObject *tensor_to_python(const gk_tensor *t) {
  const char *name = gk_dtype_name(gk_tensor_dtype(t));
  PyObject *dtype = PyDict_GetItemString(host.dtypes, name);
  if (!dtype) return PyErr_Format(host.error_class, "PyTorch has no dtype for a %s result", name);
  block *b = unused_block(t);
  if (b) return give_block(b, t, dtype);
  gk_tensor *copy = NULL;
  if (!succeeded(gk_cast(host.cx, t, gk_tensor_dtype(t), &copy, NULL))) return NULL;
  PyObject *result = give_block(unused_block(copy), copy, dtype);
  gk_tensor_release(copy);
  return result;
}
