// Aligned copies of 16-bit operands whose rows do not start on 16 bytes, which TMA requires.
//
// A copy mostly costs a fraction of what the portable kernel would lose on such rows, and it lets a
// whole list run as one launch. One kernel copies many matrices: a thread writes a chunk of 16
// bytes.
#include "cuda/pdl.cuh"
#include "cuda/vector.cuh"
#include "ops/gemm/cuda.cuh"

namespace {

constexpr int THREADS = 256, BATCH = 32;

// The most bytes that a call copies, and the most of a stack of weights that is largely unused.
constexpr int64_t MOST_BYTES = 1 << 30, MOST_UNUSED_BYTES = 16 << 20;

struct matrix_copy {
  const uint16_t *from;
  uint4 *to;
  const int32_t *used_rows;  // NULL if all are
  int64_t pitch, first_block;
  int32_t rows, cols;

  __host__ __device__ int64_t row_chunks() const { return ceil_div32(cols, VECTOR); }
  __host__ __device__ int64_t chunks() const { return rows * row_chunks(); }
};

struct copy_batch {
  int count;
  matrix_copy copies[BATCH];
};

__global__ void __launch_bounds__(THREADS) copy_aligned(const __grid_constant__ copy_batch batch) {
  pdl_launch_dependents();
  int which = batch.count - 1;
  while (batch.copies[which].first_block > blockIdx.x) which--;
  const matrix_copy &copy = batch.copies[which];
  const int64_t chunk = (blockIdx.x - copy.first_block) * THREADS + threadIdx.x;
  const int64_t row = chunk / copy.row_chunks();
  const int col = int(chunk - row * copy.row_chunks()) * VECTOR;
  pdl_wait();
  if (row >= copy.rows || (copy.used_rows && row >= *copy.used_rows)) return;
  const uint16_t *from = copy.from + row * copy.pitch + col;
  alignas(16) uint16_t elements[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; i++) elements[i] = col + i < copy.cols ? from[i] : 0;
  copy.to[chunk] = *reinterpret_cast<const uint4 *>(elements);
}

class copy_queue {
  queue *const q;
  copy_batch batch = {};
  int64_t blocks = 0;

 public:
  explicit copy_queue(queue *q) : q(q) {}

  gk_status flush() {
    const gk_status status = launch(q, copy_aligned, with_pdl(q, {blocks, THREADS}), batch);
    batch.count = 0, blocks = 0;
    return status;
  }

  // Points `x` to its copy, if there is memory for one.
  gk_status add(matrix *x, const int32_t *used_rows) {
    const auto *from = static_cast<const uint16_t *>(x->data);
    matrix_copy copy = {from, nullptr, used_rows, x->pitch, blocks, x->rows, x->cols};
    copy.to = static_cast<uint4 *>(queue_scratch(q, copy.chunks() * sizeof(uint4)));
    if (!copy.to) return GK_OK;
    *x = {copy.to, copy.row_chunks() * VECTOR, x->rows, x->cols};
    blocks += ceil_div(copy.chunks(), THREADS);
    batch.copies[batch.count++] = copy;
    return batch.count == BATCH ? flush() : GK_OK;
  }
};

bool wants_copy(const matrix &x) {
  return !x.gather && (!is_aligned(x.data, 16) || x.pitch % VECTOR != 0);
}

// What sm90_supports would see of the copy.
matrix as_if_aligned(const matrix &x) {
  return wants_copy(x) ? matrix{nullptr, round_up(x.cols, VECTOR), x.rows, x.cols} : x;
}

int64_t bytes_of_copy(const matrix &x) {
  return wants_copy(x) ? x.rows * round_up(x.cols, VECTOR) * 2 : 0;
}

}  // namespace

gk_status align_operands(queue *q, gemm_kind kind, gemm_problem *problems, int32_t count,
                         int32_t groups, const int32_t *offsets) {
  const int32_t *used_rows = offsets ? offsets + groups : nullptr;
  copy_queue copies(q);
  int64_t room = MOST_BYTES;
  for (gemm_problem *p = problems; p < problems + count; p++) {
    const int64_t of_a = bytes_of_copy(p->a), of_b = bytes_of_copy(p->b);
    if (of_a > room || of_b > room - of_a || (p->a.rows < groups && of_b > MOST_UNUSED_BYTES))
      continue;
    if (!sm90_supports(q, kind, {as_if_aligned(p->a), as_if_aligned(p->b), p->out})) continue;
    room -= of_a + of_b;
    if (wants_copy(p->a)) TRY(copies.add(&p->a, used_rows));
    if (wants_copy(p->b)) TRY(copies.add(&p->b, kind.form == FORM_TN ? used_rows : nullptr));
  }
  return copies.flush();
}
