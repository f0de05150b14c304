// Chooses, for each call, between the Hopper pipeline and the portable one.
#include "cuda/products.cuh"

gk_status cuda_grouped_product(queue *q, const grouped_product_args *args) {
  return hopper_takes(q, args->kind, args->product) ? hopper_grouped(q, *args)
                                                    : portable_grouped(q, *args);
}

// Products that TMA cannot load go to a second launch, so that they do not slow down the others.
gk_status cuda_product_list(queue *q, const product_list_args *args) {
  product *list = args->products;
  int32_t fast = 0;
  for (int32_t i = 0; i < args->count; i++) {
    if (!hopper_takes(q, args->kind, list[i])) continue;
    product first_slow = list[fast];
    list[fast++] = list[i];
    list[i] = first_slow;
  }
  if (fast < args->count) TRY(portable_list(q, {args->kind, list + fast, args->count - fast}));
  return fast > 0 ? hopper_list(q, {args->kind, list, fast}) : GK_OK;
}

gk_status cuda_sparse_product(queue *q, const sparse_product_args *args) {
  return hopper_takes(q, *args) ? hopper_sparse(q, *args) : portable_sparse(q, *args);
}
