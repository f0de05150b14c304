// Python's objects as gk's values, and back.
#include "native.h"

#define CAPSULE_NAME "gk_torch.value"

const gk_value *capsule_value(PyObject *capsule) {
  return PyCapsule_GetPointer(capsule, CAPSULE_NAME);
}

// ---- To gk ----

// PyTorch may negate a view by a flag, as for the imaginary part of a conjugate. DLPack drops that.
static PyObject *with_its_sign(PyObject *tensor) {
  PyObject *is_negated = PyObject_CallMethodObjArgs(tensor, names.is_neg, NULL);
  if (!is_negated) return NULL;
  bool is_plain = is_negated == Py_False;
  Py_DECREF(is_negated);
  return is_plain ? Py_NewRef(tensor) : PyObject_CallMethodObjArgs(tensor, names.resolve_neg, NULL);
}

static bool lend(PyObject *given, gk_value *out, int *gpu) {
  struct DLManagedTensorVersioned *managed;
  PyObject *tensor = with_its_sign(given);
  bool is_lent = tensor && host.exchange->lend(tensor, &managed) == 0;
  Py_XDECREF(tensor);
  if (!is_lent) return false;
  managed->flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
  DLDevice device = managed->dl_tensor.device;
  if (*gpu < 0 && device.device_type == kDLCUDA && !follow_stream(*gpu = device.device_id)) {
    managed->deleter(managed);
    return false;
  }
  gk_tensor *t;
  if (!succeeded(gk_tensor_from_dlpack_versioned(host.cx, managed, &t))) {
    managed->deleter(managed);
    return false;
  }
  *out = gk_tensor_value(t);
  return true;
}

static bool from_lua_value(PyObject *object, gk_value *out) {
  PyObject *capsule = PyObject_GetAttr(object, names.capsule);
  const gk_value *value = capsule ? capsule_value(capsule) : NULL;
  if (value) *out = *value;
  Py_XDECREF(capsule);
  return value;
}

static bool from_sparse(PyObject *pair, gk_value *out, int *gpu) {
  PyObject *blocks = PyTuple_GetItem(pair, 0), *layout = PyTuple_GetItem(pair, 1);
  if (!is_a(blocks, host.tensor_class) || !is_a(layout, host.layout_class)) {
    PyErr_Format(PyExc_TypeError, "a Sparse is a tensor and a Layout, got %R and %R",
                 Py_TYPE(blocks), Py_TYPE(layout));
    return false;
  }
  gk_value lent = {0}, on = {0};
  gk_sparse *s = NULL;
  bool is_made = from_lua_value(layout, &on) && lend(blocks, &lent, gpu) &&
                 succeeded(gk_sparse_new(host.cx, lent.tensor, on.layout, &s, NULL));
  free_value(lent);
  if (is_made) *out = gk_sparse_value(s);
  return is_made;
}

// They start as nil, so that the value can be freed at any point.
static void *new_values(size_t count) {
  void *values = calloc(count + 1, sizeof(gk_value));
  return values ? values : PyErr_NoMemory();
}

static bool from_tuple(PyObject *tuple, gk_value *out, int *gpu, int depth) {
  size_t count = (size_t)PyTuple_Size(tuple);
  gk_value *items = new_values(count);
  if (!items) return false;
  *out = (gk_value){GK_VALUE_ARRAY, .object.items = items, .length = count};
  for (size_t i = 0; i < count; i++) {
    if (!value_from_python(PyTuple_GetItem(tuple, (Py_ssize_t)i), &items[i], gpu, depth + 1)) {
      return false;
    }
  }
  return true;
}

static bool from_list(PyObject *list, gk_value *out, int *gpu, int depth) {
  PyObject *tuple = PyList_AsTuple(list);
  bool is_done = tuple && from_tuple(tuple, out, gpu, depth);
  Py_XDECREF(tuple);
  return is_done;
}

static bool from_dict(PyObject *dict, gk_value *out, int *gpu, int depth) {
  size_t count = (size_t)PyDict_Size(dict);
  gk_field *fields = new_values(2 * count);
  if (!fields) return false;
  *out = (gk_value){GK_VALUE_TABLE, .object.fields = fields, .length = count};
  PyObject *key, *value;
  Py_ssize_t position = 0;
  for (size_t i = 0; i < count && PyDict_Next(dict, &position, &key, &value); i++) {
    if (!value_from_python(key, &fields[i].key, gpu, depth + 1) ||
        !value_from_python(value, &fields[i].value, gpu, depth + 1)) {
      return false;
    }
  }
  return true;
}

static bool from_string(PyObject *string, gk_value *out) {
  Py_ssize_t length = PyBytes_Check(string) ? PyBytes_Size(string) : 0;
  const char *text =
      PyBytes_Check(string) ? PyBytes_AsString(string) : PyUnicode_AsUTF8AndSize(string, &length);
  if (text) *out = (gk_value){GK_VALUE_STRING, .string = text, (size_t)length};
  return text;
}

// NumPy's integers and floats are numbers too. Its booleans are not, as Lua would take 0 for true.
static bool is_real(PyObject *object) {
  if (PyFloat_Check(object)) return true;
  PyObject *numbers = PyImport_ImportModule("numbers");
  PyObject *real = numbers ? PyObject_GetAttrString(numbers, "Real") : NULL;
  bool is_one = real && PyObject_IsInstance(object, real) == 1;
  Py_XDECREF(numbers);
  Py_XDECREF(real);
  return is_one;
}

static bool from_number(PyObject *number, gk_value *out) {
  if (PyIndex_Check(number)) {
    *out = gk_integer_value(PyLong_AsLongLong(number));
  } else if (is_real(number)) {
    *out = gk_real_value(PyFloat_AsDouble(number));
  }
  if (out->kind == GK_VALUE_NUMBER && !PyErr_Occurred()) return true;
  PyErr_Clear();
  PyErr_Format(PyExc_TypeError, "gk cannot take %.80R, a %R", number, Py_TYPE(number));
  return false;
}

bool check_depth(int depth) {
  if (depth < GK_MAX_VALUE_DEPTH) return true;
  PyErr_Format(PyExc_ValueError, "an argument is nested more than %d deep", GK_MAX_VALUE_DEPTH);
  return false;
}

bool value_from_python(PyObject *object, gk_value *out, int *gpu, int depth) {
  *out = (gk_value){0};
  if (object == Py_None) return true;
  if (PyBool_Check(object)) {
    *out = gk_boolean_value(object == Py_True);
    return true;
  }
  if (is_a(object, host.tensor_class)) return lend(object, out, gpu);
  if (is_a(object, host.value_class)) return from_lua_value(object, out);
  if (PyUnicode_Check(object) || PyBytes_Check(object)) return from_string(object, out);
  if (!check_depth(depth)) return false;
  if (is_a(object, host.sparse_class)) return from_sparse(object, out, gpu);
  if (PyTuple_Check(object)) return from_tuple(object, out, gpu, depth);
  if (PyList_Check(object)) return from_list(object, out, gpu, depth);
  if (PyDict_Check(object)) return from_dict(object, out, gpu, depth);
  return from_number(object, out);
}

void free_value(gk_value value) {
  if (value.kind == GK_VALUE_TENSOR) gk_tensor_release(value.tensor);
  if (value.kind == GK_VALUE_SPARSE) gk_sparse_release(value.sparse);
  if (value.kind == GK_VALUE_ARRAY) {
    for (size_t i = 0; i < value.length; i++) free_value(value.object.items[i]);
    free((void *)value.object.items);
  }
  if (value.kind == GK_VALUE_TABLE) {
    for (size_t i = 0; i < value.length; i++) {
      free_value(value.object.fields[i].key);
      free_value(value.object.fields[i].value);
    }
    free((void *)value.object.fields);
  }
}

// ---- To Python ----

static void delete_capsule(PyObject *capsule) {
  gk_value *value = (gk_value *)capsule_value(capsule);
  gk_value_release(value);
  free(value);
}

static PyObject *to_lua_value(PyObject *class, gk_value value) {
  gk_value *own = new_values(0);
  PyObject *capsule = own ? PyCapsule_New(own, CAPSULE_NAME, delete_capsule) : NULL;
  if (!capsule) {
    free(own);
    return NULL;
  }
  bool is_shared = succeeded(gk_value_share(host.cx, value, own));
  PyObject *object = is_shared ? PyObject_CallMethod(class, "owning", "O", capsule) : NULL;
  Py_DECREF(capsule);
  return object;
}

static PyObject *to_sparse(const gk_sparse *s) {
  PyObject *blocks = tensor_to_python(gk_sparse_blocks(s));
  gk_value on = gk_layout_value(gk_sparse_layout(s));
  PyObject *layout = blocks ? to_lua_value(host.layout_class, on) : NULL;
  PyObject *pair =
      layout ? PyObject_CallFunctionObjArgs(host.sparse_class, blocks, layout, NULL) : NULL;
  Py_XDECREF(blocks);
  Py_XDECREF(layout);
  return pair;
}

static PyObject *to_list(gk_value array) {
  PyObject *list = PyList_New((Py_ssize_t)array.length);
  for (size_t i = 0; list && i < array.length; i++) {
    PyObject *item = value_to_python(array.object.items[i]);
    if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) != 0) Py_CLEAR(list);
  }
  return list;
}

static PyObject *to_dict(gk_value table) {
  PyObject *dict = PyDict_New();
  for (size_t i = 0; dict && i < table.length; i++) {
    PyObject *key = value_to_python(table.object.fields[i].key);
    PyObject *value = key ? value_to_python(table.object.fields[i].value) : NULL;
    if (!value || PyDict_SetItem(dict, key, value) != 0) Py_CLEAR(dict);
    Py_XDECREF(key);
    Py_XDECREF(value);
  }
  return dict;
}

PyObject *value_to_python(gk_value value) {
  switch (value.kind) {
    case GK_VALUE_NIL: break;
    case GK_VALUE_BOOLEAN: return PyBool_FromLong(value.boolean);
    case GK_VALUE_NUMBER:
      return value.number.is_integer ? PyLong_FromLongLong(value.number.integer)
                                     : PyFloat_FromDouble(value.number.real);
    case GK_VALUE_STRING:
      return PyUnicode_DecodeUTF8(value.string, (Py_ssize_t)value.length, "replace");
    case GK_VALUE_TENSOR: return tensor_to_python(value.tensor);
    case GK_VALUE_LAYOUT: return to_lua_value(host.layout_class, value);
    case GK_VALUE_SPARSE: return to_sparse(value.sparse);
    case GK_VALUE_ARRAY: return to_list(value);
    case GK_VALUE_TABLE: return to_dict(value);
    case GK_VALUE_HANDLE: return to_lua_value(host.value_class, value);
  }
  Py_RETURN_NONE;
}
