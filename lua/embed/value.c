// Making and inspecting a gk_value. Nothing here touches Lua.
#include <stdio.h>
#include <string.h>

#include "embed/interpreter.h"

gk_value gk_boolean_value(bool boolean) {
  return (gk_value){.kind = GK_VALUE_BOOLEAN, .boolean = boolean};
}

gk_value gk_integer_value(int64_t integer) {
  return (gk_value){.kind = GK_VALUE_NUMBER, .number = gk_integer(integer)};
}

gk_value gk_real_value(double real) {
  return (gk_value){.kind = GK_VALUE_NUMBER, .number = gk_real(real)};
}

gk_value gk_string_value(const char *string) {
  return (gk_value){
      .kind = GK_VALUE_STRING, .string = string, .length = string ? strlen(string) : 0};
}

gk_value gk_tensor_value(const gk_tensor *tensor) {
  return (gk_value){.kind = GK_VALUE_TENSOR, .tensor = (gk_tensor *)tensor};
}

gk_value gk_layout_value(const gk_layout *layout) {
  return (gk_value){.kind = GK_VALUE_LAYOUT, .layout = (gk_layout *)layout};
}

gk_value gk_sparse_value(const gk_sparse *sparse) {
  return (gk_value){.kind = GK_VALUE_SPARSE, .sparse = (gk_sparse *)sparse};
}

gk_value gk_array_value(const gk_value *items, size_t length) {
  return (gk_value){.kind = GK_VALUE_ARRAY, .object = {.items = items}, .length = length};
}

gk_value gk_table_value(const gk_field *fields, size_t length) {
  return (gk_value){.kind = GK_VALUE_TABLE, .object = {.fields = fields}, .length = length};
}

gk_value gk_handle_value(const gk_handle *handle) {
  return (gk_value){.kind = GK_VALUE_HANDLE, .object = {.handle = (gk_handle *)handle}};
}

// A host's table is in no order. Of a repeated key the last value counts, as it does in Lua.
gk_value gk_value_field(gk_value table, const char *key) {
  if (table.kind != GK_VALUE_TABLE || !table.object.fields || !key) return (gk_value){0};
  size_t length = strlen(key);
  for (size_t i = table.length; i-- > 0;) {
    const gk_value *found = &table.object.fields[i].key;
    if (found->kind == GK_VALUE_STRING && found->length == length && found->string &&
        memcmp(found->string, key, length) == 0) {
      return table.object.fields[i].value;
    }
  }
  return (gk_value){0};
}

const char *flaw_of(const gk_value *value, char buffer[FLAW_BYTES]) {
  bool is_empty = has_contents(value) && value->length == 0;
  switch (value->kind) {
    case GK_VALUE_NIL:
    case GK_VALUE_BOOLEAN:
    case GK_VALUE_NUMBER: return NULL;
    case GK_VALUE_STRING: return value->string ? NULL : "is a NULL string";
    case GK_VALUE_TENSOR: return value->tensor ? NULL : "is a NULL tensor";
    case GK_VALUE_LAYOUT: return value->layout ? NULL : "is a NULL layout";
    case GK_VALUE_SPARSE: return value->sparse ? NULL : "is a NULL sparse tensor";
    case GK_VALUE_ARRAY: return is_empty || value->object.items ? NULL : "has NULL items";
    case GK_VALUE_TABLE: return is_empty || value->object.fields ? NULL : "has NULL fields";
    case GK_VALUE_HANDLE: return value->object.handle ? NULL : "is a NULL handle";
    default:
      snprintf(buffer, FLAW_BYTES, "has the unknown kind %d", (int)value->kind);
      return buffer;
  }
}

const gk_context *context_of(const gk_value *value) {
  switch (value->kind) {
    case GK_VALUE_TENSOR: return gk_tensor_context(value->tensor);
    case GK_VALUE_LAYOUT: return gk_layout_context(value->layout);
    case GK_VALUE_SPARSE: return gk_tensor_context(gk_sparse_blocks(value->sparse));
    default: return NULL;
  }
}
