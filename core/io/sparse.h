// Sparse tensors and layouts in a safetensors file. One named N is several plain tensors, its
// parts, whose names start with N, and the metadata entry "gk:N", which gives its form: its kind
// and the version of this format. docs/files.md lists the parts.
#ifndef GK_IO_SPARSE_H
#define GK_IO_SPARSE_H

#include "io/formats.h"

#define FORM_PREFIX "gk:"
#define MAX_PARTS 4

// The name that a metadata key gives the form of, or NULL if it is an ordinary key.
const char *form_owner(const char *key);

gk_stored_kind form_kind(const char *form);

// Part `position` of a value of this kind, until op_end; NULL past the last.
const char *part_name(op_frame *op, const char *name, gk_stored_kind kind, int position);

// Gives `contents` the values, with parts in the place of each sparse or quantised tensor and each
// layout, and adds the forms to its metadata.
void split_into_parts(op_frame *op, const gk_named_value *values, size_t count,
                      file_contents *contents);

// ---- From reader.c ----

const char *reader_path(const gk_reader *reader);

// Fails if the name has a form of a later version.
bool check_known(op_frame *op, const gk_reader *reader, const char *name);

#endif
