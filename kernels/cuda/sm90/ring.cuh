// mbarriers, and the ring of buffers (a multistage pipeline) by which a warp-specialised kernel's
// producers hand data to its consumers.
#pragma once

#include "cuda/sm90/ptx.cuh"

// A phase completes when its arrivals are in and the bytes that it expects have landed.
struct mbarrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_expect_tx(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives once this thread's cp_async calls so far have landed.
  __device__ void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Arrives at this barrier's twin in block `rank`.
  __device__ void arrive_remote(int rank, int arrivals = 1) {
    asm volatile(
        "mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(cluster_address(this, rank)),
        "r"(arrivals)
        : "memory");
  }

  // The same, and whoever waits with wait_acquire sees this thread's earlier stores.
  __device__ void arrive_remote_release(int rank) {
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(
                     cluster_address(this, rank))
                 : "memory");
  }

  // Whether `wait` would return at once. If so, it counts as that wait.
  __device__ bool test(int parity) {
    uint32_t done;
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return done;
  }

  __device__ void wait(int parity) { spin<false>(parity); }
  __device__ void wait_acquire(int parity) { spin<true>(parity); }

 private:
#define TRY_WAIT(order)                                                  \
  asm volatile("{\n.reg .pred p;\nmbarrier.try_wait.parity" order        \
               ".shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}" \
               : "=r"(done)                                              \
               : "r"(shared_address(this)), "r"(parity)                  \
               : "memory")

  template <bool FROM_CLUSTER>
  __device__ void spin(int parity) {
#ifdef GK_WATCHDOG
    const long long deadline = clock64() + 4'000'000'000;
#endif
    for (uint32_t done = 0; !done;) {
      if (FROM_CLUSTER) {
        TRY_WAIT(".acquire.cluster");
      } else {
        TRY_WAIT("");
      }
#ifdef GK_WATCHDOG
      // A bad store ends the kernel. Unlike a trap, it does not interfere with setmaxnreg.
      if (!done && clock64() > deadline) asm volatile("st.global.u32 [%0], 0;" ::"l"(0L));
#endif
    }
  }
#undef TRY_WAIT
};

// Makes initialised barriers visible to TMA and, after cluster_sync, to other blocks.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A thread's place in a ring of SIZE buffers: the buffer's index, and the parity of the lap. Both
// come from one count, since the kernels have no register to spare.
template <int SIZE>
struct ring_position {
  // A power of two divides 2^32, so the count may wrap by itself. Any other stays under two laps.
  static constexpr bool WRAPS = (SIZE & (SIZE - 1)) == 0;
  unsigned count = 0;

  __device__ int index() const { return count % SIZE; }
  __device__ int parity() const { return count / SIZE % 2; }
  __device__ ring_position previous() const { return {count + (WRAPS ? 0 : 2 * SIZE) - 1}; }
  __device__ ring_position next() const { return {WRAPS ? count + 1 : (count + 1) % (2 * SIZE)}; }
  __device__ void advance() { *this = next(); }
};

// The barriers of a ring. Producers wait for a buffer to be empty, fill it, and arrive at `full`;
// consumers wait for it to be full, read it, and arrive at `empty`. All buffers start empty.
template <int SIZE>
struct ring {
  mbarrier full[SIZE], empty[SIZE];

  // How many arrivals make a buffer full, and how many make it empty.
  __device__ void init(int producers, int consumers) {
    for (int i = 0; i < SIZE; i++) {
      full[i].init(producers);
      empty[i].init(consumers);
    }
  }

  __device__ bool is_full(ring_position<SIZE> at) { return full[at.index()].test(at.parity()); }
  __device__ void wait_full(ring_position<SIZE> at) { full[at.index()].wait(at.parity()); }
  __device__ void wait_empty(ring_position<SIZE> at) { empty[at.index()].wait(at.parity() ^ 1); }

  // Waits for an empty buffer, and returns the barrier for TMA loads of `bytes` into it.
  __device__ mbarrier &acquire(ring_position<SIZE> at, int bytes) {
    wait_empty(at);
    full[at.index()].arrive_expect_tx(bytes);
    return full[at.index()];
  }
};
