// Packing and unpacking of binary codes.
#include "cpu/cpu.h"
#include "ops/hashing/common.h"

static void pack_rows(task_range r) {
  const pack_codes_args *args = r.args;
  FOR_RANGE (row, r) {
    uint64_t code = 0;
    for (int bit = 0; bit < args->bits; bit++) code |= (uint64_t)prefers_one(args, row, bit) << bit;
    args->codes[row] = (int64_t)code;
  }
}

gk_status cpu_pack_codes(queue *q, const pack_codes_args *args) {
  parallel_for(q, args->count, args->count * args->bits, pack_rows, args);
  return GK_OK;
}

static void unpack_rows(task_range r) {
  const unpack_codes_args *args = r.args;
  FOR_RANGE (row, r) {
    for (int bit = 0; bit < args->bits; bit++) unpack_bit(args, row, bit);
  }
}

gk_status cpu_unpack_codes(queue *q, const unpack_codes_args *args) {
  parallel_for(q, args->count, args->count * args->bits, unpack_rows, args);
  return GK_OK;
}
