// Operands of two dtypes are multiplied in f32. Beside many bf16 tokens that is slow: it copies x,
// and leaves the tensor cores idle. So there the small f32 operand is split instead, into three
// bf16 terms whose sum it is (the "bf16x3" method), and the terms stand side by side in one GEMM.
#include "ops/moe/router_gemm.h"

#include "ops/elementwise/elementwise.h"
#include "ops/matmul.h"
#include "ops/reduce/reduce.h"

#define TERMS 3
#define MIN_SPLIT_TOKENS 4096  // with fewer, the split saves little more than its launches cost

gk_dtype router_gemm_dtype(const gk_tensor *x, const gk_tensor *router) {
  return router->dtype == x->dtype ? x->dtype : GK_F32;
}

static bool splits(const gk_tensor *x, const gk_tensor *router) {
  return x->dtype == GK_BF16 && router->dtype != GK_BF16 && x->shape.size[0] >= MIN_SPLIT_TOKENS;
}

static gk_tensor *reshaped(op_frame *op, const gk_tensor *t, gk_shape shape) {
  return op_view(op, t, 0, shape, NULL);
}

static const gk_tensor *transposed(op_frame *op, const gk_tensor *t) {
  if (!op_ok(op)) return NULL;
  return op_view(op, t, 0, SHAPE(t->shape.size[1], t->shape.size[0]),
                 (int64_t[]){t->stride[1], t->stride[0]});
}

// `t`, seen as [outer, inner], as bf16 [outer, TERMS, inner] with the largest term first.
static const gk_tensor *split(op_frame *op, const gk_tensor *t, int64_t outer, int64_t inner) {
  gk_shape shape = SHAPE(outer, inner);
  gk_tensor *terms = op_temporary(op, GK_BF16, SHAPE(outer, TERMS, inner));
  gk_tensor *rest = op_temporary(op, GK_F32, shape);
  const gk_tensor *from = reshaped(op, op_contiguous(op, t), shape);
  for (int i = 0; i < TERMS; i++, from = rest) {
    gk_tensor *term = op_view(op, terms, i * inner, shape, (int64_t[]){TERMS * inner, 1});
    op_copy(op, term, from);
    if (i + 1 < TERMS) OP_MAP(op, REAL_SUB, rest, {from}, {term});
  }
  return terms;
}

// op_matmul, where `out` may also be narrower than the operands. Only an f32 `out` is added to.
static void matmul_into(op_frame *op, gk_tensor *out, const gk_tensor *a, const gk_tensor *b,
                        bool add) {
  if (!op_ok(op)) return;
  bool is_narrower = out->dtype != a->dtype && out->dtype != GK_F32;
  gk_tensor *product = is_narrower ? op_temporary(op, GK_F32, out->shape) : out;
  op_matmul(op, product, a, b, add);
  if (is_narrower) op_copy(op, out, product);
}

bool op_router_logits(op_frame *op, gk_tensor *logits, const gk_tensor *x,
                      const gk_tensor *router) {
  if (!op_ok(op)) return false;
  if (!splits(x, router)) {
    gk_dtype dtype = router_gemm_dtype(x, router);
    return op_matmul(op, logits, op_as(op, x, dtype), transposed(op, op_as(op, router, dtype)),
                     false);
  }
  int64_t tokens = x->shape.size[0], experts = router->shape.size[0], width = x->shape.size[1];
  const gk_tensor *terms = split(op, router, 1, experts * width);
  gk_tensor *products = op_temporary(op, GK_F32, SHAPE(tokens, TERMS * experts));
  op_matmul(op, products, x, transposed(op, reshaped(op, terms, SHAPE(TERMS * experts, width))),
            false);
  op_sum_to(op, reshaped(op, logits, SHAPE(tokens, 1, experts)),
            reshaped(op, products, SHAPE(tokens, TERMS, experts)));
  return op_ok(op);
}

// The four products of two terms each have 16 bits, which is ample for a bf16 dx.
static void split_dx(op_frame *op, gk_tensor *dx, const gk_tensor *dlogits_terms,
                     const gk_tensor *router) {
  int64_t tokens = dx->shape.size[0], experts = router->shape.size[0], width = dx->shape.size[1];
  const gk_tensor *terms = split(op, router, 1, experts * width);
  op_matmul(
      op, reshaped(op, dx, SHAPE(1, 1, tokens, width)),
      op_view(op, dlogits_terms, 0, SHAPE(2, 2, tokens, experts),
              (int64_t[]){0, experts, TERMS * experts, 1}),
      op_view(op, terms, 0, SHAPE(2, 2, experts, width), (int64_t[]){experts * width, 0, width, 1}),
      false);
}

static void split_drouter(op_frame *op, gk_tensor *drouter, bool add,
                          const gk_tensor *dlogits_terms, const gk_tensor *x) {
  int64_t tokens = x->shape.size[0], experts = drouter->shape.size[0], width = x->shape.size[1];
  gk_tensor *products = op_temporary(op, GK_F32, SHAPE(TERMS * experts, width));
  gk_tensor *sum = add ? op_temporary(op, GK_F32, drouter->shape) : drouter;
  op_matmul(op, products,
            transposed(op, reshaped(op, dlogits_terms, SHAPE(tokens, TERMS * experts))), x, false);
  op_sum_to(op, sum, reshaped(op, products, SHAPE(TERMS, experts, width)));
  if (add) op_add(op, drouter, sum);
}

void op_router_backward(op_frame *op, gk_tensor *dx, grad_slot *drouter, const gk_tensor *dlogits,
                        const gk_tensor *x, const gk_tensor *router) {
  if (!op_ok(op) || (!dx && !drouter->tensor)) return;
  const gk_shape shape = dlogits->shape;
  const gk_tensor *terms =
      splits(x, router) ? split(op, dlogits, shape.size[0], shape.size[1]) : NULL;
  if (dx && terms && dx->dtype == GK_BF16) {
    split_dx(op, dx, terms, router);
  } else if (dx) {
    matmul_into(op, dx, dlogits, op_as(op, router, dlogits->dtype), false);
  }
  if (drouter->tensor && terms) {
    split_drouter(op, drouter->tensor, drouter->add, terms, x);
  } else if (drouter->tensor) {
    matmul_into(op, drouter->tensor, transposed(op, dlogits), op_as(op, x, dlogits->dtype),
                drouter->add);
  }
  note_added(op, drouter);
}
