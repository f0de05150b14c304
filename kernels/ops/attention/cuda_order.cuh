// The order of the GPU attention kernels' work.
#pragma once

#include "cuda/cuda.cuh"
#include "ops/attention/args.h"

// The order in which kernels take the lines (rows or columns) of tiles of all heads: longest
// processing time first (LPT). The longest lines go first, but only among a section of the heads,
// whose streamed rows then stay in L2. The few lines that are far longer than the rest come before
// all sections.
struct lpt_order {
  int32_t heads;  // of the whole batch
  int32_t lines, hoisted_lines, section;

  struct place {
    int32_t head, rank;  // the rank of the line by its length
  };

  __host__ __device__ int64_t slots() const { return int64_t(heads) * lines; }

  // The short section is the first, since the last must hide the end of the launch.
  __device__ place operator[](uint32_t slot) const {
    uint32_t first_head = 0, first_rank = 0, width = heads;
    if (slot >= hoisted_lines * width) {
      const uint32_t ranks = lines - hoisted_lines, odd = width % section;
      slot -= hoisted_lines * width;
      first_rank = hoisted_lines;
      width = odd;
      if (slot >= odd * ranks) {
        width = section;
        first_head = odd + (slot - odd * ranks) / (width * ranks) * width;
        slot -= first_head * ranks;
      }
    }
    return {int32_t(first_head + slot % width), int32_t(first_rank + slot / width)};
  }
};

// By keys, each head of k may count as several `splits`. A launch of persistent blocks gives their
// number: its last section must be able to keep them all busy for as long as its longest line
// takes.
inline lpt_order make_lpt_order(const attention_args &a, bool by_keys, int32_t splits = 1,
                                int32_t blocks = 0, int32_t least_section = 1) {
  constexpr int64_t CACHED_BYTES = 16 << 20;
  const layout_view &v = a.layout;
  const int32_t heads = a.batch * (by_keys ? a.kv_heads * splits : a.heads);
  const int32_t lines = by_keys ? v.block_cols : v.block_rows;
  const int64_t bytes =
      int64_t(by_keys ? a.rows : a.cols) * (a.dim + a.value_dim) * dtype_size(a.dtype);
  const int64_t fit = max64(CACHED_BYTES / bytes, 1), group = gqa_group(&a);
  const int64_t cached = by_keys ? ceil_div(fit, group / splits) : fit * group;
  // A causal layout's longest line is twice the mean.
  const double mean = double(v.count) / v.batch / lines;
  const double longest = (by_keys ? v.longest_col : v.longest_row) / mean;
  const bool has_outliers = longest > 2.5;
  const int64_t busy = has_outliers ? 0 : int64_t(blocks * longest / lines + 0.5);
  return {heads, lines, has_outliers ? int32_t(ceil_div(lines, 32)) : 0,
          int32_t(min64(max64(max64(cached, busy), least_section), heads))};
}
