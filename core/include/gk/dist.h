// One program on several ranks, as mpirun or srun start it. MPI moves CPU tensors, and NCCL those
// of GPUs, on the context's stream. Both are opened on first use. With no launcher, a process is
// rank 0 of 1 and needs neither.
//
// Every rank must make the same collective calls in the same order. The ranks compare their calls
// before they move anything: if those differ, or one rank's arguments are wrong, or one has left,
// the call fails on all of them.
#ifndef GK_DIST_H
#define GK_DIST_H

#include "gk/reduction.h"
#include "gk/tensor.h"

// Ranks count from 0. The local rank counts within one machine.
typedef struct {
  int rank, size, local_rank;
} gk_dist_info;

// The first call joins the job, and is collective; any other function here implies it. It starts
// MPI unless the host has. `out` may be NULL.
GK_API gk_status gk_dist_join(gk_context *cx, gk_dist_info *out);

// Waits for this rank's GPU, and until all ranks have called it. It then ends MPI if gk has started
// that. It does nothing on a context that has not joined.
GK_API gk_status gk_dist_leave(gk_context *cx);

// Ends every process of the job, this one included, with `exit_status`. It returns only if there
// is no other rank to end.
GK_API void gk_dist_abort(gk_context *cx, int exit_status);

// What moves a device's tensors: "nccl", "mpi", or "local" for a single rank. For a GPU that goes
// through MPI `why` gets the reason, and otherwise "". Collective. The strings live as long as the
// context.
GK_API gk_status gk_dist_transport(gk_context *cx, gk_device device, const char **name,
                                   const char **why);

// A rank's part of `count` things. The first count % size ranks get one more than the rest.
static inline void gk_dist_share(int64_t count, int rank, int size, int64_t *first,
                                 int64_t *length) {
  int64_t each = count / size, extra = count % size;
  *first = rank * each + (rank < extra ? rank : extra);
  *length = each + (rank < extra);
}

// Returns once every rank has called it and has finished its queued work.
GK_API gk_status gk_dist_barrier(gk_context *cx);

// Gives `x` the values that it has on rank `root`. It may be quantised.
GK_API gk_status gk_dist_broadcast(gk_context *cx, gk_tensor *x, int root);

// Replaces each tensor by its GK_SUM, GK_MEAN, GK_MAX or GK_MIN over the ranks. They are all
// floats, or all of one of f64, i32 and i64, and travel together in a few large buffers.
GK_API gk_status gk_dist_all_reduce(gk_context *cx, gk_tensor *const *tensors, int count,
                                    gk_reduction reduce);

// Joins the ranks' `x` along the first axis, whose sizes may differ. A tensor with no axes is one
// row. `received`, unless it is NULL, gets each rank's rows.
GK_API gk_status gk_dist_all_gather(gk_context *cx, const gk_tensor *x, gk_tensor **y,
                                    int64_t *received);

// Sends the next sent[r] rows of `x` to each rank r. `y` has the rows that arrive, in the order of
// their senders, and `received`, unless it is NULL, their counts.
GK_API gk_status gk_dist_all_to_all(gk_context *cx, const gk_tensor *x, const int64_t *sent,
                                    gk_tensor **y, int64_t *received);

#endif
