// An op's forward pass in eager mode. It is in C because a small kernel's launch takes less time
// than a few lines of Python.
#include "native.h"

static struct {
  const gk_value *call, *forward;  // of calls.lua
  PyObject *tensor_template, *unflatten, *is_grad_enabled, *is_plain_class;
  PyObject *apply;  // of the autograd function, whose forward is the one below
} eager;

PyObject *start_eager(PyObject *module, PyObject *given) {
  PyObject *call, *saving_call;
  if (!PyArg_ParseTuple(given, "OOOOOOO", &call, &saving_call, &eager.tensor_template,
                        &eager.unflatten, &eager.is_grad_enabled, &eager.is_plain_class,
                        &eager.apply) ||
      !(eager.call = capsule_value(call)) || !(eager.forward = capsule_value(saving_call))) {
    return NULL;
  }
  Py_INCREF(given);
  Py_RETURN_NONE;
}

// ---- Templates, as `flatten` of values.py makes them. LuaValues stay as they are. ----

static PyObject *flatten(PyObject *value, PyObject *tensors, int depth);

static PyObject *flatten_item(PyObject *dict, PyObject *item, PyObject *tensors, int depth) {
  if (!dict) return flatten(item, tensors, depth);
  PyObject *inner = flatten(PyDict_GetItem(dict, item), tensors, depth);
  PyObject *pair = inner ? PyTuple_Pack(2, item, inner) : NULL;
  Py_XDECREF(inner);
  return pair;
}

// `items` is a tuple, of the keys if there is a dict. It takes over that reference.
static PyObject *flatten_items(PyObject *tag, PyObject *items, PyObject *dict, PyObject *tensors,
                               int depth) {
  Py_ssize_t count = items ? PyTuple_Size(items) : 0;
  PyObject *template = items ? PyTuple_New(1 + count) : NULL;
  if (template) PyTuple_SetItem(template, 0, Py_NewRef(tag));
  for (Py_ssize_t i = 0; template && i < count; i++) {
    PyObject *inner = flatten_item(dict, PyTuple_GetItem(items, i), tensors, depth + 1);
    if (!inner || PyTuple_SetItem(template, 1 + i, inner) != 0) Py_CLEAR(template);
  }
  Py_XDECREF(items);
  return template;
}

static PyObject *sorted_keys(PyObject *dict) {
  PyObject *keys = PyDict_Keys(dict);
  PyObject *sorted = keys && PyList_Sort(keys) == 0 ? PyList_AsTuple(keys) : NULL;
  Py_XDECREF(keys);
  return sorted;
}

static PyObject *flatten(PyObject *value, PyObject *tensors, int depth) {
  if (is_a(value, host.tensor_class)) {
    return PyList_Append(tensors, value) == 0 ? Py_NewRef(eager.tensor_template) : NULL;
  }
  bool is_dict = PyDict_Check(value);
  if (!is_dict && !PyTuple_Check(value) && !PyList_Check(value)) return Py_NewRef(value);
  if (!check_depth(depth)) return NULL;
  if (is_dict) return flatten_items(names.dict, sorted_keys(value), value, tensors, depth);
  PyObject *tag = is_a(value, host.sparse_class) ? names.sparse : names.list;
  return flatten_items(tag, PySequence_Tuple(value), NULL, tensors, depth);
}

// ---- Forward passes that save a record ----

// A hash of where the tensors of a sequence lie, from position `first` on.
static PyObject *hash_addresses(PyObject *tensors, Py_ssize_t first) {
  uint64_t hash = 0;
  for (Py_ssize_t i = first; i < PyTuple_Size(tensors); i++) {
    DLTensor described;
    if (host.exchange->describe(PyTuple_GetItem(tensors, i), &described) != 0) return NULL;
    hash = (hash + (uintptr_t)described.data + described.byte_offset) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  }
  return PyLong_FromLongLong((long long)hash);
}

PyObject *addresses(PyObject *module, PyObject *tensors) {
  return PyTuple_Check(tensors) ? hash_addresses(tensors, 0)
                                : PyErr_Format(PyExc_TypeError, "addresses takes a tuple");
}

// It takes over the reference to `hash`.
static PyObject *save_record(PyObject *call, PyObject *hash, PyObject *seed, PyObject **token,
                             bool *is_held) {
  PyObject *arguments = hash ? PyTuple_New(1 + PyTuple_Size(call)) : NULL;
  for (Py_ssize_t i = 0; arguments && i <= PyTuple_Size(call); i++) {
    PyTuple_SetItem(arguments, i, Py_NewRef(i == 0 ? hash : PyTuple_GetItem(call, i - 1)));
  }
  PyObject *result =
      arguments ? call_lua(eager.forward, arguments, -1, seed, token, is_held) : NULL;
  Py_XDECREF(arguments);
  Py_XDECREF(hash);
  return result;
}

PyObject *saving(PyObject *module, PyObject *given) {
  PyObject *call, *tensors, *seed, *token;
  bool is_held;
  if (!PyArg_ParseTuple(given, "O!O!O", &PyTuple_Type, &call, &PyTuple_Type, &tensors, &seed)) {
    return NULL;
  }
  PyObject *result = save_record(call, hash_addresses(tensors, 0), seed, &token, &is_held);
  return result ? Py_BuildValue("NN", result, token) : NULL;
}

// ---- Under autograd ----
//
// A request is a list, which the ctx keeps. Its first item is the call, which forward replaces by
// the result's template, so that the ctx holds no tensor but those that it saves.

enum { CALL_OR_RESULT, TEMPLATE, SEED };
enum { CTX, REQUEST, FIRST_TENSOR };

// The token, the inputs, and any results.
static bool save_tensors(PyObject *given, PyObject *token, PyObject *results) {
  Py_ssize_t inputs = PyTuple_Size(given) - FIRST_TENSOR;
  Py_ssize_t count = 1 + inputs + (results ? PyList_Size(results) : 0);
  PyObject *saved = PyTuple_New(count);
  for (Py_ssize_t i = 0; saved && i < count; i++) {
    PyObject *t = i == 0        ? token
                  : i <= inputs ? PyTuple_GetItem(given, FIRST_TENSOR + i - 1)
                                : PyList_GetItem(results, i - 1 - inputs);
    PyTuple_SetItem(saved, i, Py_NewRef(t));
  }
  bool is_saved = saved && PyObject_SetAttr(PyTuple_GetItem(given, CTX), names.to_save, saved) == 0;
  Py_XDECREF(saved);
  return is_saved;
}

PyObject *forward(PyObject *module, PyObject *given) {
  PyObject *request = PyTuple_GetItem(given, REQUEST), *token = NULL, *outputs = NULL;
  PyObject *seed = request ? PyList_GetItem(request, SEED) : NULL;
  if (!seed) return NULL;
  bool is_held = false;
  PyObject *result = save_record(PyList_GetItem(request, CALL_OR_RESULT),
                                 hash_addresses(given, FIRST_TENSOR), seed, &token, &is_held);
  PyObject *results = result ? PyList_New(0) : NULL;
  PyObject *template = results ? flatten(result, results, 0) : NULL;
  if (template && PyList_SetItem(request, CALL_OR_RESULT, template) == 0 &&
      PyObject_SetAttr(PyTuple_GetItem(given, CTX), names.request, request) == 0 &&
      save_tensors(given, token, is_held ? results : NULL)) {
    outputs = template == eager.tensor_template ? Py_NewRef(result) : PyList_AsTuple(results);
  }
  Py_XDECREF(result);
  Py_XDECREF(results);
  Py_XDECREF(token);
  return outputs;
}

static PyObject *differentiable(PyObject *call, PyObject *template, PyObject *seed,
                                PyObject *tensors) {
  PyObject *request = Py_BuildValue("[OOO]", call, template, seed);
  bool is_ready = request && PyList_Insert(tensors, 0, request) == 0;
  PyObject *arguments = is_ready ? PyList_AsTuple(tensors) : NULL;
  PyObject *result = arguments ? PyObject_Call(eager.apply, arguments, NULL) : NULL;
  PyObject *form = result ? PyList_GetItem(request, CALL_OR_RESULT) : NULL;
  if (form && form != eager.tensor_template) {
    PyObject *outputs = result;
    result = PyObject_CallFunction(eager.unflatten, "ON", form, PyObject_GetIter(outputs));
    Py_DECREF(outputs);
  }
  Py_XDECREF(arguments);
  Py_XDECREF(request);
  return result;
}

// It takes over the reference. An exception counts as false.
static bool is_true(PyObject *flag) {
  Py_XDECREF(flag);
  return flag == Py_True;
}

// Whether a tensor has memory of its own, unlike a fake tensor or another that handles its ops.
static bool is_plain(PyObject *t) {
  PyObject *class = (PyObject *)Py_TYPE(t);
  bool is_usual = class == host.tensor_class || class == host.parameter_class ||
                  is_true(PyObject_CallFunctionObjArgs(eager.is_plain_class, class, NULL));
  return is_usual && !is_true(PyObject_GetAttr(t, names.is_meta));
}

static PyObject *dispatch(PyObject *call, PyObject *template, PyObject *seed, PyObject *tensors) {
  bool requires_grad = false, is_held;
  for (Py_ssize_t i = 0; i < PyList_Size(tensors); i++) {
    PyObject *t = PyList_GetItem(tensors, i);
    if (!is_plain(t)) return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
    requires_grad = requires_grad || is_true(PyObject_GetAttr(t, names.requires_grad));
    if (PyErr_Occurred()) return NULL;
  }
  if (requires_grad && is_true(PyObject_CallNoArgs(eager.is_grad_enabled))) {
    return differentiable(call, template, seed, tensors);
  }
  return call_lua(eager.call, call, -1, seed, NULL, &is_held);
}

PyObject *apply(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  if (count != 2 || !PyTuple_CheckExact(given[0])) {
    return PyErr_Format(PyExc_TypeError, "apply takes a tuple and a seed");
  }
  PyObject *tensors = PyList_New(0);
  PyObject *template = tensors ? flatten(given[0], tensors, 0) : NULL;
  PyObject *result = template ? dispatch(given[0], template, given[1], tensors) : NULL;
  Py_XDECREF(template);
  Py_XDECREF(tensors);
  return result;
}
