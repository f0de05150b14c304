// One warp's work in gather_lse: 16 rows against a step of codes, by two back-to-back GEMMs.
//
// The first computes the scores: h [16, bits] times the codes' signs. For precision, h is split
// into a high and a low f16 term. The second multiplies the weights (the scores' exponentials) by
// the signs again, once for each side, with the weights split into two bf16 terms. One more column
// of the signs is constant, and yields the total weight. A sign is stored as -2 or 2, which have
// the same bits in f16 and bf16, so both GEMMs read one copy. Padding is stored as 0, and so adds
// nothing. A step that holds only negatives needs no labels, and half of the second GEMM.
//
// A Gemm issues both, with mma.sync or with wgmma, whose registers have the same layout:
//
//   WARPS                           that must take the same steps together
//   STEP                            the codes of a step
//   codes_at_once(sides)            of those
//   publish()                       comes between a store of signs and the barrier
//   run_steps(bits)                 the steps of negatives that overlap each other's GEMMs
//   score(z, h_low, h_high, signs)  the low terms go first, since tensor cores truncate their sums
//   add(sums, terms, signs)
//   wait<LATER>(results...)         for all calls of the last two but the LATER latest
#pragma once

#include "cuda/sm90/accumulator.cuh"
#include "cuda/warp_reduce.cuh"
#include "ops/hashing/common.h"

constexpr int WARP_ROWS = 16;

// Labels are replaced by 16-bit ids, which one f16x2 instruction compares two at a time. A code
// whose label no row of the block has gets UNMATCHED_ID.
constexpr uint32_t PADDING_ID = 0x3800, UNMATCHED_ID = 0x4800, FIRST_ROW_ID = 0x4000;
constexpr uint32_t TWOS = 0x40004000;

// With a sum of |h| up to this, weights and their totals are normal floats with no shift.
constexpr float UNSHIFTED_BOUND = 90;

// For codes of up to BITS bits: a multiple of 16, or one less, which leaves a spare column.
template <int BITS>
struct code_width {
  static constexpr int K_STEPS = (BITS + 15) / 16;  // k16 steps of the first GEMM
  static constexpr int TILES = BITS / 8 + 1;        // n8 tiles of the second
  static constexpr int COLUMNS = 8 * TILES, TOTAL_COLUMN = BITS;
};

// The signs of 8 codes, as matrices of 8 by 8 that both ldmatrix and wgmma read in either
// direction.
template <int TILES>
struct sign_tiles {
  uint4 at[TILES][8];
};

// A step of codes in shared memory.
template <int BITS, int STEP>
struct shared_step {
  sign_tiles<code_width<BITS>::TILES> signs[STEP / 8];
  uint4 sets[STEP][MAX_SET_WORDS / 4];
  uint2 ids[4][STEP / 16];  // those of the columns that lanes 0 to 3 of a quad get

  __device__ void store(unsigned column, uint64_t code, uint32_t id) {
    const uint32_t twos = id == PADDING_ID ? 0 : TWOS, negate = twos << 1;
#pragma unroll
    for (int tile = 0; tile < code_width<BITS>::TILES; tile++) {
      // The multiplication moves two consecutive bits to the sign bits of the word's halves.
      const uint32_t byte = uint32_t(~code >> 8 * tile % 64) & 0xFF;
      const uint32_t clear = tile == BITS / 8 ? byte & ((1 << BITS % 8) - 1) : byte;
      const auto pair = [&](int i) { return (clear * (0x40008000U >> 2 * i) & negate) | twos; };
      signs[column / 8].at[tile][column % 8] = {pair(0), pair(1), pair(2), pair(3)};
    }
    reinterpret_cast<uint16_t *>(&ids[column % 8 / 2])[column / 8 * 2 + column % 2] = uint16_t(id);
  }
};

// All ones in each half where the ids are equal, or with EQUAL false, where they differ.
template <bool EQUAL>
__device__ uint32_t compare_ids(uint32_t a, uint32_t b) {
  uint32_t mask;
  if (EQUAL) {
    asm("set.eq.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
  } else {
    asm("set.ne.u32.f16x2 %0, %1, %2;" : "=r"(mask) : "r"(a), "r"(b));
  }
  return mask;
}

// Word `word` of a list's `index`th set of labels. Sets are padded with zeros.
__device__ inline uint32_t set_word(integer_list sets, int words, int64_t index, int word) {
  return word < words ? __ldg(static_cast<const uint32_t *>(sets.data) + index * words + word) : 0;
}

// A warp's 16 rows, as A fragments. A lane has elements of two rows, 8 apart: `half` picks one.
template <int BITS, typename Gemm>
struct warp_rows {
  using width = code_width<BITS>;
  using step_codes = shared_step<BITS, Gemm::STEP>;
  using side_sums = accumulator<width::COLUMNS>;
  static constexpr int RUN = Gemm::run_steps(BITS);

  uint32_t h_high[width::K_STEPS][4], h_low[width::K_STEPS][4];
  float unit[2];  // the power of two by which h was divided to fit f16; NaN past SCORE_LIMIT

  // An A fragment of the rows' sets, or else each row's id in both halves of a word.
  uint32_t labels[4];
  bool has_sets;
  int positives[2] = {};  // among this lane's columns

  // Returns whether either row needs shifts.
  __device__ bool load(const gather_lse_args &args, int64_t first_row) {
    float h[2][4 * width::K_STEPS];
    if (args.dtype == GK_F32) {
      load_h(args, GK_F32, first_row, h);
    } else {
      load_h(args, known_half(args.dtype), first_row, h);
    }
    bool large = false;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float bound = 0;
      for (float value : h[half]) bound += fabsf(value);
      bound = warp_reduce(bound, sum_op(), 4);
      large |= !(bound <= UNSHIFTED_BOUND);
      const uint32_t exponent = max(float_bits(bound) >> 23 & 0xFF, 127U + 6) - 6;
      unit[half] = bound < SCORE_LIMIT ? bits_float(exponent << 23) : NAN;
      const float factor = bits_float((253 - exponent) << 23);  // also undoes the signs' 2
#pragma unroll
      for (int i = 0; i < 2 * width::K_STEPS; i++) {
        const float a = h[half][2 * i] * factor, b = h[half][2 * i + 1] * factor;
        const __half2 high = __floats2half2_rn(a, b);
        const __half2 low = __floats2half2_rn(a - __low2float(high), b - __high2float(high));
        memcpy(&h_high[i / 2][i % 2 * 2 + half], &high, sizeof high);
        memcpy(&h_low[i / 2][i % 2 * 2 + half], &low, sizeof low);
      }
    }
    return large;
  }

  __device__ void load_sets(const gather_lse_args &args, int64_t first_row) {
    has_sets = args.set_words > 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int64_t row = min64(first_row + lane() / 4 + i % 2 * 8, args.rows - 1);
      labels[i] = set_word(args.row_labels, args.set_words, row, lane() % 4 * 2 + i / 2);
    }
  }

  // Updates each side's running maximum of the exponents, in multiples of `unit`, over this lane's
  // elements of the scores.
  __device__ void update_maxima(const step_codes &step, float (&maximum)[2][SIDES]) const {
#pragma unroll 1
    for (int first = 0; first < Gemm::STEP; first += 16) {
      accumulator<16> z;
      uint32_t same[4];
      Gemm::score(z, h_low, h_high, &step.signs[first / 8]);
      Gemm::template wait<0>(z);
      find_positives(same, step, first);
      const uint2 ids = step.ids[lane() % 4][first / 16];
#pragma unroll
      for (int i = 0; i < z.SIZE; i++) {
        const bool is_positive = same[i / 2] >> i % 2 * 16 & 1;
        const bool is_padding = ((i < 4 ? ids.x : ids.y) >> i % 2 * 16 & 0xFFFF) == PADDING_ID;
        float(&own)[SIDES] = maximum[z.half_of(i)];
        own[POSITIVES] = fmaxf(own[POSITIVES], is_positive ? -z.at[i] : -INFINITY);
        own[NEGATIVES] = fmaxf(own[NEGATIVES], is_positive | is_padding ? -INFINITY : z.at[i]);
      }
    }
  }

  // Adds weights times signs to `sums`, which has one side if the step holds only negatives.
  // exponent(half, is_positive, z) is a weight's base-2 logarithm, where z is the score in
  // multiples of `unit`, negated for a positive.
  template <int USED_SIDES, typename Exponent>
  __device__ __forceinline__ void accumulate_step(const step_codes &step,
                                                  side_sums (&sums)[USED_SIDES],
                                                  Exponent exponent) {
    constexpr int CODES = Gemm::codes_at_once(USED_SIDES);
#pragma unroll(width::K_STEPS < 4 ? 2 : 1)  // the widest codes leave no registers for two at once
    for (int first = 0; first < Gemm::STEP; first += CODES) {
      accumulator<CODES> z;
      uint32_t same[CODES / 4] = {};
      if constexpr (USED_SIDES == SIDES) find_positives(same, step, first);
      Gemm::score(z, h_low, h_high, &step.signs[first / 8]);
      Gemm::template wait<0>(z);
      add_weights(sums, z, same, &step.signs[first / 8], exponent);
    }
  }

  // The same for RUN steps of negatives that are `stride` apart. A step's exponentials are computed
  // while the tensor cores add the step before it, and score the one after it.
  template <typename Exponent>
  __device__ __forceinline__ void accumulate_run(const step_codes *step, int stride,
                                                 side_sums (&sums)[1], Exponent exponent) {
    accumulator<Gemm::STEP> z[2];
    const uint32_t none[Gemm::STEP / 4] = {};
    Gemm::score(z[0], h_low, h_high, step->signs);
#pragma unroll
    for (int i = 0; i < RUN; i++, step += stride) {
      const bool is_last = i + 1 == RUN;
      if (!is_last) Gemm::score(z[(i + 1) % 2], h_low, h_high, step[stride].signs);
      i == 0 || is_last ? Gemm::template wait<1>(z[i % 2]) : Gemm::template wait<2>(z[i % 2]);
      add_weights(sums, z[i % 2], none, step->signs, exponent);
    }
  }

 private:
  template <int USED_SIDES, int CODES, typename Exponent>
  __device__ __forceinline__ void add_weights(side_sums (&sums)[USED_SIDES],
                                              const accumulator<CODES> &z, const uint32_t *same,
                                              const sign_tiles<width::TILES> *signs,
                                              Exponent exponent) {
    uint32_t terms[2][USED_SIDES][CODES / 4];
#pragma unroll
    for (int i = 0; i < CODES / 4; i++) {
      const auto weight = [&](float value, uint32_t mask) {
        const float signed_score = bits_float(float_bits(value) ^ (mask & 0x80000000));
        return ex2_approx(exponent(i % 2, int(mask) < 0, signed_score));
      };
      const float a = weight(z.at[2 * i], same[i] << 16), b = weight(z.at[2 * i + 1], same[i]);
      const uint32_t high = pack_pair(GK_BF16, a, b);
      const uint32_t low =
          pack_pair(GK_BF16, a - bits_float(high << 16), b - bits_float(high & 0xFFFF0000));
      terms[0][NEGATIVES][i] = high & ~same[i], terms[1][NEGATIVES][i] = low & ~same[i];
      if constexpr (USED_SIDES == SIDES) {
        terms[0][POSITIVES][i] = high & same[i], terms[1][POSITIVES][i] = low & same[i];
        positives[i % 2] = __dp4a(int(same[i]), 0x00FF00FF, positives[i % 2]);  // -1 times -1
      }
    }
    Gemm::add(sums, terms, signs);
  }

  // For each two neighbouring scores of the codes from `first` on, all ones in the half of the word
  // that belongs to a positive. The labels that two sets share are counted by a GEMM of bits.
  template <int WORDS>
  __device__ __forceinline__ void find_positives(uint32_t (&same)[WORDS], const step_codes &step,
                                                 int first) const {
    if (has_sets) {
#pragma unroll
      for (int i = 0; i < WORDS; i += 2) {
        constexpr uint32_t NONE = TWOS >> 16;
        uint32_t shared[4] = {NONE, NONE, NONE, NONE};
        const uint2 *words = reinterpret_cast<const uint2 *>(step.sets[first + 4 * i]);
        mma_m16n8k256_and(shared, labels, words[lane()]);
        same[i] = compare_ids<false>(shared[0] + (shared[1] << 16), TWOS);
        same[i + 1] = compare_ids<false>(shared[2] + (shared[3] << 16), TWOS);
      }
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; i++) {
        const uint2 ids = step.ids[lane() % 4][first / 16 + i / 4];
        same[i] = compare_ids<true>(i % 4 < 2 ? ids.x : ids.y, labels[i % 2]);
      }
    }
  }

  // Spare rows repeat the last one. No load is under a branch, so all are in flight together.
  __device__ __forceinline__ static void load_h(const gather_lse_args &args, gk_dtype dtype,
                                                int64_t first_row,
                                                float (&h)[2][4 * width::K_STEPS]) {
    const float factor = float(args.scale * (LOG2_E / 2));
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int64_t row = min64(first_row + lane / 4 + 8 * half, args.rows - 1);
      const int size = dtype == GK_F32 ? 4 : 2;
      const char *values = static_cast<const char *>(args.x) + row * (2 * size * args.bits);
#pragma unroll
      for (int i = 0; i < 4 * width::K_STEPS; i++) {
        const int bit = i / 2 * 8 + lane % 4 * 2 + i % 2;
        const char *pair = values + 2 * size * min(unsigned(bit), unsigned(args.bits - 1));
        const auto halved = [&](int state) {
          if (dtype == GK_F32) return 0.5F * __ldg(reinterpret_cast<const float *>(pair) + state);
          const uint16_t bits = __ldg(reinterpret_cast<const uint16_t *>(pair) + state);
          return 0.5F * half_to_float(dtype, bits);
        };
        h[half][i] = (halved(1) - halved(0)) * factor * (bit < args.bits ? 2.0F : 0.0F);
      }
    }
  }
};
