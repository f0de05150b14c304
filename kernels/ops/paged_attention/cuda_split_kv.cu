// Split-KV (flash) decoding on a paged cache. schedule.h divides the work into items, from the
// lengths on the device. A block takes one item at a time, as cuda_item.cuh has it, and
// cuda_merge.cuh joins the splits.
#include "ops/paged_attention/cuda_item.cuh"

namespace {

// More units than this fill the device as they are.
constexpr int MOST_SPLIT_UNITS = 1023;

// A kernel is compiled for each, since much of a short call's time goes on fetching instructions.
enum class extras { NONE, NEW_TOKEN, LISTED_BLOCKS };

// The registers leave room on the SM for a GEMV's block, of 256 threads with 72 each.
template <gk_dtype DTYPE, int SIZE, extras EXTRAS>
__global__ __maxnreg__(SIZE == LARGEST_HEAD ? 255 : 184) void paged_attention_split_kv(
    const __grid_constant__ split_params given) {
  extern __shared__ __align__(128) char split_shared[];
  split_params p = given;  // with constants for what this kernel lacks
  if (EXTRAS != extras::LISTED_BLOCKS) p.args.blocks = nullptr, p.args.layout.batch = 0;
  if (EXTRAS != extras::NEW_TOKEN) p.args.k.data = nullptr, p.args.steps = {};
  if (EXTRAS != extras::NONE) p.units.queries = 1;
  const int64_t line = (blockIdx.x * blockDim.x + threadIdx.x) * int64_t(32);
  if (line < int64_t(p.args.batch) * p.args.table_width) prefetch_l2(p.args.pages + line);
  if (int(threadIdx.x) * 32 < p.args.batch) prefetch_l2(p.args.lengths + threadIdx.x * 32);
  p.is_early ? begin_early_reads() : pdl_wait_and_pass();
  const int units = p.units.per_sequence.value;
  for (unsigned item = blockIdx.x;; item += gridDim.x) {
    sequence_items own = {int(quotient(item, p.units.per_sequence)), 0, 1, p.units.count};
    own.first = own.sequence * units;
    if (p.wanted_splits > 0) own = find_sequence(p, [&](int, int end) { return int(item) < end; });
    if (own.splits == 0) break;
    int split = item - own.first;
    const int number = divide_by(&split, p.units.per_sequence);
    split_attention<DTYPE, SIZE>(p, *reinterpret_cast<tiles<SIZE> *>(split_shared), own.sequence,
                                 number)
        .run(item, split, own.splits, p.is_early && item == blockIdx.x);
    if (item + gridDim.x >= unsigned(own.all)) break;
  }
}

// ---- The host's side ----

template <typename Use>
auto with_size(const paged_attention_args &args, Use use) {
  const int size = max(args.size, args.value_size);
  if (size <= 64) return use(std::integral_constant<int, 64>());
  if (size <= 128) return use(std::integral_constant<int, 128>());
  return use(std::integral_constant<int, LARGEST_HEAD>());
}

// With the kilobyte that the driver adds to each block's.
size_t shared_bytes(const paged_attention_args &args, int warps) {
  return with_size(args, [&](auto size) { return tiles<size.value>::bytes(warps); }) + 1024;
}

template <gk_dtype DTYPE, int SIZE>
auto kernel_for(const paged_attention_args &args) {
  if (lists_blocks(&args)) return paged_attention_split_kv<DTYPE, SIZE, extras::LISTED_BLOCKS>;
  const bool is_new = args.k.data || has_steps(args.steps, args.steps.q_norm);
  return is_new ? paged_attention_split_kv<DTYPE, SIZE, extras::NEW_TOKEN>
                : paged_attention_split_kv<DTYPE, SIZE, extras::NONE>;
}

bool is_in_vectors(const head_rows &rows) {
  return is_aligned(rows.data, 16) && (rows.outer | rows.head | rows.position) % VECTOR == 0;
}

byte_range pool_range(const paged_attention_args &args, const head_rows &pool, int size) {
  const int last_position = int(args.page_size.value) - 1;
  return range_of(
      pool.data,
      2 * (row_offset(&pool, args.page_count - 1, args.kv_heads - 1, last_position) + size));
}

// A vector's number in a pool has 32 bits.
bool is_in_reach(byte_range pool) {
  return (pool.end - pool.first) / 16 < UINT32_MAX;
}

}  // namespace

bool suits_split_kv(queue *q, const paged_attention_args &args) {
  const head_rows *all[] = {&args.q, &args.y, &args.k, &args.v, &args.keys, &args.values};
  for (const head_rows *rows : all) {
    if (!is_in_vectors(*rows)) return false;
  }
  return dtype_is_half(args.dtype) &&
         (args.size | args.value_size | args.steps.pairs) % VECTOR == 0 &&
         is_in_reach(pool_range(args, args.keys, args.size)) &&
         is_in_reach(pool_range(args, args.values, args.value_size)) &&
         is_aligned(args.steps.q_norm, 16) && is_aligned(args.steps.k_norm, 16) &&
         shared_bytes(args, MOST_WARPS / 2) <= q->shared_bytes;
}

gk_status launch_split_kv(queue *q, const paged_attention_args &args) {
  split_params p = {args, shape_units(&args)};
  p.rows = p.units.queries * p.units.heads.value;
  p.quads = divisor_of(args.value_size / 4);
  p.sharing = divisor_of(args.heads / args.kv_heads);
  p.most_slots = most_slots(&args);
  const int64_t units = p.units.count;
  const bool fills_sms = 5 * (q->sm_count / units * units) >= 4 * q->sm_count;
  const bool has_room = shared_bytes(args, MOST_WARPS) <= q->shared_bytes;
  const int warps = fills_sms && has_room ? MOST_WARPS : MOST_WARPS / 2;
  const int round = warps * with_size(args, [](auto size) { return tiles<size.value>::KEYS; });
  p.round_shift = __builtin_ctz(round);

  const size_t bytes = shared_bytes(args, warps);
  const int64_t rounds = ceil_div(p.most_slots, round);
  int64_t blocks = q->sm_count * min64(2, q->shared_bytes / bytes);
  if (units <= blocks)
    blocks -= blocks % units;  // so that equal lengths leave none without an item
  const int64_t wanted = units <= blocks ? blocks : 4 * blocks;
  int64_t items = units;
  if (units <= MOST_SPLIT_UNITS && rounds > 1) {
    p.wanted_splits = float(wanted) / float(p.units.per_sequence.value);
    items = min64(most_items(units, wanted), units * rounds);
    p.states = static_cast<softmax_row *>(queue_scratch(q, items * p.rows * sizeof(softmax_row)));
    p.outputs = static_cast<float4 *>(queue_scratch(q, items * p.rows * args.value_size * 4));
    if (!p.states || !p.outputs) return GK_ERROR_MEMORY;
  }

  // Only floats are written by a kernel that allows early reads, so the tables cannot be among
  // them.
  const byte_range keys = pool_range(args, args.keys, args.size);
  const byte_range values = pool_range(args, args.values, args.value_size);
  p.is_early = may_read_early(q, {keys, values});

  const launch_shape shape =
      beside_others(q, {min64(blocks, items), warps * WARP, bytes - 1024}, q->shared_bytes);
  TRY(with_half(args.dtype, [&](auto type) {
    return with_size(args, [&](auto size) {
      return launch(q, kernel_for<decltype(type)::value, size.value>(args), shape, p);
    });
  }));
  if (p.wanted_splits > 0) TRY(launch_merge(q, p, min64(wanted / units, rounds)));
  const int64_t y_bytes = 2 * int64_t(args.batch) * args.queries * args.heads * args.value_size;
  allow_early_reads(q, range_of(args.y.data, y_bytes), keys, values);
  return GK_OK;
}
