// JSON in files, by way of Jansson.
#ifndef GK_IO_JSON_H
#define GK_IO_JSON_H

#include <jansson.h>

#include "io/file.h"

// The safetensors format's limit on a header, which gk applies to all JSON.
#define MAX_JSON_BYTES 100000000

// `what` names the text in messages. Duplicate keys are an error. The caller owns the result.
json_t *parse_json(op_frame *op, const char *path, const char *what, const char *text,
                   size_t bytes);
json_t *read_json_file(op_frame *op, const char *path);

// Takes over `value`, which is NULL if making it failed.
bool set_member(op_frame *op, json_t *object, const char *key, json_t *value);

// The text of `value`, until op_end.
char *format_json(op_frame *op, const char *path, const json_t *value, size_t flags);

#endif
