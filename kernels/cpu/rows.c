#include "cpu/rows.h"

#include <omp.h>

#define CACHE_LINE 64

gk_status for_each_row(queue *q, int64_t count, int64_t length, size_t workspace_bytes,
                       row_function *visit, const void *args) {
  if (count == 0) return GK_OK;
  int threads = count * length < PARALLEL_ELEMENTS ? 1 : (int)min64(count, omp_get_max_threads());
  size_t pitch = (size_t)round_up((int64_t)workspace_bytes + 1, CACHE_LINE);
  char *workspaces = queue_scratch(q, (size_t)threads * pitch);
  if (!workspaces) return GK_ERROR_MEMORY;
#pragma omp parallel num_threads(threads)
  {
    row_worker worker = {q, args, workspaces + (size_t)omp_get_thread_num() * pitch};
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < count; row++) visit(&worker, row);
  }
  return GK_OK;
}
