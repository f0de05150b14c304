// The kernels of groups and lists that load both operands by TMA.
#include "cuda/hopper/dense.cuh"

namespace {

using stores = drain<store_finisher<true>>;

struct carried_list_op : dense_op<FORM_NT, GATHER_NONE, stores> {
  using plan = carried_plan;

  static __device__ void prefetch_schedule(const plan &p) {
    prefetch_array(p.first_slot, p.order.count);
    prefetch_array(p.carried, p.order.count);
    prefetch_array(p.carried_maps, p.order.count);
  }

  static __device__ bool find(const plan &p, int slot, job &j) {
    schedule order = p.order;
    order.first_slot = p.first_slot;
    return find_among(order, p.carried, p.carried_maps, slot, j);
  }
};

}  // namespace

gk_status launch_carried(queue *q, const carried_plan &p) {
  return launch_pipeline<carried_list_op>(q, p);
}

gk_status launch_plain(queue *q, const dense_plan &p) {
  switch (p.order.kind.form) {
    case FORM_NT: return launch_pipeline<dense_op<FORM_NT, GATHER_NONE, stores>>(q, p);
    case FORM_NN: return launch_pipeline<dense_op<FORM_NN, GATHER_NONE, stores>>(q, p);
    default: return launch_weight_gradient<GATHER_NONE>(q, p);
  }
}
