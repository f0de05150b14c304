// JSON, such as config.json and shard indexes, as Python's json module writes them.
#ifndef GK_IO_JSON_FILE_H
#define GK_IO_JSON_FILE_H

#include "gk/bindings.h"
#include "io/file.h"

// The safetensors format's limit on a header, which gk applies to all JSON.
#define MAX_JSON_BYTES 100000000

// The caller gives the result to gk_json_release.
gk_json *read_json_file(op_frame *op, const char *path);

// NULL if `object` is NULL, is no object or lacks the key.
const gk_json *object_member(const gk_json *object, const char *key);

// NULL unless the value is a string with no zero byte.
const char *whole_text(const gk_json *value);

// The key of an object's item, or NULL if it has a zero byte.
const char *whole_key(const gk_json *item);

#endif
