// One item of split-KV decoding, by one block, with mma.sync.
//
// The warps of a unit's splits take its tiles of keys in turn. Each has a cp.async ring and an
// online softmax of its own, so a block's warps meet only at the end. Absent keys are not read, and
// count as zeros with no weight.
//
// With one query, the block also takes q and the new key through their norms and rotation. The
// first split appends the new key and value to the cache. No block reads them there: the warp that
// has their slot copies them into its ring.
#pragma once

#include "ops/paged_attention/cuda_merge.cuh"

// A block has 8 warps, or 4 where two blocks share an SM or memory is short.
constexpr int MOST_WARPS = 8, STAGES = 2;

// ---- Rows ----

// For heads of up to SIZE features. Rows are swizzled.
template <int SIZE>
struct tiles {
  static constexpr int KEYS = SIZE == 64 ? 32 : 16;
  using row = uint4[SIZE / VECTOR];

  struct stage {
    row keys[KEYS], values[KEYS];
  };
  struct result {
    float output[UNIT_ROWS][SIZE + VECTOR];
    softmax_row states[UNIT_ROWS];
  };
  union alignas(128) ring {
    stage stages[STAGES];
    result ended;
  };

  row fresh[UNIT_ROWS + 2];  // the unit's rows of q, and right after them the new key and value
  alignas(16) rotation rotations[SIZE / 2];
  ring warps[MOST_WARPS];  // or fewer

  static size_t bytes(int warps) { return sizeof(tiles) - (MOST_WARPS - warps) * sizeof(ring); }
};

template <int VECTORS>
__device__ uint4 &vector_in(uint4 (*rows)[VECTORS], int row, int vector) {
  return rows[row][swizzled_byte(16 * vector, row) / 16];
}

__device__ inline uint4 *row_at(const head_rows &rows, int outer, int head, int position) {
  return static_cast<uint4 *>(rows.data) + (row_offset(&rows, outer, head, position) >> 3);
}

// The vector number `own` of a row that SIZE / VECTOR lanes share, after its norm and rotation. A
// lane also loads the vector that its own is paired with. NULL gives zeros.
template <gk_dtype DTYPE, int SIZE>
__device__ uint4 prepared_vector(const head_steps &steps, const uint4 *row, int size, int own,
                                 const uint4 *norm, bool turns, const rotation *rotations) {
  const int half = steps.pairs / VECTOR;
  const bool exists = row && own * VECTOR < size, is_second = own >= half;
  turns = turns && exists && own < 2 * half;
  const int other = !turns || steps.interleaved ? own : is_second ? own - half : own + half;
  const auto load = [&](const uint4 *from, int at) {
    return unpack_vector(DTYPE, exists && from ? from[at] : uint4{});
  };
  float8 x = load(row, own), partner = load(row, other);
  if (steps.q_norm || steps.k_norm) {
    const float8 weight = load(norm, own), partners_weight = load(norm, other);
    float squares = 0;
#pragma unroll
    for (float value : x.at) squares += value * value;
    squares = warp_reduce(squares, sum_op(), SIZE / VECTOR);
    const float factor = inverse_deviation(__fdividef(squares, float(size)) + steps.eps);
#pragma unroll
    for (int i = 0; i < VECTOR && norm && exists; i++) {
      x.at[i] *= factor * weight.at[i], partner.at[i] *= factor * partners_weight.at[i];
    }
  }
  if (turns && steps.interleaved) {
#pragma unroll
    for (int i = 0; i < VECTOR; i += 2) rotate(rotations[own * 4 + i / 2], &x.at[i], &x.at[i + 1]);
  } else if (turns) {
#pragma unroll
    for (int i = 0; i < VECTOR; i++) {
      const rotation r = rotations[min(own, other) * VECTOR + i];
      x.at[i] = x.at[i] * r.cosine + partner.at[i] * (is_second ? r.sine : -r.sine);
    }
  }
  return pack_vector(DTYPE, x);
}

// ---- One item ----

template <gk_dtype DTYPE, int SIZE>
struct split_attention {
  using memory = tiles<SIZE>;
  static constexpr int KEYS = memory::KEYS;

  const split_params &p;
  const paged_attention_args &args;
  memory &shared;
  const work_unit unit;
  const int start, kv_head, warp = threadIdx.x / WARP;
  const key_list list;

  softmax_row states[2] = {empty_softmax_row(), empty_softmax_row()};
  float output[SIZE / 8][4] = {};

  __device__ split_attention(const split_params &params, memory &tiles, int sequence, int number)
      : p(params),
        args(params.args),
        shared(tiles),
        unit(unit_at(&args, &p.units, sequence, number)),
        start(first_position(&args, unit.sequence)),
        kv_head(int(quotient(unit.head, p.sharing))),
        list(list_keys(&args, unit.sequence, unit.head, start, unit.query, unit.queries)) {}

  // Fills `fresh`, and appends its key and value at `place`, if that is a page.
  __device__ void prepare_rows(page_place place) const {
    constexpr int LANES = SIZE / VECTOR;
    const head_steps &steps = args.steps;
    const int own = threadIdx.x % LANES, count = p.rows + (args.k.data ? 2 : 0);
#pragma unroll 1
    for (int row = threadIdx.x / LANES; (row & -(WARP / LANES)) < count;
         row += blockDim.x / LANES) {
      int head, query;
      const bool is_q = unit_row(&p.units, &unit, row, &head, &query);
      const bool is_new = args.k.data && row >= p.rows && row < count;
      const bool is_k = is_new && row == p.rows;
      const uint4 *from = is_q ? row_at(args.q, unit.sequence, head, query) : nullptr;
      if (is_k) from = row_at(args.k, unit.sequence, kv_head, 0);
      if (is_new && !is_k) from = row_at(args.v, unit.sequence, kv_head, 0);
      const int size = is_q || is_k ? args.size : args.value_size;
      const void *norm = is_q ? steps.q_norm : is_k ? steps.k_norm : nullptr;
      const uint4 v = prepared_vector<DTYPE, SIZE>(
          steps, from, size, own, static_cast<const uint4 *>(norm), is_q || is_k, shared.rotations);
      if (row < count) vector_in(shared.fresh, row, own) = v;
      if (is_new && place.page >= 0 && own * VECTOR < size) {
        uint4 *key = row_at(args.keys, place.page, kv_head, place.position);
        (is_k ? key : row_at(args.values, place.page, kv_head, place.position))[own] = v;
      }
    }
  }

  // What a lane copies of a pool: with 7 others a row, and of that every eighth vector.
  struct pool_reader {
    const uint4 *from;
    unsigned page, position;  // strides, in vectors
    int vectors;              // that are left of a row from this lane's first on

    __device__ pool_reader(const head_rows &pool, int head, int size)
        : from(row_at(pool, 0, head, 0) + lane() % 8),
          page(unsigned(pool.outer / VECTOR)),
          position(unsigned(pool.position / VECTOR)),
          vectors(size / VECTOR - int(lane() % 8)) {}

    __device__ void request(uint32_t to, const page_place (&places)[KEYS / 4]) const {
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        const uint4 *row = from + (places[i].page * page + places[i].position * position);
#pragma unroll
        for (int at = 0; at < SIZE / VECTOR; at += 8) {
          cp_async_once(swizzled_byte(to, 4 * i) + 4 * i * sizeof(typename memory::row) + 16 * at,
                        row + at, places[i].page >= 0 && at < vectors);
        }
      }
    }
  };
  const pool_reader key_reader = {args.keys, kv_head, args.size};
  const pool_reader value_reader = {args.values, kv_head, args.value_size};

  // Lane i finds the key in slot i. Returns a bit for each slot that has one.
  __device__ unsigned request_tile(int tile, typename memory::stage &stage) const {
    unsigned present = 0;
    if (tile * KEYS < list.count) {
      const int key = key_in_slot(&args, &list, tile * KEYS + lane() % KEYS);
      page_place own = place_of_key(&args, unit.sequence, key);
      present = __ballot_sync(ALL_LANES, own.page >= 0);
      if (args.k.data && key == list.position) own.page = -1;
      const uint32_t start = shared_address(&vector_in(stage.keys, lane() / 8, lane() % 8));
      page_place places[KEYS / 4];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        places[i] = {__shfl_sync(ALL_LANES, own.page, 4 * i + lane() / 8),
                     __shfl_sync(ALL_LANES, own.position, 4 * i + lane() / 8)};
      }
      key_reader.request(start, places);
      value_reader.request(start + sizeof stage.keys, places);
    }
    cp_async_commit();
    return present;
  }

  __device__ void insert_new(typename memory::stage &stage, int slot) const {
    if (lane() < SIZE / VECTOR) {
      vector_in(stage.keys, slot, lane()) = vector_in(shared.fresh, p.rows, lane());
      vector_in(stage.values, slot, lane()) = vector_in(shared.fresh, p.rows + 1, lane());
    }
    __syncwarp();
  }

  // A lane has the rows lane / 4 and 8 more, and two neighbouring keys of every eight.
  __device__ void attend(int tile, unsigned present, typename memory::stage &stage) {
    const uint32_t queries = shared_address(&vector_in(shared.fresh, lane() % 16, lane() / 16));
    const uint32_t keys =
        shared_address(&vector_in(stage.keys, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2));
    const uint32_t values = shared_address(&vector_in(stage.values, lane() % 16, lane() / 16));
    float scores[KEYS / 8][4] = {}, others[KEYS / 8][4] = {};  // two chains of sums
#pragma unroll
    for (int at = 0; at < SIZE; at += 16) {
      uint32_t q[4], k[4];
      ldmatrix_x4<false>(q, along_swizzled(queries, 2 * at));
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        ldmatrix_x4<false>(k, along_swizzled(keys, 2 * at) + key * 2 * SIZE);
        auto &sums = at % 32 ? others : scores;
        mma_m16n8k16<DTYPE>(sums[key / 8], q, k[0], k[1]);
        mma_m16n8k16<DTYPE>(sums[key / 8 + 1], q, k[2], k[3]);
      }
    }
    const auto finish_scores = [&](score_options options) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) {
        scores[i / 4][i % 4] = score_of(options, scores[i / 4][i % 4] + others[i / 4][i % 4], true);
      }
    };
    args.scores.softcap > 0 ? finish_scores(args.scores) : finish_scores({args.scores.scale});
    to_probabilities(scores, tile, present);
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      const float(&low)[4] = scores[key / 8], (&high)[4] = scores[key / 8 + 1];
      const uint32_t weights[4] = {
          pack_pair(DTYPE, low[0], low[1]), pack_pair(DTYPE, low[2], low[3]),
          pack_pair(DTYPE, high[0], high[1]), pack_pair(DTYPE, high[2], high[3])};
#pragma unroll
      for (int at = 0; at < SIZE; at += 16) {
        uint32_t v[4];
        ldmatrix_x4<true>(v, along_swizzled(values, 2 * at) + key * 2 * SIZE);
        mma_m16n8k16<DTYPE>(output[at / 8], weights, v[0], v[1]);
        mma_m16n8k16<DTYPE>(output[at / 8 + 1], weights, v[2], v[3]);
      }
    }
  }

  // Of the slots of a tile, a bit for each that a row sees. Several queries have consecutive keys.
  __device__ unsigned seen_by(int row, int tile, unsigned present) const {
    if (p.units.queries == 1) return present;
    const int own = start + unit.query + int(quotient(row, p.units.heads));
    const int64_t last = int64_t(own) - list.first - tile * KEYS;
    const auto up_to = [](int64_t slot) {
      return unsigned((uint64_t(1) << min64(max64(slot + 1, 0), WARP)) - 1);
    };
    return present & up_to(last) & ~up_to(last - args.window);
  }

  __device__ void to_probabilities(float (&scores)[KEYS / 8][4], int tile, unsigned present) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (half * 8 >= p.rows) break;
      const unsigned seen = seen_by(half * 8 + lane() / 4, tile, present) >> lane() % 4 * 2;
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float &score = scores[i / 2][2 * half + i % 2];
        score = seen >> (i / 2 * 8 + i % 2) & 1 ? score : -INFINITY;
        largest = fmaxf(largest, score);
      }
      const float factor = raise_base(&states[half], quad_max(largest), false);
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float &score = scores[i / 2][2 * half + i % 2];
        states[half].sum += score = probability(score, {states[half].base, 0});
      }
      if (__all_sync(ALL_LANES, factor == 1)) continue;
#pragma unroll
      for (float(&sums)[4] : output) sums[2 * half] *= factor, sums[2 * half + 1] *= factor;
    }
  }

  // The warps' results become the unit's or, if it has several splits, the item's.
  __device__ void finish(int item, bool is_whole) {
    typename memory::result &own = shared.warps[warp].ended;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = half * 8 + lane() / 4;
      const softmax_row state = join_quad(states[half]);
      if (row >= p.rows) continue;
      if (lane() % 4 == 0) own.states[row] = state;
#pragma unroll
      for (int i = 0; i < SIZE / 8; i++) {
        *reinterpret_cast<float2 *>(&own.output[row][i * 8 + lane() % 4 * 2]) = {
            output[i][2 * half], output[i][2 * half + 1]};
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < p.rows * int(p.quads.value); i += blockDim.x) {
      int row = i, head, query;
      const int quad = divide_by(&row, p.quads);
      if (!unit_row(&p.units, &unit, row, &head, &query)) continue;
      partial_result parts[MOST_WARPS];
#pragma unroll
      for (int other = 0; other < MOST_WARPS; other++) {
        if (other == MOST_WARPS / 2 && blockDim.x < MOST_WARPS * WARP) break;
        const typename memory::result &ended = shared.warps[other].ended;
        parts[other] = {ended.states[row],
                        reinterpret_cast<const float4 *>(ended.output[row])[quad]};
      }
      const partial_result result = partial_result::sum_of(parts);
      if (is_whole) {
        *result_at(args, unit.sequence, head, query, quad) = result.rounded(args, DTYPE, head);
      } else {
        if (quad == 0) p.states[item * p.rows + row] = result.state;
        p.outputs[item * p.rows * p.quads.value + i] = result.output;
      }
    }
    __syncthreads();
  }

  // All that comes between the first requests and the first tile, among it the wait if `waits`.
  __device__ void prepare(int split, bool waits) const {
    page_place place = {-1, 0};
    if (args.k.data || args.steps.pairs > 0) {
      find_rotations(shared.rotations, args.steps, list.position);
      const bool appends = args.k.data && split == 0 && unit.head == kv_head * p.units.group;
      place = place_of_key(&args, unit.sequence, appends ? list.position : NO_KEY);
      __syncthreads();
    }
    if (waits) pdl_wait_and_pass();
    prepare_rows(place);
    __syncthreads();
  }

  // If q has still to be waited for, the rings fill first. Otherwise it comes after one stage, so
  // that its loads do not queue behind two.
  __device__ void run(int item, int split, int splits, bool waits) {
    const int warps = blockDim.x / WARP, stride = splits * warps;
    auto &stages = shared.warps[warp].stages;
    int head, query;
    if (int(threadIdx.x) % 4 * 64 < args.size) {
      const auto *norm =
          static_cast<const uint4 *>(warp % 2 ? args.steps.k_norm : args.steps.q_norm);
      const bool is_q = unit_row(&p.units, &unit, threadIdx.x / 4, &head, &query);
      const uint4 *row = is_q ? row_at(args.q, unit.sequence, head, query) : norm;
      if (row) prefetch_l2(row + threadIdx.x % 4 * 8);
    }
    unsigned present[STAGES];  // of the tile in hand, and those after it
#pragma unroll 1
    for (int turn = 0, next = split * warps + warp;; turn++, next += stride) {
      auto &stage = stages[turn % STAGES];
      if (turn >= STAGES) {
        const int tile = next - STAGES * stride, last = list.count - 1 - tile * KEYS;
        if (last < 0) break;
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        if (args.k.data && last < KEYS && present[0] >> last & 1) insert_new(stage, last);
        if (present[0]) attend(tile, present[0], stage);
        __syncwarp();
      }
#pragma unroll
      for (int i = 0; i + 1 < STAGES; i++) present[i] = present[i + 1];
      present[STAGES - 1] = request_tile(next, stage);
      if (turn == (waits ? STAGES - 1 : 0)) prepare(split, waits);
    }
    finish(item, splits == 1);
  }
};
