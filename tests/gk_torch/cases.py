"""The cases for every way of calling: gk's function, plain PyTorch's, and their inputs."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import gk_torch
import torch
import torch.nn.functional as F
from gk_torch import sparse


class Case(NamedTuple):
    ours: Callable
    plain: Callable
    inputs: tuple  # a shape for a random float tensor, or an integer tensor
    is_cast: bool = True  # by autocast


CASES = {}


def make_inputs(case, device, dtype=torch.float32):
    """Matrices are scaled so that products stay near 1."""
    return [
        given.to(device)
        if isinstance(given, torch.Tensor)
        else (torch.randn(given, device=device) / (math.sqrt(given[-1]) if i else 1))
        .to(dtype)
        .requires_grad_()
        for i, given in enumerate(case.inputs)
    ]


def results_and_gradients(function, inputs):
    y = function(*inputs)
    ys = list(y) if isinstance(y, (list, tuple)) else [y]
    dys = [(torch.arange(t.numel(), device=t.device) % 7 / 4 - 0.5).view(t.shape).to(t) for t in ys]
    return [*ys, *torch.autograd.grad(ys, [t for t in inputs if t.requires_grad], dys)]


def in_double(inputs):
    return [
        t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for t in inputs
    ]


def assert_near(got, wanted, dtype=torch.float32):
    """Within a few roundings, relative to each tensor's norm."""
    bound = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[dtype]
    for i, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        assert ours.shape == theirs.shape, f"tensor {i}"
        assert (ours.double() - theirs).norm() <= bound * theirs.norm(), f"tensor {i}"


def integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


# ---- Grouped GEMM ----

SIZES = [40, 0, 3, 21]
ROW_GROUPS = torch.repeat_interleave(torch.tensor(SIZES))


def each_row(x, matrices):
    return torch.einsum("...k,...nk->...n", x, matrices)


CASES["gmm"] = Case(
    gk_torch.gmm,
    lambda a, b, sizes: each_row(a, b[ROW_GROUPS].mT),
    ((64, 32), (4, 32, 24), torch.tensor(SIZES)),
)
CASES["gmm with options"] = Case(
    lambda a, b, bias: gk_torch.gmm(a, b, SIZES, trans_b=True, bias=bias, act="silu"),
    lambda a, b, bias: F.silu(each_row(a, b[ROW_GROUPS]) + bias[ROW_GROUPS]),
    ((64, 32), (4, 24, 32), (4, 24)),
)
CASES["gmm of views"] = Case(
    lambda a, b, sizes: gk_torch.gmm(a[:, 8:], b.mT, sizes),
    lambda a, b, sizes: each_row(a[:, 8:], b[ROW_GROUPS]),
    ((64, 40), (4, 24, 32), torch.tensor(SIZES, dtype=torch.int32)),
)


def grouped_layer(x, ids, weight):
    rows, info = gk_torch.group(x, ids, 5)
    return gk_torch.ungroup(gk_torch.gmm(rows, weight, info.batch_sizes, True), info)


CASES["group and ungroup"] = Case(
    grouped_layer,
    lambda x, ids, weight: each_row(x, weight[ids]),
    ((3, 11, 16), integers(4, 3, 11), (5, 8, 16)),
)
CASES["group_gemm"] = Case(
    lambda a, b, bias, c, d: gk_torch.group_gemm([(a, b, bias), (c, d)]),
    lambda a, b, bias, c, d: [F.linear(a, b, bias), F.linear(c, d)],
    ((5, 16), (24, 16), (24,), (24, 16), (5, 16)),
)
CASES["group_gemm side by side"] = Case(
    lambda a, b, c: gk_torch.group_gemm([(a, b, None), (a, c)], concat=True),
    lambda a, b, c: F.linear(a, torch.cat([b, c])),
    ((5, 16), (24, 16), (8, 16)),
)

# ---- Expert layers ----


def plain_experts(x, ids, weights, up, down, up_bias=None, down_bias=None):
    h = each_row(x.unsqueeze(-2), up[ids]) + (0 if up_bias is None else up_bias[ids])
    gate, value = h.chunk(2, -1)
    y = each_row(F.silu(gate) * value, down[ids]) + (0 if down_bias is None else down_bias[ids])
    return (y * weights.unsqueeze(-1)).sum(-2)


def plain_moe(x, router, up, down):
    logits, ids = (x @ router.T).topk(2)
    return plain_experts(x, ids, logits.softmax(-1), up, down)


# The two biases have one shape, so that only their names tell their gradients apart.
CASES["experts"] = Case(
    lambda *given: gk_torch.experts(*given[:5], up_bias=given[5], down_bias=given[6]),
    plain_experts,
    ((20, 32), integers(6, 20, 2), (20, 2), (6, 32, 32), (6, 32, 16), (6, 32), (6, 32)),
)
CASES["moe"] = Case(
    lambda *given: gk_torch.moe(*given, top_k=2),
    plain_moe,
    ((2, 9, 32), (6, 32), (6, 48, 32), (6, 32, 24)),
)

# ---- Attention and block-sparse ops ----

WINDOW = gk_torch.layout("gk.layout.window{rows = ..., block = 16, left = 20, right = 0}", 48)
MASK = torch.ones(48, 48, dtype=torch.bool).tril().triu(-20)


def plain_attention(q, k, v, mask=MASK, scale=None):
    mask = None if mask is None else mask.to(q.device)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)


def tokens_first(function):
    return lambda *given: function(*[t.transpose(1, 2) for t in given])


CASES["attention"] = Case(
    lambda q, k, v: gk_torch.attention(q, k, v, WINDOW),
    plain_attention,
    ((2, 4, 48, 32), (2, 2, 48, 32), (2, 2, 48, 16)),
)
CASES["attention with the tokens first"] = Case(
    tokens_first(lambda q, k, v: gk_torch.attention(q, k, v, scale=0.5)),
    tokens_first(functools.partial(plain_attention, mask=None, scale=0.5)),
    ((2, 20, 2, 32), (2, 33, 2, 32), (2, 33, 2, 32)),
)


def attention_in_steps(q, k, v):
    scores = sparse.matmul(q, k, WINDOW, trans_b=True)
    return sparse.matmul(sparse.softmax(scores, scale=0.25), v)


def sparse_product(a, b):
    product = sparse.matmul(sparse.from_dense(a, WINDOW), sparse.from_dense(b, WINDOW))
    return sparse.to_dense(product)


CASES["sparse products and softmax"] = Case(
    attention_in_steps,
    functools.partial(plain_attention, scale=0.25),
    ((3, 48, 32), (3, 48, 32), (3, 48, 16)),
)
CASES["sparse times sparse"] = Case(
    sparse_product,
    lambda a, b: (a * MASK.to(a)) @ (b * MASK.to(b)),
    ((2, 48, 48), (2, 48, 48)),
)

# ---- GroupNorm and the hashing loss ----

CASES["group_norm"] = Case(
    lambda x, weight, bias: gk_torch.group_norm(x, 4, weight, bias),
    lambda x, weight, bias: F.group_norm(x, 4, weight, bias),
    ((2, 16, 5, 3), (16,), (16,)),
    is_cast=False,
)
CASES["group_norm channels-last"] = Case(
    lambda x, bias: gk_torch.group_norm(x.permute(0, 3, 1, 2), 2, None, bias, 1e-3, "silu"),
    lambda x, bias: F.silu(
        F.group_norm(x.permute(0, 3, 1, 2).contiguous(), 2, eps=1e-3) + bias[:, None, None]
    ),
    ((2, 5, 3, 16), (16,)),
    is_cast=False,
)


def plain_gather_lse(x, codes, a, b):
    bits = F.one_hot(codes[:, None] >> torch.arange(x.shape[1], device=x.device) & 1, 2)
    z, same = 0.5 * torch.einsum("xkb,ykb->xy", x, bits.to(x)), a[:, None] == b
    negatives, positives = z.masked_fill(same, -math.inf), (-z).masked_fill(~same, -math.inf)
    return F.softplus(negatives.logsumexp(1) + positives.logsumexp(1) - same.sum(1).to(x).log())


CASES["gather_lse"] = Case(
    lambda *given: gk_torch.gather_lse(*given, 0.5),
    plain_gather_lse,
    ((9, 12, 2), integers(4096, 30), integers(3, 9), torch.arange(30) % 3),
    is_cast=False,
)

# ---- Ops of Lua's ----

SQUARES = gk_torch.Op(
    """gk.op({
      forward = function(x, n, options)
        local square = x * x
        return { square * options.gain, square:sum(2) * n }, { x, square, options.gain, n }
      end,
      backward = function(ctx, dy)
        local x, square, gain, n = table.unpack(ctx)
        return 2 * x * (dy[1] * gain + dy[2]:unsqueeze(2) * n), (dy[1] * square):sum(1)
      end,
    })"""
)
CASES["a user's op"] = Case(
    lambda x, gain: SQUARES(x, 3, gain=gain),
    lambda x, gain: [x * x * gain, (x * x).sum(1) * 3],
    ((5, 8), (8,)),
    is_cast=False,
)

MATMUL, CAT, SOFTMAX = gk_torch.Op("gk.matmul"), gk_torch.Op("gk.cat"), gk_torch.Op("gk.softmax")
CASES["built-in ops"] = Case(
    lambda a, b, bias, c: SOFTMAX(CAT([MATMUL(a, b, bias=bias), c], 2), -1),
    lambda a, b, bias, c: torch.cat([a @ b + bias, c], 1).softmax(-1),
    ((5, 8), (8, 16), (16,), (5, 16)),
    is_cast=False,
)
