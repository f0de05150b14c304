// The host heuristics that choose the tiles of GroupNorm's GPU kernels, and between one pass and
// two. The one-pass planner tries every slab width and cluster size against a cost model. This file
// is plain C, so that its tilings can be tested without a GPU.
#include "ops/group_norm/tiling.h"

#define WARP 32
#define SECTOR 32  // bytes in the smallest memory transaction
#define PAIR 8     // bytes of two sums

// An SM: the registers that a lane of each scheduler has, and the shared memory that a block takes
// beyond its tiling's.
#define SM_SCHEDULERS 4
#define SM_WARP_REGISTERS 512
#define BLOCK_OVERHEAD 1024

// One pass.
#define SMALLEST_TILE (8 << 10)
#define GOOD_TILE (32 << 10)
#define FEW_THREADS 239        // rounded down to whole columns, which leaves at least 120
#define MANY_THREADS 320       // two such blocks fit on an SM, which clusters may need
#define TURN_CYCLES 90         // in which an SM loads a KiB, while all the others load too
#define SMALL_INPUT (8 << 20)  // bytes that take as long to read as a kernel takes to launch
#define TINY_GROUP 1024        // bytes: a smaller group is copied faster than a block starts

// On a persistent grid: the shortest run of a slab's row, and the smallest input, that pay.
#define GRID_RUN 128
#define GRID_INPUT (12 << 20)
#define LONGEST_BOX 128  // vectors in a line that TMA loads
#define TALLEST_BOX 256  // lines

// The most rows of vectors in a group that a team of lanes takes. With more, the one-pass kernel's
// longer runs win, and over scattered elements they win sooner.
#define TEAM_ROWS 16

// Two passes.
#define STREAM_COLUMNS 32
#define STREAM_BLOCKS_PER_SM 8
#define MIN_STEPS 8
#define MAX_STEPS 256  // bounds the rounding error of a thread's sums

// The magic number that divides a thread index by `value`, when followed by a shift of WIDTH_BITS.
static uint32_t short_magic(int64_t value) {
  return (uint32_t)ceil_div(1 << WIDTH_BITS, max64(value, 1));
}

static int log2_floor(int64_t value) {
  return 63 - __builtin_clzll((uint64_t)max64(value, 1));
}

static int64_t power_of_two_from(int64_t least) {
  return 1LL << log2_floor(2 * least - 1);
}

// The most threads along the rows, a power of two, that have a row each and fit into `threads`.
static int row_threads_for(int64_t threads, int columns, int64_t rows) {
  return 1 << log2_floor(min64(threads / columns, rows));
}

static int team_for(int threads, int items, int64_t entries) {
  return log2_floor(min64(min64(threads / items, entries), WARP));
}

// A sample as a matrix of vectors. A vector is a single element if the tensors are unaligned, or if
// their contiguous axis is not a multiple of 16 bytes.
static image_tiling matrix_of(const image_layout *image, const tiling_limits *limits) {
  image_tiling t = {.vector = 16 / dtype_size(image->dtype), .planar = image->planar};
  if (!limits->aligned || (t.planar ? image->pixels : image->channels) % t.vector) t.vector = 1;
  t.spread = t.planar ? 1 : t.vector;
  t.rows = t.planar ? image->pixels / t.vector : image->pixels;
  t.all_columns = image->channels / t.spread;
  t.row_stride = t.planar ? 1 : t.all_columns;
  t.column_stride = t.planar ? t.rows : 1;
  t.sample_stride = t.rows * t.all_columns;
  return t;
}

// The size of a vector on chip, where a single element is stored as f32.
static int vector_bytes(const image_tiling *t) {
  return t->vector == 1 ? 4 : 16;
}

// Derives the remaining fields from `columns`, `row_threads` and the number of parts.
static void complete(image_tiling *t, const image_layout *image, int64_t parts) {
  int channels = t->columns * t->spread, slots = table_slot(channels) + 1;
  int64_t slabs = ceil_div(t->all_columns, t->columns);
  t->blocks = image->samples * slabs * parts;
  t->threads = (int)round_up(max64((int64_t)t->columns * t->row_threads, channels), WARP);
  t->slab_stride = t->columns * t->column_stride;
  t->last_columns = (int)(t->all_columns - (slabs - 1) * t->columns);
  t->part_rows = (even_split){(int)(t->rows / parts), (int)(t->rows % parts)};
  t->log_row_threads = log2_floor(t->row_threads);
  t->steps = (int)ceil_div(split_size(t->part_rows, 0), t->row_threads);
  t->slabs = divisor_of(slabs);
  t->parts = divisor_of(parts);
  t->neighbours = divisor_of(t->planar ? t->row_threads : t->columns);
  t->channel_team = team_for(t->threads, channels, t->row_threads);
  t->thread_sums_at = slots * 2 * PAIR;
  t->groups_at = t->thread_sums_at + t->spread * (t->threads + 1) * PAIR;
  t->shared_bytes = t->groups_at + slots * PAIR;
}

// How many such blocks an SM runs at once.
static int blocks_per_sm(const image_tiling *t, const tiling_limits *limits) {
  int warps = SM_WARP_REGISTERS / ONE_PASS_REGISTERS(limits->inputs, t->on_grid) * SM_SCHEDULERS;
  int by_memory =
      (limits->shared_bytes + BLOCK_OVERHEAD) / (t->shared_bytes + BLOCK_OVERHEAD + STATIC_BYTES);
  return (int)min64(by_memory, warps * WARP / t->threads);
}

static int tile_bytes(const image_tiling *t, const tiling_limits *limits) {
  return split_size(t->part_rows, 0) * t->columns * vector_bytes(t) * limits->inputs;
}

// Completes a one-pass tiling, with about `threads`. False if a tile does not fit into shared
// memory.
static bool fit_in_shared_memory(image_tiling *t, const image_layout *image,
                                 const tiling_limits *limits, int64_t parts, int64_t threads) {
  int channels = t->columns * t->spread, bytes = limits->inputs * vector_bytes(t);
  int64_t rows = ceil_div(t->rows, parts);
  if (rows > limits->shared_bytes / bytes / t->columns) return false;
  threads = min64(max64(threads, 8LL * t->columns), TILE_THREADS);
  t->row_threads = row_threads_for(threads, t->columns, rows);
  complete(t, image, parts);

  t->width = (int)image->width;
  t->width_magic = short_magic(t->width);
  t->groups = channels / t->width;
  t->group_team = team_for(t->threads, t->groups, image->width);
  t->part_sums_at = t->groups_at + t->groups * PAIR;
  t->channel_sums_at = t->part_sums_at + channels * PAIR;
  t->vectors_at = (int)round_up(t->channel_sums_at + channels * PAIR, 128);
  t->shared_bytes = t->vectors_at + t->steps * t->threads * bytes;
  t->sms = divisor_of(limits->sm_count);
  t->turn_cycles = tile_bytes(t, limits) * TURN_CYCLES / 1024;
  t->first_wave = blocks_per_sm(t, limits) * limits->sm_count;
  return t->shared_bytes + STATIC_BYTES <= limits->shared_bytes;
}

// The cost model. A cost is about the logarithm of a kernel's time over a plain copy's. The weights
// are fitted to the times of every possible tiling of some 25 images, of 0.3 to 270 MB. A single
// element takes about as long as a vector, and counts as 16 bytes.
#define COST_OF_GRID 0.43
#define COST_OF_TWO_PASSES 0.65

static double input_bytes(const image_layout *image, const tiling_limits *limits) {
  return (double)(image->samples * image->pixels * image->channels) * dtype_size(image->dtype) *
         limits->inputs;
}

// The fraction of a kernel's time that is memory traffic, as opposed to launch overhead.
static double traffic_fraction(const image_tiling *t, const image_layout *image,
                               const tiling_limits *limits) {
  double bytes = (double)(image->samples * t->rows * t->all_columns) * 16 * limits->inputs;
  return bytes / (bytes + SMALL_INPUT);
}

// The bytes that neighbouring threads read in a row.
static int64_t run_bytes(const image_tiling *t, const image_layout *image) {
  return (int64_t)t->neighbours.value * t->vector * dtype_size(image->dtype);
}

static bool has_whole_rows(const image_tiling *t) {
  return t->neighbours.value == (t->planar ? t->rows : t->all_columns);
}

// The cost of poor coalescing. A short run is worse if it splits a sector or is no longer than one.
static double cost_of_runs(const image_tiling *t, const image_layout *image) {
  int64_t bytes = run_bytes(t, image);
  if (has_whole_rows(t)) return 0;
  if (t->planar && t->vector == 1) bytes *= 4;  // L1 keeps the rest of a line for the next steps
  return (bytes % SECTOR == 0 && bytes > SECTOR ? 0.22 : 0.44) * SECTOR / (double)bytes;
}

// A large input wants shared memory full, of several small tiles, so that one loads while another
// stores. A small one wants few steps, few threads on an SM, and small clusters.
static double cost_of_clusters(const image_tiling *t, const image_layout *image,
                               const tiling_limits *limits) {
  int parts = (int)t->parts.value, fitting = blocks_per_sm(t, limits);
  int sms = parts > 2 ? limits->sm_count * 10 / 11 : limits->sm_count;  // clusters leave some out
  int64_t each = ceil_div(t->blocks, max64(sms, 1));
  double tile = tile_bytes(t, limits) * 16.0 / vector_bytes(t),
         traffic = traffic_fraction(t, image, limits);
  double if_large = cost_of_runs(t, image) - 0.14 * GOOD_TILE / fmax(tile, GOOD_TILE);
  if_large += 0.1 * fmax(log2(2 * SMALLEST_TILE / tile), 0);
  if (each > fitting)
    if_large += 0.54 * fmax(1 - fitting * tile / limits->shared_bytes, 0) + 0.18 * (fitting == 1);
  double if_small = 0.021 * t->steps * limits->inputs + 0.1 * log2(parts) +
                    0.25 * (double)min64(each, fitting) * t->threads / TILE_THREADS;
  return traffic * if_large + (1 - traffic) * if_small + 0.07 * (parts > PORTABLE_CLUSTER);
}

// Completes a tiling for a persistent grid with `per_sm` blocks on each SM. The slabs are taken in
// as few rounds as fit, and a round's slabs share all the blocks.
static bool spread_over_grid(image_tiling *t, const image_layout *image,
                             const tiling_limits *limits, int per_sm, int threads) {
  int64_t blocks = (int64_t)per_sm * limits->sm_count;
  if (t->rows > blocks * limits->shared_bytes / vector_bytes(t)) return false;
  // Any tiling with these threads tells how much room is left for the vectors.
  if (!fit_in_shared_memory(t, image, limits, ceil_div(t->rows, max64(threads / t->columns, 8)),
                            threads))
    return false;
  int room = (limits->shared_bytes + BLOCK_OVERHEAD) / per_sm - BLOCK_OVERHEAD - STATIC_BYTES;
  int64_t most_steps = (room - t->vectors_at) / (t->threads * limits->inputs * vector_bytes(t));
  int64_t at_once = most_steps > 0 ? blocks / ceil_div(t->rows, most_steps * t->row_threads) : 0;
  if (at_once == 0) return false;
  int64_t slabs = image->samples * t->slabs.value;
  at_once = ceil_div(slabs, ceil_div(slabs, at_once));
  int64_t steps = ceil_div(t->rows, blocks / at_once * t->row_threads);
  int64_t parts = ceil_div(t->rows, steps * t->row_threads);
  if (!fit_in_shared_memory(t, image, limits, parts, threads)) return false;
  t->group_team = team_for(t->threads, t->groups, max64(image->width, 2 * parts - 1));
  t->first_wave = (uint32_t)(at_once * parts);
  return blocks_per_sm(t, limits) >= per_sm && parts <= MESSAGES_PER_LANE << t->group_team &&
         t->neighbours.value <= LONGEST_BOX && t->columns <= TALLEST_BOX && t->blocks <= INT32_MAX;
}

// The cost of the slabs of `t` on a persistent grid, which it then describes.
static double cost_of_grid(image_tiling *t, const image_layout *image,
                           const tiling_limits *limits) {
  t->on_grid = true;
  bool wants_three = t->planar || limits->inputs == 2;
  bool fits = (wants_three && spread_over_grid(t, image, limits, 3, FEW_THREADS)) ||
              spread_over_grid(t, image, limits, 2, FEW_THREADS) ||
              spread_over_grid(t, image, limits, 2, MANY_THREADS);
  if (!fits) return INFINITY;
  bool pays = (run_bytes(t, image) >= GRID_RUN || has_whole_rows(t)) &&
              t->parts.value >= PORTABLE_CLUSTER && input_bytes(image, limits) >= GRID_INPUT;
  return pays ? COST_OF_GRID : 2 * COST_OF_TWO_PASSES;
}

typedef struct {
  double cost;
  image_tiling *tiling;
} best_tiling;

static void consider(best_tiling *best, const image_tiling *t, double cost) {
  if (cost >= best->cost) return;
  best->cost = cost;
  *best->tiling = *t;
}

static void consider_clusters(best_tiling *best, image_tiling t, const image_layout *image,
                              const tiling_limits *limits) {
  static const int SIZES[] = {1, 2, 3, 4, 6, 8, 16};
  for (size_t i = 0; i < sizeof SIZES / sizeof *SIZES; i++) {
    if (SIZES[i] > limits->largest_cluster || SIZES[i] > t.rows) return;
    if (fit_in_shared_memory(&t, image, limits, SIZES[i], MANY_THREADS)) {
      consider(best, &t, cost_of_clusters(&t, image, limits));
      if (tile_bytes(&t, limits) < SMALLEST_TILE && t.threads <= FEW_THREADS) return;
    }
    if (t.threads > FEW_THREADS && fit_in_shared_memory(&t, image, limits, SIZES[i], FEW_THREADS)) {
      consider(best, &t, cost_of_clusters(&t, image, limits));
      if (tile_bytes(&t, limits) < SMALLEST_TILE) return;
    }
  }
}

bool plan_one_pass(const image_layout *image, const tiling_limits *limits, bool forced,
                   image_tiling *out) {
  image_tiling t = matrix_of(image, limits);
  // Two passes would spend a block on each group's sums.
  int64_t group_bytes = image->pixels * image->width * dtype_size(image->dtype);
  forced |= image->samples * image->groups > 8LL * limits->sm_count && group_bytes < GOOD_TILE;
  const double worst = forced ? INFINITY : COST_OF_TWO_PASSES;
  best_tiling best = {worst, out};
  int64_t widest = min64(image->channels, TILE_THREADS);
  for (int64_t channels = image->width; channels <= widest; channels += image->width) {
    if (channels % t.spread != 0 || image->channels % channels != 0) continue;
    t.columns = (int)channels / t.spread;
    consider_clusters(&best, t, image, limits);
    if (!limits->has_grid || t.vector == 1 || best.cost <= COST_OF_GRID) continue;
    image_tiling spread = t;
    consider(&best, &spread, cost_of_grid(&spread, image, limits));
  }
  return best.cost < worst;
}

// The largest input for which the register-resident kernel's poorer coalescing costs less than the
// extra barriers of the one-pass kernel.
static double max_bytes_in_registers(const image_tiling *t) {
  int64_t run = t->columns * (t->planar ? t->rows : 1) * vector_bytes(t);
  return run >= 2 * SECTOR ? INFINITY : run >= SECTOR ? SMALL_INPUT / 2.0 : SMALL_INPUT / 8.0;
}

// A complete tiling whose slabs are single groups.
static group_tiling by_groups(const image_tiling *t) {
  return (group_tiling){.groups = t->slabs,
                        .row_stride = t->row_stride,
                        .column_stride = t->column_stride,
                        .sample_stride = t->sample_stride,
                        .neighbours = t->neighbours.value,
                        .neighbours_magic = short_magic(t->neighbours.value),
                        .rows = t->rows,
                        .columns = t->columns,
                        .row_threads = t->row_threads,
                        .threads = t->threads,
                        .log_row_threads = t->log_row_threads,
                        .spread = t->spread,
                        .planar = t->planar,
                        .is_scalar = t->vector == 1};
}

bool plan_small_groups(const image_layout *image, const tiling_limits *limits, group_tiling *out) {
  image_tiling t = matrix_of(image, limits);
  if (limits->inputs > 1 || t.vector == 1 || image->width % t.spread != 0) return false;
  if (image->width > TILE_THREADS || image->samples * image->channels > INT32_MAX / t.rows) {
    return false;
  }
  int64_t row_threads = power_of_two_from(ceil_div(t.rows, SMALL_STEPS));
  t.columns = (int)image->width / t.spread;
  if (row_threads * t.columns > SMALL_THREADS) return false;
  t.row_threads = (int)row_threads;
  complete(&t, image, 1);
  // With more blocks than SMs, two must fit on an SM, so that one loads while the other stores.
  if (t.blocks > limits->sm_count && t.threads > SMALL_THREADS / 2) return false;
  bool is_tiny = t.rows * t.columns * vector_bytes(&t) < TINY_GROUP;
  if (is_tiny && t.blocks > 8LL * limits->sm_count) return false;
  if (input_bytes(image, limits) > max_bytes_in_registers(&t)) return false;
  *out = by_groups(&t);
  return true;
}

bool plan_tiny_groups(const image_layout *image, const tiling_limits *limits, group_tiling *out) {
  image_tiling t = matrix_of(image, limits);
  if (image->width % t.spread != 0) t = matrix_of(image, &(tiling_limits){.aligned = false});
  if (image->width / t.spread > WARP || image->samples * image->channels > INT32_MAX / t.rows) {
    return false;
  }
  t.columns = (int)image->width / t.spread;
  int most_row_threads = row_threads_for(WARP, t.columns, t.rows);
  int64_t fewest_row_threads = power_of_two_from(ceil_div(t.rows, SMALL_STEPS));
  if (fewest_row_threads > most_row_threads) return false;
  if (t.rows > (t.vector == 1 && !t.planar ? TEAM_ROWS / 4 : TEAM_ROWS)) return false;
  if (image->samples * image->groups <= 16LL * limits->sm_count) return false;
  t.row_threads = t.planar ? most_row_threads : (int)fewest_row_threads;
  complete(&t, image, 1);
  t.threads = (int)power_of_two_from((int64_t)t.columns * t.row_threads);
  *out = by_groups(&t);
  return true;
}

image_tiling plan_two_passes(const image_layout *image, const tiling_limits *limits) {
  image_tiling t = matrix_of(image, limits);
  if (t.planar) {
    int row_threads =
        row_threads_for(STREAM_THREADS, 1, max64(t.rows / MIN_STEPS, min64(t.rows, 8)));
    t.columns = (int)min64(t.all_columns, STREAM_THREADS / row_threads);
    t.row_threads = row_threads;
  } else {
    t.columns = (int)min64(t.all_columns, STREAM_COLUMNS);
    for (int columns = STREAM_COLUMNS; columns >= 8 && t.all_columns % t.columns; columns /= 2) {
      if (t.all_columns % columns == 0) t.columns = columns;
    }
    t.row_threads = row_threads_for(STREAM_THREADS, t.columns, t.rows);
  }
  int64_t all_slabs = image->samples * ceil_div(t.all_columns, t.columns);
  int64_t parts = max64(1, limits->sm_count * STREAM_BLOCKS_PER_SM / all_slabs);
  int64_t steps = min64(max64(ceil_div(t.rows, parts * t.row_threads), MIN_STEPS), MAX_STEPS);
  complete(&t, image, ceil_div(t.rows, steps * t.row_threads));
  return t;
}

// Short tiles keep the blocks close together in memory, and leave no long tail. Single elements
// would not make up for the loads of their parameters.
image_tiling plan_second_pass(const image_layout *image, const image_tiling *first) {
  image_tiling t = *first;
  if (t.vector > 1) complete(&t, image, ceil_div(t.rows, (int64_t)IN_FLIGHT * t.row_threads));
  return t;
}
