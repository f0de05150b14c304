// The Python module: starting the interpreter, calling the functions of calls.lua one thread at a
// time, and the tokens that own what a forward pass has saved.
#include "native.h"
// Python.h comes first.
#include <pthread.h>

#include "gk/layer_bindings.h"

host_state host;
python_names names;

static bool raise_error(const char *message, const char *traceback) {
  if (raise_allocation_error()) return false;
  PyObject *error = PyObject_CallMethod(host.error_class, "from_lua", "yy", message, traceback);
  if (error) PyErr_SetObject(host.error_class, error);
  Py_XDECREF(error);
  return false;
}

bool succeeded(gk_status status) {
  return status == GK_OK || raise_error(gk_last_error(host.cx), "");
}

static bool lua_succeeded(gk_status status) {
  return status == GK_OK ||
         raise_error(gk_interpreter_error(host.lua), gk_interpreter_traceback(host.lua));
}

bool follow_stream(int gpu) {
  void *stream;
  return host.exchange->current_stream(kDLCUDA, gpu, &stream) == 0 &&
         succeeded(gk_set_stream(host.cx, (gk_device){GK_CUDA, gpu}, stream));
}

// ---- The lock, and tokens ----
//
// A token is a tensor of one byte. Its address is the key of a record in calls.lua, which is
// released when the token's storage is. That may happen on any thread, and in the middle of a call.

typedef struct token {
  struct DLManagedTensorVersioned managed;
  int64_t size;
  struct token *next;
  _Alignas(16) uint8_t byte;
} token;

static pthread_mutex_t lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static token *dead_tokens;  // the GIL guards it
static gk_value release_record;

static gk_value key_of(const token *t) {
  return gk_integer_value(t ? (int64_t)(uintptr_t)&t->byte : 0);
}

static bool take_lock(void) {
  if (pthread_mutex_trylock(&lock) == 0) return true;
  PyThreadState *thread = PyEval_SaveThread();
  int failed = pthread_mutex_lock(&lock);
  PyEval_RestoreThread(thread);
  if (failed) PyErr_SetString(host.error_class, "gk cannot be called from inside one of its calls");
  return !failed;
}

// Holding the GIL from the last look at the list to the unlocking leaves no token behind.
static void give_lock(void) {
  while (dead_tokens) {
    token *t = dead_tokens;
    dead_tokens = t->next;
    gk_value key = key_of(t);
    gk_interpreter_invoke(host.lua, release_record, NULL, &key, 1, NULL, 0);
    free(t);
  }
  pthread_mutex_unlock(&lock);
}

static PyObject *lock_for_fork(PyObject *module, PyObject *unused) {
  return take_lock() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *unlock_parent(PyObject *module, PyObject *unused) {
  give_lock();
  Py_RETURN_NONE;
}

// The child's thread is not the one that the lock knows as its owner.
static PyObject *unlock_child(PyObject *module, PyObject *unused) {
  lock = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
  Py_RETURN_NONE;
}

static void bury(token *t) {
  t->next = dead_tokens;
  dead_tokens = t;
}

static void delete_token(struct DLManagedTensorVersioned *managed) {
  if (!Py_IsInitialized()) return;
  PyGILState_STATE gil = PyGILState_Ensure();
  bury((token *)managed);
  if (pthread_mutex_trylock(&lock) == 0) give_lock();
  PyGILState_Release(gil);
}

static PyObject *token_to_python(token *t) {
  t->size = 1;
  t->managed = (struct DLManagedTensorVersioned){
      .version = {.major = 1},
      .deleter = delete_token,
      .dl_tensor = {&t->byte, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &t->size, &t->size}};
  void *tensor = NULL;
  return host.exchange->adopt(&t->managed, &tensor) == 0 ? tensor : NULL;
}

// ---- Calls ----
//
// A function fetches its arguments and delivers its result by calling the host. It can then do both
// inside a gk.scope, which lets go of them at once.

static gk_value arguments, delivered;

static gk_status give_arguments(gk_host_call *call, const gk_value *given, int count, void *data) {
  gk_status status = GK_OK;
  for (size_t i = 0; i < arguments.length && status == GK_OK; i++) {
    status = gk_host_return(call, arguments.object.items[i]);
  }
  return status;
}

static gk_status deliver(gk_host_call *call, const gk_value *given, int count, void *data) {
  gk_value_release(&delivered);
  return count > 0 ? gk_value_share(host.cx, given[0], &delivered) : GK_OK;
}

static bool seed_generator(PyObject *seed, int *gpu) {
  gk_value state;
  bool is_done = value_from_python(seed, &state, gpu, 0) &&
                 succeeded(gk_restore_rng_state(host.cx, state.tensor));
  free_value(state);
  return is_done;
}

static bool run(const gk_value *function, PyObject *given, int gpu, PyObject *seed,
                const token *t) {
  bool is_seeded = is_a(seed, host.tensor_class);
  if ((gpu >= 0 && !follow_stream(gpu)) || !value_from_python(given, &arguments, &gpu, 0) ||
      (is_seeded && !seed_generator(seed, &gpu)) || !succeeded(gk_poll(host.cx, device_of(gpu))) ||
      !succeeded(gk_set_default_device(host.cx, device_of(gpu)))) {
    return false;
  }
  uint64_t draws = gk_draw_count(host.cx);
  gk_value key = key_of(t);
  PyThreadState *thread = PyEval_SaveThread();
  gk_status status = gk_interpreter_invoke(host.lua, *function, NULL, &key, 1, NULL, 0);
  PyEval_RestoreThread(thread);
  return lua_succeeded(status) &&
         (seed != Py_False || gk_draw_count(host.cx) == draws ||
          raise_error("the op draws random numbers, so make it with random=True", ""));
}

PyObject *call_lua(const gk_value *function, PyObject *given, int gpu, PyObject *seed,
                   PyObject **token_out, bool *is_held) {
  token *t = token_out ? calloc(1, sizeof *t) : NULL;
  if (token_out && !t) return PyErr_NoMemory();
  if (!take_lock()) {
    free(t);
    return NULL;
  }
  PyObject *result = run(function, given, gpu, seed, t) ? value_to_python(delivered) : NULL;
  gk_value_release(&delivered);
  free_value(arguments);
  arguments = (gk_value){0};
  if (!end_allocations(is_held)) Py_CLEAR(result);
  if (t && result) *token_out = token_to_python(t);
  if (t && !(result && *token_out)) {
    bury(t);
    Py_CLEAR(result);
  }
  give_lock();
  return result;
}

static PyObject *call(PyObject *module, PyObject *given) {
  PyObject *capsule, *tuple, *seed;
  int gpu;
  bool is_held;
  if (!PyArg_ParseTuple(given, "OO!iO", &capsule, &PyTuple_Type, &tuple, &gpu, &seed)) return NULL;
  const gk_value *function = capsule_value(capsule);
  return function ? call_lua(function, tuple, gpu, seed, NULL, &is_held) : NULL;
}

// ---- Starting ----

static PyObject *start_lua(const char *source, size_t length) {
  if (gk_context_create(&host.cx) != GK_OK) return PyErr_NoMemory();
  use_torch_memory();
  gk_value functions;
  if (!succeeded(gk_set_default_device(host.cx, device_of(-1))) ||
      !succeeded(gk_interpreter_create(host.cx, NULL, &host.lua)) ||
      !lua_succeeded(gk_interpreter_register(host.lua, "arguments", give_arguments, NULL)) ||
      !lua_succeeded(gk_interpreter_register(host.lua, "deliver", deliver, NULL)) ||
      !lua_succeeded(gk_interpreter_eval(host.lua, "gk_torch", source, length, &functions)) ||
      !succeeded(gk_value_share(host.cx, gk_value_field(functions, "release"), &release_record))) {
    return NULL;
  }
  return value_to_python(functions);
}

// What it is given lives for good, since PyTorch may free a token at any time.
static PyObject *start(PyObject *module, PyObject *given) {
  if (host.cx) return PyErr_Format(PyExc_ImportError, "gk_torch starts only once in a process");
  PyObject *exchange;
  const char *source;
  Py_ssize_t length;
  if (!PyArg_ParseTuple(given, "y#OOOOOOOOOOOO", &source, &length, &exchange, &host.tensor_class,
                        &host.parameter_class, &host.value_class, &host.layout_class,
                        &host.sparse_class, &host.error_class, &host.dtypes, &host.empty[0],
                        &host.empty[1], &host.current_gpu, &host.empty_on_gpu)) {
    return NULL;
  }
  Py_INCREF(given);
  host.exchange = PyCapsule_GetPointer(exchange, "dlpack_exchange_api");
  if (!host.exchange) return NULL;
  if (host.exchange->major != 1) {
    return PyErr_Format(PyExc_ImportError, "PyTorch has DLPack %u, and gk_torch needs DLPack 1",
                        host.exchange->major);
  }
  return start_lua(source, (size_t)length);
}

PyMODINIT_FUNC PyInit__native(void) {
  static PyMethodDef functions[] = {{"start", start, METH_VARARGS},
                                    {"call", call, METH_VARARGS},
                                    {"start_eager", start_eager, METH_VARARGS},
                                    {"apply", (PyCFunction)(void (*)(void))apply, METH_FASTCALL},
                                    {"forward", forward, METH_VARARGS},
                                    {"saving", saving, METH_VARARGS},
                                    {"addresses", addresses, METH_O},
                                    {"lock", lock_for_fork, METH_NOARGS},
                                    {"unlock", unlock_parent, METH_NOARGS},
                                    {"unlock_child", unlock_child, METH_NOARGS},
                                    {0}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "gk_torch._native", NULL, -1, functions};
#define MAKE_NAME(name) \
  if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
  NAMES(MAKE_NAME)
  return PyModule_Create(&module);
}
