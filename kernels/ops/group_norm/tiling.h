// How GroupNorm's GPU kernels cut an image into tiles, one for each thread block.
//
// A sample is viewed as a matrix of vectors, each of 16 bytes or, failing alignment, of one
// element. A column of that matrix always has the same channels:
//
//   NHWC: a row is a pixel, and a column is a vector of channels.
//   NCHW: a row is a vector of pixels, and a column is one channel.
//
// The columns are cut into slabs and the rows into parts, and a tile is one part of one slab. A
// thread stays in one column, so it can keep its channels' sums and parameters in registers. The
// `row_threads` threads of a column take its rows in turn.
#ifndef GK_KERNELS_OPS_GROUP_NORM_TILING_H
#define GK_KERNELS_OPS_GROUP_NORM_TILING_H

#include "common/divisor.h"
#include "ops/group_norm/args.h"

#define TILE_THREADS 512  // at most, and no slab has more channels than its block has threads
#define STREAM_THREADS 256
#define IN_FLIGHT 4          // vectors of each input that a thread of the two passes loads at once
#define MESSAGES_PER_LANE 8  // the most parts whose sums a lane of the persistent kernel merges
#define STATIC_BYTES 128     // of shared memory, at most, besides a tiling's
#define PORTABLE_CLUSTER 8   // the largest portable size; larger ones leave more SMs unused

// The most registers of a thread in the one-pass kernels, with so many inputs.
#define ONE_PASS_REGISTERS(inputs, on_grid) ((inputs) == 2 ? 96 : (on_grid) ? 80 : 64)

// A count that is split as evenly as possible: the first `longer` splits have `each` + 1.
typedef struct {
  int each, longer;
} even_split;

HOST_DEVICE int split_size(even_split split, int which) {
  return split.each + (which < split.longer);
}

typedef struct {
  int64_t blocks;
  int threads;
  bool planar;
  int vector, spread;  // the elements of a vector, and the channels of a column
  int64_t rows, all_columns;
  uint64_t row_stride, column_stride, slab_stride, sample_stride;  // in vectors
  fast_divisor slabs, parts;
  int columns, last_columns;  // in each slab but the last, and in the last
  even_split part_rows;
  int row_threads, log_row_threads, steps;  // a thread takes at most `steps` rows
  fast_divisor neighbours;  // the fastest axis of the block: columns in NHWC, row_threads in NCHW

  // For the one-pass kernel, whose slabs have whole groups: their number, and the channels of each.
  int groups, width;
  uint32_t width_magic;

  // The base-2 logarithm of the number of lanes that reduce one channel, or one group.
  int channel_team, group_team;

  // Byte offsets into dynamic shared memory, which starts with the table of channel parameters.
  int thread_sums_at, part_sums_at, channel_sums_at, groups_at, vectors_at, shared_bytes;

  // The first `first_wave` blocks start at once, and those of one SM take turns to load.
  // A persistent grid has no other blocks, and those take the later tiles too.
  bool on_grid;
  uint32_t first_wave, turn_cycles;
  fast_divisor sms;
} image_tiling;

// A block's tile, and the `steps` vectors of it that one thread reads.
typedef struct {
  uint32_t sample, slab, part;
  int rows, channels;
  int64_t first_channel;
  int column, steps;      // `steps` is 0 for a thread with nothing to read
  int64_t first, stride;  // in vectors
} thread_tile;

HOST_DEVICE even_split rows_per_thread(const image_tiling *t, int rows) {
  even_split split = {rows >> t->log_row_threads, rows & (t->row_threads - 1)};
  return split;
}

// No load can be issued before this returns, so it uses only cheap, unsigned arithmetic.
HOST_DEVICE thread_tile thread_tile_of(const image_tiling *t, uint32_t block, uint32_t thread) {
  thread_tile s;
  uint32_t sample_slab = quotient(block, t->parts);
  s.part = block - sample_slab * t->parts.value;
  s.sample = quotient(sample_slab, t->slabs);
  s.slab = sample_slab - s.sample * t->slabs.value;
  uint32_t columns = s.slab + 1 == t->slabs.value ? t->last_columns : t->columns;
  s.first_channel = (int64_t)((uint64_t)s.slab * (uint32_t)(t->columns * t->spread));
  s.channels = (int)columns * t->spread;
  s.rows = split_size(t->part_rows, (int)s.part);

  uint32_t slow = quotient(thread, t->neighbours), fast = thread - slow * t->neighbours.value;
  uint32_t column = t->planar ? slow : fast, row_thread = t->planar ? fast : slow;
  bool reads = column < columns && row_thread < (uint32_t)t->row_threads;
  s.column = reads ? (int)column : 0;
  s.steps = reads ? split_size(rows_per_thread(t, s.rows), (int)row_thread) : 0;
  uint32_t longer = t->part_rows.longer, extra = (s.part < longer ? s.part : longer) + row_thread;
  uint64_t row = (uint64_t)s.part * (uint32_t)t->part_rows.each + extra;
  s.first = (int64_t)(s.sample * t->sample_stride + s.slab * t->slab_stride +
                      column * t->column_stride + row * t->row_stride);
  s.stride = (int64_t)(t->row_stride << t->log_row_threads);
  return s;
}

// The group that a channel of a one-pass slab belongs to, both counted within the slab.
#define WIDTH_BITS 20
HOST_DEVICE uint32_t group_in_slab(const image_tiling *t, uint32_t channel) {
  return channel * t->width_magic >> WIDTH_BITS;
}

// A channel's index in a table in shared memory, padded against bank conflicts between columns.
HOST_DEVICE int table_slot(int channel) {
  return channel + (channel >> 3);
}

// The tiling of the two register-resident kernels. A tile is one group, for `threads` that form a
// block or a team of lanes. A thread takes at most SMALL_STEPS vectors of it.
#define SMALL_THREADS 1024
#define SMALL_STEPS 4
typedef struct {
  fast_divisor groups;
  uint32_t row_stride, column_stride, sample_stride;  // in vectors
  uint32_t neighbours, neighbours_magic;
  uint16_t rows, columns, row_threads, threads;
  uint8_t log_row_threads, spread;
  bool planar, is_scalar;
} group_tiling;

HOST_DEVICE thread_tile thread_tile_of_group(const group_tiling *t, uint32_t block,
                                             uint32_t thread) {
  thread_tile s = {quotient(block, t->groups)};
  s.slab = block - s.sample * t->groups.value;
  s.channels = t->columns * t->spread;
  s.first_channel = (uint32_t)(s.slab * (uint32_t)s.channels);
  s.rows = t->rows;

  uint32_t slow = thread * t->neighbours_magic >> WIDTH_BITS, fast = thread - slow * t->neighbours;
  uint32_t column = t->planar ? slow : fast, row_thread = t->planar ? fast : slow;
  bool reads = column < t->columns && row_thread < t->row_threads;
  s.column = reads ? (int)column : 0;
  s.steps = reads ? (int)(t->rows + t->row_threads - 1 - row_thread) >> t->log_row_threads : 0;
  s.first = (uint32_t)(s.sample * t->sample_stride + row_thread * t->row_stride +
                       (s.slab * t->columns + column) * t->column_stride);
  s.stride = (uint32_t)(t->row_stride << t->log_row_threads);
  return s;
}

// What the choice of tiles depends on, besides the image.
typedef struct {
  int inputs;    // 1 forward, 2 backward
  bool aligned;  // every tensor is aligned to 16 bytes
  int sm_count;
  int shared_bytes;     // the most that a block can have
  int largest_cluster;  // 1 without clusters
  bool has_grid;        // the persistent kernel can run
} tiling_limits;

// Tiles that fit into shared memory, with one cluster or the whole grid for the parts of a slab.
// False if there are none or, unless `forced`, if two passes should be faster.
C_LINKAGE bool plan_one_pass(const image_layout *image, const tiling_limits *limits, bool forced,
                             image_tiling *out);

// Tiles for the register-resident kernel, which is forward only. False if a group does not fit, or
// if another kernel should be faster.
C_LINKAGE bool plan_small_groups(const image_layout *image, const tiling_limits *limits,
                                 group_tiling *out);

// Tiles for the kernel that gives a group to a team of lanes: `threads` of them, a power of two.
// False if a group does not fit, or if another kernel should be faster.
C_LINKAGE bool plan_tiny_groups(const image_layout *image, const tiling_limits *limits,
                                group_tiling *out);

// Tiles of any length, whose slabs may cut through groups.
C_LINKAGE image_tiling plan_two_passes(const image_layout *image, const tiling_limits *limits);
C_LINKAGE image_tiling plan_second_pass(const image_layout *image, const image_tiling *first);

#endif
