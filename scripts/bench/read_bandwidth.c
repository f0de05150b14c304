// Prints the bytes a second at which THREADS threads can read memory, for bench_cpu_decode.lua.
//
// Each thread has a core, and sums its part of 1 GiB in huge pages as 1, 2, 4 and 8 streams, since
// how many the hardware prefetches best varies. The result is the fastest of all passes.
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 1 << 30, HUGE_PAGE = 2 << 20, MOST_THREADS = 1024, MOST_STREAMS = 8, PASSES = 12 };

typedef uint64_t vector __attribute__((vector_size(32)));
typedef struct {
  vector low, high;
} cache_line;

static cache_line *memory;
static size_t lines;  // of each thread
static cpu_set_t allowed;
static pthread_barrier_t barrier;
static double fastest = 1e9;
static volatile uint64_t sink;

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void read_part(const cache_line *part, size_t streams) {
  size_t length = lines / streams;
  vector low = {0}, high = {0};
  for (size_t i = 0; i < length; i++) {
    for (size_t stream = 0; stream < streams; stream++) {
      low += part[stream * length + i].low;
      high += part[stream * length + i].high;
    }
  }
  low += high;
  sink = low[0] + low[1] + low[2] + low[3];
}

// In so short a run, the scheduler may leave two threads on one core.
static void take_core(size_t thread) {
  size_t skipped = thread % (size_t)CPU_COUNT(&allowed), core = 0;
  while (!CPU_ISSET(core, &allowed) || skipped-- > 0) core++;
  cpu_set_t own;
  CPU_ZERO(&own);
  CPU_SET(core, &own);
  sched_setaffinity(0, sizeof own, &own);
}

static void *run(void *part) {
  take_core((size_t)((cache_line *)part - memory) / lines);
  memset(part, 1, lines * sizeof(cache_line));
  for (int pass = 0; pass < PASSES; pass++) {
    pthread_barrier_wait(&barrier);
    double start = seconds();
    pthread_barrier_wait(&barrier);  // no thread starts before the clock does
    read_part(part, MOST_STREAMS >> pass % 4);
    pthread_barrier_wait(&barrier);
    double taken = seconds() - start;
    if (part == memory && taken < fastest) fastest = taken;
  }
  return NULL;
}

int main(int count, char **words) {
  size_t threads = count == 2 ? strtoul(words[1], NULL, 10) : 0;
  if (threads < 1 || threads > MOST_THREADS) {
    fprintf(stderr, "usage: read_bandwidth THREADS, from 1 to %d\n", MOST_THREADS);
    return 2;
  }
  memory = aligned_alloc(HUGE_PAGE, BYTES);
  if (!memory) {
    perror("read_bandwidth");
    return 1;
  }
  madvise(memory, BYTES, MADV_HUGEPAGE);
  // Streams that were a power of two apart would compete for the same sets of the caches.
  lines = (BYTES / sizeof(cache_line) / threads / MOST_STREAMS - 73) * MOST_STREAMS;
  sched_getaffinity(0, sizeof allowed, &allowed);
  pthread_barrier_init(&barrier, NULL, (unsigned)threads);
  for (size_t i = 1; i < threads; i++) {
    if (pthread_create(&(pthread_t){0}, NULL, run, memory + i * lines) != 0) {
      fprintf(stderr, "read_bandwidth: cannot start %zu threads\n", threads);
      return 1;
    }
  }
  run(memory);
  printf("%.0f\n", (double)(threads * lines * sizeof(cache_line)) / fastest);
  return 0;
}
