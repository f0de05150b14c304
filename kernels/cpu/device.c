// The CPU as a device: its memory, its clock and its table of kernels.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/fault.h"
#include "cpu/blas.h"
#include "cpu/capacity.h"
#include "cpu/cpu.h"

static int count_devices(char *why, size_t size) {
  return 1;
}

static queue *open_device(int index, char *why, size_t size) {
  int threads = default_thread_count();
  cpu_queue *cpu = calloc(1, sizeof *cpu);
  if (cpu) cpu->pool = pool_open(threads);
  if (!cpu || !cpu->pool) {
    free(cpu);
    snprintf(why, size, "out of memory");
    return NULL;
  }
  cpu->base = (queue){
      .model = "CPU",
      .best_path = "cpu",
      .sm_count = threads,
      .capacity = host_capacity(""),
      .fault = &cpu->fault,
      .rng = &cpu->rng,
  };
  return &cpu->base;
}

static void close_device(queue *q) {
  pool_close(cpu_of(q)->pool);
  cpu_blas_close(cpu_of(q)->blas);
  free(q);
}

static void enter(queue *q) {}

static void leave(queue *q) {
  cpu_blas_leave(cpu_of(q)->blas);
}

// Large blocks ask for huge pages, which are faster to fault in and to read through.
static void *allocate(queue *q, size_t bytes) {
  const size_t huge_page = 2 << 20;
  bool is_large = bytes >= 2 * huge_page;
  void *memory = NULL;
  if (posix_memalign(&memory, is_large ? huge_page : 256, bytes) != 0) return NULL;
  if (is_large) madvise(memory, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  return memory;
}

static void release(queue *q, void *memory) {
  free(memory);
}

static gk_status already_done(queue *q) {
  return GK_OK;
}

static gk_status timer_start(queue *q, double lead) {
  cpu_of(q)->started = host_seconds();
  return GK_OK;
}

static gk_status timer_stop(queue *q, double *seconds) {
  *seconds = host_seconds() - cpu_of(q)->started;
  return GK_OK;
}

gk_status cpu_upload(queue *q, const upload_args *args) {
  if (args->bytes > 0) memmove(args->target, args->source, args->bytes);
  return GK_OK;
}

gk_status cpu_download(queue *q, const download_args *args) {
  return cpu_upload(q, args);
}

gk_status cpu_poison(queue *q, const poison_args *args) {
  memset(args->data - GUARD_BYTES, POISON_BYTE, GUARD_BYTES + args->bytes + GUARD_BYTES);
  return GK_OK;
}

gk_status cpu_check_guards(queue *q, const check_guards_args *args) {
  int64_t bytes = (int64_t)args->bytes;
  for (int64_t i = -GUARD_BYTES; i < GUARD_BYTES; i++) {
    int64_t at = i < 0 ? i : bytes + i;
    if (args->data[at] != POISON_BYTE) report_fault(queue_faults(q, ""), FAULT_GUARD, at, bytes);
  }
  return GK_OK;
}

const backend *cpu_backend(void) {
#define KERNEL_ENTRY(name) .name = cpu_##name,
  static const backend table = {.is_host = true,
                                .count = count_devices,
                                .open = open_device,
                                .close = close_device,
                                .enter = enter,
                                .leave = leave,
                                .allocate = allocate,
                                .release = release,
                                .sync = already_done,
                                .timer_start = timer_start,
                                .timer_stop = timer_stop,
                                ALL_KERNELS(KERNEL_ENTRY)};
  return &table;
}
