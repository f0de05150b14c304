// How the fused backward pass computes dq = dS k, and sums it over the columns of tiles in a fixed
// order.
//
// The consumers leave each step's dS in shared memory. A warpgroup of its own multiplies it by the
// resident keys, a piece of 64 queries by one panel at a time. Two writer threads add the pieces to
// f32 sums in L2, with TMA's reduction. At both hand-overs the receiver runs the proxy fence, since
// that is slow and the sender has less time to spare.
//
// The columns take turns at a piece, by a counter. The first stores its part, so nothing is cleared
// beforehand. The last reads the sum, adds its part and writes dq, so nothing is converted
// afterwards. A column waits only for columns that were claimed before it, and these are running.
#pragma once

#include "ops/attention/sm90_consumer.cuh"

template <typename Pass>
constexpr int STEP_PIECES = (Pass::SPAN / RESIDENT_ROWS) * Pass::PANELS;

__device__ inline void wait_for_turn(const attention_params &params, dq_job job) {
  while (job.turn > 0 && ld_acquire(params.statistics.turns + job.group) != job.turn) continue;
}

template <typename Pass>
__device__ float *sum_of_piece(const attention_params &params, dq_job job, int piece) {
  return params.dq_sums + (int64_t(job.group) * STEP_PIECES<Pass> + piece) * DQ_PIECE;
}

template <typename Pass>
constexpr __host__ __device__ int piece_cols(int piece) {
  return piece % Pass::PANELS < Pass::DIM / PANEL ? PANEL : Pass::DIM % PANEL;
}

// A piece lies in memory in the order of the accumulator, with 16 bytes for each thread in turn.
template <typename Pass>
class dq_warpgroup {
  using memory = attention_smem<Pass>;

  memory &smem;
  const attention_params &params;
  unsigned count = 0;  // of steps before this one
  ring_position<memory::RESIDENT_STAGES> resident;
  ring_position<memory::PIECE_STAGES> buffer;
  ring_position<DQ_WRITERS> writer;

  __device__ ring_position<DS_STAGES> ds() const { return {count}; }

  __device__ void post(dq_job job) {
    smem.posted_jobs.wait_empty(writer);
    if (threadIdx.x % WARPGROUP == 0) smem.jobs[writer.index()] = job;
    smem.posted_jobs.full[writer.index()].arrive();
    writer.advance();
  }

  template <int PIECE, bool ADDS, int COLS>
  __device__ __forceinline__ void start_gemm(accumulator<COLS> &dq) const {
    constexpr int PART = PIECE / Pass::PANELS, OF_KEYS = PIECE % Pass::PANELS;
    const smem_tile<Pass::TILE> a(smem.ds[ds().index()] + PART * Pass::TILE * PANEL);
    const auto &keys = smem.resident[resident.index()];
    wgmma_fence();
    wgmma_ss<Pass::DTYPE, COLS, true, true, 0, !ADDS>(
        dq, a.descriptor(0, 0), smem_tile<RESIDENT_ROWS>(keys[0][OF_KEYS]).descriptor(0, 0), ADDS);
#pragma unroll
    for (int key = 16; key < Pass::TILE; key += 16) {
      const smem_tile<RESIDENT_ROWS> b(keys[key / RESIDENT_ROWS][OF_KEYS]);
      wgmma_ss<Pass::DTYPE, COLS, true, true>(dq, a.descriptor(key, 0),
                                              b.descriptor(key % RESIDENT_ROWS, 0), true);
    }
    wgmma_commit();
  }

  __device__ void release_operands(bool ends_item) {
    smem.ds_tiles.empty[ds().index()].arrive();
    if (!ends_item) return;
    for (auto &own : smem.residents) own.empty[resident.index()].arrive();
    resident.advance();
  }

  // Computes the step's pieces from PIECE on. The first turn stores them, and the others leave them
  // for a writer.
  template <int PIECE = 0>
  __device__ __forceinline__ void compute_pieces(dq_job job, bool ends_item) {
    constexpr bool IS_LAST = PIECE == STEP_PIECES<Pass> - 1;
    accumulator<piece_cols<Pass>(PIECE)> dq;
    const float4 *vectors = reinterpret_cast<float4 *>(dq.at);
    const int thread = threadIdx.x % WARPGROUP;
    start_gemm<PIECE, false>(dq);
    if (!IS_LAST && job.turn > 0) smem.piece_buffers.wait_empty(buffer);
    wgmma_wait<0>(dq);
    if (IS_LAST) release_operands(ends_item);
    if (job.turn == 0) {
      float4 *to = reinterpret_cast<float4 *>(sum_of_piece<Pass>(params, job, PIECE)) + thread;
#pragma unroll
      for (int i = 0; i < dq.SIZE / 4; i++) __stcg(to + i * WARPGROUP, vectors[i]);
    } else {
      if (IS_LAST) smem.piece_buffers.wait_empty(buffer);
      float4 *to = smem.pieces[buffer.index()] + thread;
#pragma unroll
      for (int i = 0; i < dq.SIZE / 4; i++) to[i * WARPGROUP] = vectors[i];
      buffer.advance();
    }
    if constexpr (!IS_LAST) compute_pieces<PIECE + 1>(job, ends_item);
  }

  // The same for the last turn, which writes dq.
  template <int PIECE = 0>
  __device__ __forceinline__ void finish_pieces(dq_job job, head_place head, int32_t row,
                                                bool ends_item) {
    constexpr bool IS_LAST = PIECE == STEP_PIECES<Pass> - 1;
    const attention_args &a = params.args;
    accumulator<piece_cols<Pass>(PIECE)> dq = {};
    const float4 *sum = reinterpret_cast<const float4 *>(sum_of_piece<Pass>(params, job, PIECE));
#pragma unroll
    for (int i = 0; i < dq.SIZE / 4 && job.turn > 0; i++) {
      reinterpret_cast<float4 *>(dq.at)[i] = __ldcg(sum + i * WARPGROUP + threadIdx.x % WARPGROUP);
    }
    start_gemm<PIECE, true>(dq);
    wgmma_wait<0>(dq);
    if (IS_LAST) release_operands(ends_item);
    store_rows<Pass::DTYPE>(
        a.dq, head, row + PIECE / Pass::PANELS * RESIDENT_ROWS + accumulator_row(), a.rows,
        PIECE % Pass::PANELS * PANEL, a.dim, dq, {a.score.scale, a.score.scale});
    if constexpr (!IS_LAST) finish_pieces<PIECE + 1>(job, head, row, ends_item);
  }

 public:
  __device__ dq_warpgroup(memory &smem, const attention_params &params)
      : smem(smem), params(params) {}

  __device__ __forceinline__ void run() {
    for (;; count++) {
      smem.ds_tiles.wait_full(ds());
      const attention_step &step = smem.record(count);
      const uint32_t flags = __shfl_sync(ALL_LANES, step.flags, 0);
      const int32_t turn = __shfl_sync(ALL_LANES, step.turn, 0);
      if (flags & ENDS_KERNEL) break;
      fence_proxy_async();
      const head_place head = {step.batch, step.streamed_head};
      const uint64_t query =
          attention_lse_offset(&params.args, head.batch, head.head) + step.streamed_row;
      const dq_job job = {uint32_t(query / Pass::SPAN), turn / 2, buffer.index()};
      if (turn & 1) {
        wait_for_turn(params, job);
        finish_pieces(job, head, step.streamed_row, flags & ENDS_ITEM);
      } else {
        compute_pieces(job, flags & ENDS_ITEM);
        post(job);
      }
    }
    for (int i = 0; i < DQ_WRITERS; i++) post({0, -1});
  }
};

template <typename Pass>
__device__ void add_pieces(attention_smem<Pass> &smem, const attention_params &params, dq_job job) {
  constexpr unsigned STAGES = attention_smem<Pass>::PIECE_STAGES, PIECES = STEP_PIECES<Pass>;
  static_assert(PIECES <= 2);
  fence_proxy_async();
  wait_for_turn(params, job);
  fence_proxy_async_global();
#pragma unroll
  for (int i = 0; i < PIECES; i++) {
    tma_reduce_add(sum_of_piece<Pass>(params, job, i),
                   shared_address(smem.pieces[(job.buffer + i) % STAGES]),
                   piece_cols<Pass>(i) * RESIDENT_ROWS * sizeof(float));
  }
  if (PIECES == 2) {
    tma_wait_read<1>();
    smem.piece_buffers.empty[job.buffer].arrive();
  }
  tma_wait();
  smem.piece_buffers.empty[(job.buffer + PIECES - 1) % STAGES].arrive();
  fence_proxy_async_global();
}

// A writer is one thread, which takes every DQ_WRITERS-th job and then passes the turn on.
template <typename Pass>
__device__ void write_dq_pieces(attention_smem<Pass> &smem, const attention_params &params,
                                unsigned writer) {
  for (int parity = 0;; parity ^= 1) {
    smem.posted_jobs.full[writer].wait(parity);
    const dq_job job = smem.jobs[writer];
    smem.posted_jobs.empty[writer].arrive();
    if (job.turn < 0) return;
    if (job.turn > 0) add_pieces(smem, params, job);
    st_release(params.statistics.turns + job.group, job.turn + 1);
  }
}
