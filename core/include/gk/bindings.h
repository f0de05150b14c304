// For gk's own Lua bindings, which live in another library. This is not part of the interface: gk.h
// does not include it, and any version may change it.
#ifndef GK_BINDINGS_H
#define GK_BINDINGS_H

#include "gk/context.h"
#include "gk/layout.h"

// The live bytes of all devices together, and the bytes that the host has lent. It is cheap enough
// to ask after every op.
GK_API size_t gk_live_bytes(const gk_context *cx);

// How many more bytes may be live on the fullest device in use. It is as cheap.
GK_API size_t gk_spare_bytes(const gk_context *cx);

// For pictures: counts one batch entry's elements in square cells, row by row. `counts` has
// `length` places, which must be ceil(rows / cell) * ceil(cols / cell).
GK_API gk_status gk_layout_coverage(gk_context *cx, const gk_layout *layout, int64_t batch,
                                    int64_t cell, int64_t *counts, size_t length);

// ---- JSON, such as a checkpoint's config.json ----

typedef enum {
  GK_JSON_NULL,
  GK_JSON_BOOLEAN,
  GK_JSON_NUMBER,
  GK_JSON_STRING,
  GK_JSON_ARRAY,
  GK_JSON_OBJECT,
} gk_json_kind;

typedef struct gk_json {
  gk_json_kind kind;
  char *key;         // of an object's item
  char *text;        // a string
  gk_scalar number;  // a number, or a boolean as 0 or 1
  size_t count;      // of an array's or object's items
  struct gk_json *items;
} gk_json;

GK_API gk_status gk_json_read(gk_context *cx, const char *path, gk_json **out);
GK_API void gk_json_release(gk_json *root);  // NULL is ignored

#endif
