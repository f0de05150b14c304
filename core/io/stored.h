// Tensors as files hold them: their element types, and moving their bytes to and from a device.
#ifndef GK_IO_STORED_H
#define GK_IO_STORED_H

#include "io/json.h"
#include "io/output.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the host must be little-endian");

typedef struct {
  const char *safetensors, *npy;  // its names; npy's is NULL if NumPy lacks it
  int size;
  gk_dtype dtype;  // what it is read as
  // Turns stored elements into those of `dtype`; NULL if they are the same. False if one does not
  // fit.
  bool (*decode)(void *target, const void *source, int64_t count);
} stored_type;

// NULL for a type that gk cannot read.
const stored_type *safetensors_type(const char *name);
const stored_type *npy_type(const char *name);  // without the byte order: "f4"

const stored_type *stored_type_of(gk_dtype dtype);

typedef struct {
  const char *name;
  const char *type_name;
  const stored_type *type;  // NULL if gk cannot read it
  size_t axes;              // if it is past GK_MAX_AXES, `shape` is not set
  gk_shape shape;
  int64_t begin, end;  // its bytes in the file
  bool big_endian, column_major;
  const stored_type *character;  // for NumPy's strings, which have no `type`; else NULL
  int64_t characters;            // in each string
} stored_tensor;

// One file and its checked header. A zeroed one is closed.
typedef struct {
  input_file in;
  json_t *header;  // owns the strings of a safetensors file
  size_t count;
  stored_tensor *tensors;  // sorted by name
  char npy_dtype[24];      // the type_name of an npy array that gk cannot read
} tensor_file;

// Fills `target`, which is contiguous, has the stored shape and lies on the op's device.
bool read_elements(op_frame *op, input_file *in, const stored_tensor *stored, gk_tensor *target);

// Appends the elements of `t`, from any device, in row-major order and as `dtype`. With `is_e2m1`,
// they are codes in the order of memory, and the file gets that of checkpoints.
bool write_elements(op_frame *op, output_file *out, const gk_tensor *t, gk_dtype dtype,
                    bool is_e2m1);

#endif
