// Exchanging tensors by DLPack.
#include <stdlib.h>

#include "io/dlpack_versioned.h"
#include "runtime/op.h"

#define DL_BOOL 6  // kDLBool, which headers before 0.8 lack

static const uint8_t TYPE_CODES[] = {
    [GK_F32] = kDLFloat, [GK_F16] = kDLFloat, [GK_BF16] = kDLBfloat, [GK_F64] = kDLFloat,
    [GK_I32] = kDLInt,   [GK_I64] = kDLInt,   [GK_U8] = kDLUInt,     [GK_BOOL] = DL_BOOL};
static_assert(sizeof TYPE_CODES == DTYPE_COUNT, "a dtype lacks its DLPack code");

static DLDataType dl_type(gk_dtype dtype) {
  return (DLDataType){TYPE_CODES[dtype], (uint8_t)(8 * gk_dtype_size(dtype)), 1};
}

// ---- Importing ----

static bool read_type(op_frame *op, DLDataType type, gk_dtype *out) {
  for (*out = 0; (int)*out < DTYPE_COUNT; ++*out) {
    DLDataType known = dl_type(*out);
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return true;
  }
  return op_fail(op, GK_ERROR_ARGUMENT, "gk has no dtype of code %d, %d bits and %d lanes",
                 type.code, type.bits, type.lanes);
}

static bool read_device(op_frame *op, DLDevice from, gk_device *out) {
  switch (from.device_type) {
    case kDLCPU:
    case kDLCUDAHost: *out = (gk_device){GK_CPU, 0}; return true;
    case kDLCUDA:
    case kDLCUDAManaged: *out = (gk_device){GK_CUDA, from.device_id}; return true;
    default:
      return op_fail(op, GK_ERROR_ARGUMENT, "device type %d is neither the CPU nor CUDA",
                     (int)from.device_type);
  }
}

static bool read_shape(op_frame *op, const DLTensor *from, gk_shape *out) {
  out->rank = from->ndim;
  if (!OP_REQUIRE(op, from->shape || from->ndim == 0, "the shape is missing")) return false;
  for (int axis = 0; axis < from->ndim && axis < GK_MAX_AXES; axis++) {
    out->size[axis] = from->shape[axis];
  }
  return op_valid_shape(op, *out);
}

// `loan` gives the release callback and the read-only flag, and `from` describes the memory.
static gk_status import(gk_context *cx, const DLTensor *from, gk_buffer loan, gk_tensor **out) {
  op_frame op = op_begin(cx, "from_dlpack");
  *out = NULL;
  if (OP_REQUIRE(&op, from, "the tensor is missing") && read_type(&op, from->dtype, &loan.dtype) &&
      read_device(&op, from->device, &loan.device) && read_shape(&op, from, &loan.shape)) {
    loan.data = from->data ? (char *)from->data + from->byte_offset : NULL;
    loan.strides = from->strides;
    op_check(&op, gk_tensor_from_buffer(cx, &loan, out));
  }
  return op_end(&op);
}

static void release_imported(void *owner) {
  DLManagedTensor *managed = owner;
  if (managed->deleter) managed->deleter(managed);
}

gk_status gk_tensor_from_dlpack(gk_context *cx, DLManagedTensor *managed, gk_tensor **out) {
  gk_buffer loan = {.release = release_imported, .owner = managed};
  return import(cx, managed ? &managed->dl_tensor : NULL, loan, out);
}

// ---- Exporting ----

// The shape and strides are the tensor's own, which never change.
static DLTensor describe(gk_tensor *t) {
  gk_device device = gk_tensor_device(t);
  return (DLTensor){.data = gk_tensor_numel(t) > 0 ? t->data : NULL,
                    .device = {device.kind == GK_CPU ? kDLCPU : kDLCUDA, device.index},
                    .ndim = t->shape.rank,
                    .dtype = dl_type(t->dtype),
                    .shape = t->shape.size,
                    .strides = t->stride};
}

static bool is_read_only(const gk_tensor *t) {
  return t->storage->read_only || tensor_is_shared(t);
}

// Memory for the struct that exports a tensor, or NULL.
static void *begin_export(op_frame *op, size_t size) {
  void *managed = op_ok(op) ? malloc(size) : NULL;
  if (op_ok(op) && !managed) op_fail(op, GK_ERROR_MEMORY, "out of host memory");
  return managed;
}

static void delete_exported(DLManagedTensor *managed) {
  gk_tensor_release(managed->manager_ctx);
  free(managed);
}

gk_status gk_tensor_to_dlpack(gk_context *cx, const gk_tensor *t, DLManagedTensor **out) {
  op_frame op = op_begin(cx, "to_dlpack");
  if (op_input(&op, "the tensor", t, ALL_TYPES) && is_read_only(t)) {
    gk_tensor *copy = op_temporary(&op, t->dtype, t->shape);
    op_copy(&op, copy, t);
    t = copy;
  }
  *out = begin_export(&op, sizeof **out);
  if (*out) {
    gk_tensor *retained = gk_tensor_retain(t);
    **out = (DLManagedTensor){describe(retained), retained, delete_exported};
  }
  return op_end(&op);
}

// ---- The versioned struct ----

static void release_imported_versioned(void *owner) {
  struct DLManagedTensorVersioned *managed = owner;
  if (managed->deleter) managed->deleter(managed);
}

gk_status gk_tensor_from_dlpack_versioned(gk_context *cx, struct DLManagedTensorVersioned *managed,
                                          gk_tensor **out) {
  if (managed && managed->version.major != DLPACK_MAJOR_VERSION) {
    *out = NULL;
    return context_fail(cx, GK_ERROR_ARGUMENT, "from_dlpack: the major version is %u, not %d",
                        managed->version.major, DLPACK_MAJOR_VERSION);
  }
  gk_buffer loan = {.read_only = managed && (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY),
                    .release = release_imported_versioned,
                    .owner = managed};
  return import(cx, managed ? &managed->dl_tensor : NULL, loan, out);
}

static void delete_exported_versioned(struct DLManagedTensorVersioned *managed) {
  gk_tensor_release(managed->manager_ctx);
  free(managed);
}

gk_status gk_tensor_to_dlpack_versioned(gk_context *cx, const gk_tensor *t,
                                        struct DLManagedTensorVersioned **out) {
  op_frame op = op_begin(cx, "to_dlpack");
  *out = op_input(&op, "the tensor", t, ALL_TYPES) ? begin_export(&op, sizeof **out) : NULL;
  if (*out) {
    gk_tensor *retained = gk_tensor_retain(t);
    **out = (struct DLManagedTensorVersioned){
        .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
        .manager_ctx = retained,
        .deleter = delete_exported_versioned,
        .flags = is_read_only(t) ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
        .dl_tensor = describe(retained)};
  }
  return op_end(&op);
}
