// The sm90 path of grouped GEMM, as cuda.cu calls it, and the upload of a list of problems.
#pragma once

#include <stdlib.h>

#include "cuda/cuda.cuh"
#include "ops/gemm/schedule.h"

// The problem as TMA sees it, which takes the codes of a quantised operand 16 bits at a time.
inline gemm_problem as_loaded(const grouped_gemm_args &args) {
  const auto loaded = [](const matrix &x, const quantized &q) {
    const int64_t pitch = code_pitch(q.format, q.cols) / 2;
    return q.codes ? matrix{q.codes, pitch, x.rows, int32_t(pitch)} : x;
  };
  const gemm_problem &p = args.problem;
  return {loaded(p.a, args.formats.a), loaded(p.b, args.formats.b), p.out};
}

// Where only the alignment of its operands keeps a problem from the sm90 kernel, this replaces them
// by aligned copies in scratch memory, unless those would be too large. Rows past the last group
// are not copied. A list has one group, and no offsets.
gk_status align_operands(queue *q, gemm_kind kind, gemm_problem *problems, int32_t count,
                         int32_t groups, const int32_t *offsets);

bool sm90_supports(queue *q, gemm_kind kind, const gemm_problem &p);
gk_status sm90_grouped_gemm(queue *q, const grouped_gemm_args &args);
gk_status sm90_fp8_gemm(queue *q, const grouped_gemm_args &args);
gk_status sm90_gemm_list(queue *q, const gemm_list_args &args);

// A list in the GPU's memory.
struct uploaded_list {
  void *extra;
  const gemm_problem *problems;
  schedule order;
};

// Uploads the problems and their schedule in one copy, behind `extra_bytes` (a multiple of 8) that
// `fill_extra(void *)` writes.
template <typename Fill>
gk_status upload_list(queue *q, const gemm_list_args &args, tiling shape, size_t extra_bytes,
                      Fill fill_extra, uploaded_list *out) {
  size_t slots_at = extra_bytes + args.count * sizeof(gemm_problem);
  size_t bytes = slots_at + args.count * sizeof(int64_t);
  char *table = static_cast<char *>(queue_scratch(q, bytes));
  if (!table) return GK_ERROR_MEMORY;
  char *host = static_cast<char *>(aligned_alloc(128, round_up(bytes, 128)));
  if (!host) return queue_fail(q, GK_ERROR_MEMORY, "out of host memory");

  memcpy(host + extra_bytes, args.problems, args.count * sizeof(gemm_problem));
  *out = {table, reinterpret_cast<gemm_problem *>(table + extra_bytes),
          list_schedule(&args, shape, reinterpret_cast<int64_t *>(host + slots_at))};
  out->order.first_slot = reinterpret_cast<int64_t *>(table + slots_at);
  upload_args upload = {table, host, bytes};
  gk_status status = check_slots(q, &out->order);
  if (status == GK_OK) status = fill_extra(host);
  if (status == GK_OK) status = cuda_upload(q, &upload);
  free(host);
  return status;
}
