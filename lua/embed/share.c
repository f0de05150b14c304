// gk_value_share: a deep copy that the host owns. One allocation holds the contents of every table,
// the outermost first, and then the bytes of every string. So the outermost value points to its
// start, whether it is a table or a string.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "embed/interpreter.h"

// A table that is met twice is copied twice, so a small value can have a huge copy.
#define MOST_VALUES ((size_t)1 << 24)
#define MOST_TEXT ((size_t)1 << 30)

// A table's contents as one array, in which a field takes two places.
static const gk_value *contents_of(const gk_value *value) {
  return value->kind == GK_VALUE_ARRAY ? value->object.items
                                       : (const gk_value *)value->object.fields;
}

static size_t places_of(const gk_value *value) {
  return !has_contents(value) ? 0 : value->length * (value->kind == GK_VALUE_ARRAY ? 1 : 2);
}

// ---- Measuring and checking ----

typedef struct {
  gk_context *cx;
  size_t values, text;
} extent;

__attribute__((format(printf, 3, 4))) static gk_status refuse(gk_context *cx, int depth,
                                                              const char *format, ...) {
  char message[160];
  int length = snprintf(message, sizeof message, "share: %s ", depth > 0 ? "an item" : "the value");
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + length, sizeof message - (size_t)length, format, arguments);
  va_end(arguments);
  return gk_set_error(cx, GK_ERROR_ARGUMENT, message);
}

// What a value is called if it cannot leave its context for `cx`; else NULL.
static const char *foreign_noun(const gk_context *cx, const gk_value *value) {
  switch (value->kind) {
    case GK_VALUE_LAYOUT: return context_of(value) == cx ? NULL : "layout";
    case GK_VALUE_SPARSE: return context_of(value) == cx ? NULL : "sparse tensor";
    case GK_VALUE_HANDLE: return handle_context(value->object.handle) == cx ? NULL : "handle";
    default: return NULL;
  }
}

static gk_status measure(extent *e, const gk_value *value, int depth) {
  const char *flaw = FLAW_OF(value);
  if (flaw) return refuse(e->cx, depth, "%s", flaw);
  const char *noun = foreign_noun(e->cx, value);
  if (noun) return refuse(e->cx, depth, "is a %s of another context", noun);
  if (value->kind == GK_VALUE_STRING) {
    if (value->length >= MOST_TEXT - e->text) {
      return refuse(e->cx, 0, "has more than %zu bytes of strings", MOST_TEXT);
    }
    e->text += value->length + 1;
  }
  if (!has_contents(value)) return GK_OK;
  if (depth == GK_MAX_VALUE_DEPTH) return refuse(e->cx, 0, "nests tables more than %d deep", depth);
  if (value->length > MOST_VALUES || (e->values += places_of(value)) > MOST_VALUES) {
    return refuse(e->cx, 0, "holds more than %zu values", MOST_VALUES);
  }
  gk_status status = GK_OK;
  for (size_t i = 0; i < places_of(value) && status == GK_OK; i++) {
    status = measure(e, &contents_of(value)[i], depth + 1);
  }
  return status;
}

// ---- Copying ----

typedef struct {
  gk_context *cx;
  gk_value *values;  // the next free places, which are nil
  char *text;
} arena;

static gk_status copy(arena *a, const gk_value *from, gk_value *to);

static gk_status copy_contents(arena *a, const gk_value *from, gk_value *to) {
  size_t places = places_of(from);
  gk_value *contents = a->values;
  a->values += places;
  *to = from->kind == GK_VALUE_ARRAY ? gk_array_value(contents, from->length)
                                     : gk_table_value((gk_field *)contents, from->length);
  const gk_handle *h = from->object.handle;
  if (h && handle_context(h) == a->cx) to->object.handle = gk_handle_retain(h);
  gk_status status = GK_OK;
  for (size_t i = 0; i < places && status == GK_OK; i++) {
    status = copy(a, &contents_of(from)[i], &contents[i]);
  }
  return status;
}

// Even after a failure, `to` can be released.
static gk_status copy(arena *a, const gk_value *from, gk_value *to) {
  *to = *from;
  switch (from->kind) {
    case GK_VALUE_STRING:
      to->string = memcpy(a->text, from->string, from->length);
      a->text += from->length + 1;
      break;
    case GK_VALUE_TENSOR:
      if (context_of(from) != a->cx) return gk_tensor_share(a->cx, from->tensor, &to->tensor);
      gk_tensor_retain(from->tensor);
      break;
    case GK_VALUE_LAYOUT: gk_layout_retain(from->layout); break;
    case GK_VALUE_SPARSE: gk_sparse_retain(from->sparse); break;
    case GK_VALUE_HANDLE: gk_handle_retain(from->object.handle); break;
    case GK_VALUE_ARRAY:
    case GK_VALUE_TABLE: return copy_contents(a, from, to);
    default: break;
  }
  return GK_OK;
}

gk_status gk_value_share(gk_context *cx, gk_value value, gk_value *out) {
  if (out) *out = (gk_value){0};
  if (!cx) return GK_ERROR_ARGUMENT;
  if (!out) return gk_set_error(cx, GK_ERROR_ARGUMENT, "share: out is missing");
  extent e = {cx};
  gk_status status = measure(&e, &value, 0);
  if (status != GK_OK) return status;
  arena a = {cx};
  if (has_contents(&value) || value.kind == GK_VALUE_STRING) {
    a.values = calloc(1, e.values * sizeof *a.values + e.text + 1);
    if (!a.values) return gk_set_error(cx, GK_ERROR_MEMORY, "share: out of host memory");
    a.text = (char *)(a.values + e.values);
  }
  status = copy(&a, &value, out);  // NOLINT(clang-analyzer-unix.Malloc): `out` points to the block
  if (status != GK_OK) gk_value_release(out);
  return status;
}

// ---- Releasing ----

static void release_objects(const gk_value *value) {
  if (value->kind == GK_VALUE_TENSOR) gk_tensor_release(value->tensor);
  if (value->kind == GK_VALUE_LAYOUT) gk_layout_release(value->layout);
  if (value->kind == GK_VALUE_SPARSE) gk_sparse_release(value->sparse);
  if (value->kind == GK_VALUE_HANDLE || has_contents(value))
    gk_handle_release(value->object.handle);
  for (size_t i = 0; i < places_of(value); i++) release_objects(&contents_of(value)[i]);
}

void gk_value_release(gk_value *value) {
  if (!value) return;
  release_objects(value);
  if (value->kind == GK_VALUE_STRING) free((char *)value->string);
  if (has_contents(value)) free((gk_value *)contents_of(value));
  *value = (gk_value){0};
}
