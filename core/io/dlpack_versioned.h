// DLPack's header, with the struct of DLPack 1 added where it is older, as Debian 12's is. The
// standard fixes this layout for every version 1.x.
#ifndef GK_IO_DLPACK_VERSIONED_H
#define GK_IO_DLPACK_VERSIONED_H

#include <dlpack/dlpack.h>

#ifndef DLPACK_MAJOR_VERSION
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_MINOR_VERSION 0
#define DLPACK_FLAG_BITMASK_READ_ONLY 1

struct DLManagedTensorVersioned {
  struct {
    uint32_t major, minor;
  } version;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  DLTensor dl_tensor;
};
#endif

#endif
