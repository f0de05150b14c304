// Each collective on each transport. All follow one plan: prepare whatever can fail, agree, move.
#include "dist/transfer.h"

#include <limits.h>
#include <stdlib.h>

#define MPI_CHUNK ((int64_t)1 << 27)  // elements in one call, whose count is an int

// A transfer from one tensor to another, or within one.
typedef struct {
  op_frame *op;
  job *job;
  transport way;
  gk_tensor *target;
  char *in, *out;  // where the transport finds the bytes, and where it leaves them
  bool is_staged;
  nccl_comm comm;
  nccl_stream stream;
} transfer;

static bool needs_staging(op_frame *op) {
  return op_transport(op) == TRANSPORT_MPI && !op->device->backend->is_host;
}

bool op_reserve_transfer(op_frame *op, size_t bytes) {
  job *j = needs_staging(op) ? job_of(op->cx) : NULL;
  if (!j || (j->staging && bytes <= j->staging_bytes)) return op_ok(op);
  free(j->staging);
  j->staging = malloc(bytes + 1);
  j->staging_bytes = bytes;
  return j->staging || op_fail(op, GK_ERROR_MEMORY, "out of host memory for %zu bytes", bytes);
}

static void stage(transfer *t, const gk_tensor *x) {
  op_frame *op = t->op;
  size_t bytes = tensor_bytes(x), apart = x == t->target ? 0 : bytes;
  if (recording_number(op->device)) {
    op_fail(op, GK_ERROR_CAPTURE, "it goes through host memory, so it cannot be captured: %s",
            t->job->why_not_nccl);
  }
  if (!op_reserve_transfer(op, apart + tensor_bytes(t->target))) return;
  t->in = t->job->staging;
  t->out = t->in + apart;
  op_download(op, t->in, x->data, bytes);
}

// On true, the caller moves the bytes and calls `finish`. A single rank has nothing left to do.
static bool start(transfer *t, op_frame *op, gk_tensor *target, const gk_tensor *x) {
  *t = (transfer){.op = op, .way = op_transport(op), .target = target};
  t->job = job_of(op->cx);
  t->is_staged = needs_staging(op);
  if (t->is_staged) {
    stage(t, x);
  } else if (op_ok(op)) {
    t->in = x->data;
    t->out = target->data;
  }
  if (!op_agree(op) || !t->out) return false;
  if (t->way == TRANSPORT_LOCAL && x != target) op_copy(op, target, x);
  if (t->way != TRANSPORT_NCCL) return t->way == TRANSPORT_MPI;
  t->comm = link_enter(t->job->link);
  if (!t->comm) return op_fail(op, GK_ERROR_DEVICE, "%s", link_failure(t->job->link));
  if (op->cx->recording) graph_set_launch_check(op->cx->recording, agree_on_replay);
  t->stream = op->device->backend->stream(op_enter(op));
  return true;
}

static bool finish(const transfer *t) {
  op_frame *op = t->op;
  if (t->comm) {
    link_leave(t->job->link);
    op_leave(op, GK_OK);
  }
  if (t->is_staged) OP_RUN(op, upload, t->target->data, t->out, tensor_bytes(t->target));
  return op_ok(op);
}

// ---- In place ----

bool op_broadcast(op_frame *op, gk_tensor *x, int root) {
  transfer t;
  if (!start(&t, op, x, x)) return op_ok(op);
  const job *j = t.job;
  int64_t bytes = (int64_t)tensor_bytes(x);
  if (t.way == TRANSPORT_NCCL && bytes > 0) {
    op_nccl(op, j->nccl.Broadcast(t.in, t.out, (size_t)bytes, NCCL_U8, root, t.comm, t.stream));
  }
  for (int64_t at = 0; t.way == TRANSPORT_MPI && at < bytes && op_ok(op); at += MPI_CHUNK) {
    op_mpi(op, j->mpi.Bcast(t.out + at, (int)min64(MPI_CHUNK, bytes - at), j->mpi.byte, root,
                            j->ranks));
  }
  return finish(&t);
}

static void divide(void *data, gk_dtype dtype, int64_t count, int by) {
  if (dtype == GK_F32) {
    for (int64_t i = 0; i < count; i++) ((float *)data)[i] /= (float)by;
  } else {
    for (int64_t i = 0; i < count; i++) ((double *)data)[i] /= by;
  }
}

static void reduce_by_mpi(const transfer *t, gk_dtype dtype, int64_t count,
                          gk_reduction reduction) {
  const mpi_library *mpi = &t->job->mpi;
  const mpi_handle types[] = {
      [GK_F32] = mpi->f32, [GK_F64] = mpi->f64, [GK_I32] = mpi->i32, [GK_I64] = mpi->i64};
  const mpi_handle ops[] = {
      [GK_SUM] = mpi->sum, [GK_MEAN] = mpi->sum, [GK_MAX] = mpi->max, [GK_MIN] = mpi->min};
  for (int64_t at = 0; at < count && op_ok(t->op); at += MPI_CHUNK) {
    op_mpi(t->op, mpi->Allreduce(mpi->in_place, element_at(t->out, dtype, at),
                                 (int)min64(MPI_CHUNK, count - at), types[dtype], ops[reduction],
                                 t->job->ranks));
  }
  if (reduction == GK_MEAN) divide(t->out, dtype, count, t->job->place.size);
}

bool op_all_reduce(op_frame *op, gk_tensor *x, gk_reduction reduction) {
  static const nccl_type types[] = {
      [GK_F32] = NCCL_F32, [GK_F64] = NCCL_F64, [GK_I32] = NCCL_I32, [GK_I64] = NCCL_I64};
  static const nccl_op ops[] = {
      [GK_SUM] = NCCL_SUM, [GK_MEAN] = NCCL_MEAN, [GK_MAX] = NCCL_MAX, [GK_MIN] = NCCL_MIN};
  transfer t;
  if (!start(&t, op, x, x)) return op_ok(op);
  int64_t count = gk_tensor_numel(x);
  if (t.way == TRANSPORT_MPI) {
    reduce_by_mpi(&t, x->dtype, count, reduction);
  } else if (count > 0) {
    op_nccl(op, t.job->nccl.AllReduce(t.in, t.out, (size_t)count, types[x->dtype], ops[reduction],
                                      t.comm, t.stream));
  }
  return finish(&t);
}

// ---- By rows ----

// Each rank's rows of a tensor, as MPI takes them.
typedef struct {
  int *count, *first;
} row_ranges;

static size_t row_bytes(const gk_tensor *t) {
  return (size_t)shape_product(t->shape, 1, t->shape.rank) * gk_dtype_size(t->dtype);
}

static row_ranges ranges_of(op_frame *op, const gk_tensor *t, const int64_t *counts) {
  const job *j = op_ok(op) ? op_job(op) : NULL;
  if (!j || !OP_REQUIRE(op, t->shape.size[0] <= INT_MAX && row_bytes(t) <= INT_MAX,
                        "shape %s has too many rows, or too many bytes in one; the most is %d",
                        SHAPE_TEXT(t->shape), INT_MAX)) {
    return (row_ranges){0};
  }
  int size = j->place.size, *table = op_host_memory(op, 2 * (size_t)size, sizeof *table);
  if (!table) return (row_ranges){0};
  row_ranges r = {table, table + size};
  for (int rank = 0, first = 0; rank < size; first += r.count[rank++]) {
    r.count[rank] = (int)counts[rank];
    r.first[rank] = first;
  }
  return r;
}

// With no `sent`, every rank gets all of this one's rows.
static void move_rows_by_mpi(const transfer *t, size_t row, const row_ranges *sent,
                             row_ranges received) {
  const job *j = t->job;
  mpi_handle type = 0;
  if (!op_mpi(t->op, j->mpi.Type_contiguous((int)row, j->mpi.byte, &type))) return;
  if (op_mpi(t->op, j->mpi.Type_commit(&type))) {
    op_mpi(t->op, sent ? j->mpi.Alltoallv(t->in, sent->count, sent->first, type, t->out,
                                          received.count, received.first, type, j->ranks)
                       : j->mpi.Allgatherv(t->in, received.count[j->place.rank], type, t->out,
                                           received.count, received.first, type, j->ranks));
  }
  j->mpi.Type_free(&type);
}

static bool is_even(const int *counts, int size) {
  for (int rank = 1; rank < size; rank++) {
    if (counts[rank] != counts[0]) return false;
  }
  return true;
}

static void move_rows_by_nccl(const transfer *t, size_t row, const row_ranges *sent,
                              row_ranges received) {
  const job *j = t->job;
  const nccl_library *nccl = &j->nccl;
  size_t own = (size_t)received.count[j->place.rank] * row;
  if (!sent && is_even(received.count, j->place.size)) {
    if (own > 0) op_nccl(t->op, nccl->AllGather(t->in, t->out, own, NCCL_U8, t->comm, t->stream));
    return;
  }
  if (!op_nccl(t->op, nccl->GroupStart())) return;
  for (int peer = 0; peer < j->place.size; peer++) {
    const char *from = sent ? t->in + (size_t)sent->first[peer] * row : t->in;
    char *to = t->out + (size_t)received.first[peer] * row;
    size_t going = sent ? (size_t)sent->count[peer] * row : own;
    size_t coming = (size_t)received.count[peer] * row;
    if (going > 0) op_nccl(t->op, nccl->Send(from, going, NCCL_U8, peer, t->comm, t->stream));
    if (coming > 0) op_nccl(t->op, nccl->Recv(to, coming, NCCL_U8, peer, t->comm, t->stream));
  }
  op_nccl(t->op, nccl->GroupEnd());
}

static bool move_rows(op_frame *op, gk_tensor *out, const gk_tensor *x, const row_ranges *sent,
                      const int64_t *counts) {
  row_ranges received = ranges_of(op, out, counts);
  transfer t;
  if (!start(&t, op, out, x)) return op_ok(op);
  size_t row = row_bytes(x);
  if (row > 0 && received.count && (!sent || sent->count)) {
    (t.way == TRANSPORT_MPI ? move_rows_by_mpi : move_rows_by_nccl)(&t, row, sent, received);
  }
  return finish(&t);
}

bool op_all_gather(op_frame *op, gk_tensor *out, const gk_tensor *x, const int64_t *received) {
  return move_rows(op, out, x, NULL, received);
}

bool op_all_to_all(op_frame *op, gk_tensor *out, const gk_tensor *x, const int64_t *sent,
                   const int64_t *received) {
  row_ranges going = ranges_of(op, x, sent);
  return move_rows(op, out, x, &going, received);
}

bool op_trade_counts(op_frame *op, const int64_t *sent, int64_t *received, int each) {
  if (!op_agree(op)) return false;
  const job *j = job_of(op->cx);
  if (j->ranks) {
    return op_mpi(op,
                  j->mpi.Alltoall(sent, each, j->mpi.i64, received, each, j->mpi.i64, j->ranks));
  }
  memcpy(received, sent, (size_t)each * sizeof *sent);
  return true;
}
