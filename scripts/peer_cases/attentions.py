"""The peers of attention: PyTorch's fused back ends, and FlexAttention."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from peer_cases.timing import Bench, randn


def attention_rules(blocks: int, block: int) -> dict[str, Callable[..., Tensor]]:
    """Each says whether a query sees a key, as FlexAttention asks it."""
    col = torch.arange(blocks, device="cuda")
    row = col[:, None]
    grid = ((row - col).abs() < 2) | (row * col == 0)
    for step in range(1, 4):
        grid |= (row * (10 * step + 7) + 5 * step) % blocks == col
    return {
        "causal": lambda _batch, _head, query, key: query >= key,
        "window1024": lambda _batch, _head, query, key: (query >= key) & (query - key < 1024),
        "bigbird": lambda _batch, _head, query, key: grid[query // block, key // block],
    }


SDPA_PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa(peer: str, causal: bool, *inputs: Tensor) -> Tensor:
    """The inputs are q, k, v and perhaps a dense bias."""
    q, k, v, *bias = inputs
    mask = bias[0] if bias else None
    with sdpa_kernel(SDPA_PEERS[peer]):
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def attention(bench: Bench) -> None:
    length, block = 8192, 128
    for dim in (128, 64):
        inputs = [randn(2, 16, length, dim) for _ in "qkv"]
        bench.time_both(f"attention/causal-d{dim}", "cuDNN", partial(sdpa, "cuDNN", True), inputs)
        for pattern, rule in attention_rules(length // block, block).items():
            mask = create_block_mask(rule, None, None, length, length, "cuda", BLOCK_SIZE=block)
            torch.compiler.reset()
            flex = partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)
            bench.time_both(f"attention/{pattern}-d{dim}", "flex_attention", flex, inputs)


def attention_with_options(bench: Bench, length: int) -> None:
    causal = attention_rules(length // 128, 128)["causal"]
    mask = create_block_mask(causal, None, None, length, length, "cuda")

    def capped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, lambda s, *_: 50 * torch.tanh(s / 50), mask)

    def biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return flex_attention(q, k, v, lambda s, _batch, h, i, j: s + bias[h, i, j], mask)

    torch.compiler.reset()
    inputs = [randn(2, 16, length, 128) for _ in "qkv"]
    flex = torch.compile(capped, dynamic=False)
    bench.time_both("attention_shapes/softcap-d128", "flex_attention", flex, inputs)

    name = "attention_shapes/bias-d64"
    inputs = [*(randn(2, 16, length, 64) for _ in "qkv"), randn(16, length, length)]
    bench.time_both(name, "flex_attention", torch.compile(biased, dynamic=False), inputs)
    bench.time_both(name, "memory-efficient", partial(sdpa, "memory-efficient", True), inputs)


def attention_shapes(bench: Bench) -> None:
    length = 4096
    for name, (heads, kv_heads, dim, value_dim) in {
        "causal-gqa-d128": (32, 4, 128, 128),
        "full-d64": (16, 16, 64, 64),
        "causal-d96": (16, 16, 96, 96),
        "causal-d192-v128": (16, 16, 192, 128),
        "causal-d256": (8, 8, 256, 256),
        "full-d40": (8, 8, 40, 40),
    }.items():
        sizes = (heads, dim), (kv_heads, dim), (kv_heads, value_dim)
        inputs = [randn(2, count, length, size) for count, size in sizes]
        for peer in ["cuDNN", "FlashAttention-2"] if dim == value_dim else ["cuDNN"]:
            forward = partial(sdpa, peer, name.startswith("causal"))
            bench.time_both(f"attention_shapes/{name}", peer, forward, inputs)
    attention_with_options(bench, length)


def attention_decode(bench: Bench) -> None:
    """The peers' keys lie in one piece, not in pages."""
    for batch, length in itertools.product((1, 8, 64), (4096, 32768)):
        case = f"attention_decode/{batch}x{length}/fwd"
        q, k, v = randn(batch, 32, 1, 128), *(randn(batch, 4, length, 128) for _ in "kv")
        for peer in ("cuDNN", "FlashAttention-2"):
            bench.time(case, peer, partial(sdpa, peer, False, q, k, v))


def top_blocks(scores: Tensor, count: int, block: int) -> BlockMask:
    """The `count` best blocks of each row, as full blocks: those need no mask_mod."""
    indices = torch.zeros_like(scores, dtype=torch.int32)  # its width gives the number of keys
    indices[..., :count] = scores.topk(count).indices
    none = indices.new_zeros(scores.shape[:-1])
    return BlockMask.from_kv_blocks(
        none, torch.zeros_like(indices), none + count, indices, BLOCK_SIZE=block
    )


def attention_dynamic_case(bench: Bench, block: int) -> None:
    heads, length, keys = 16, 32768, 2048
    inputs = [randn(1, heads, length, 128).requires_grad_() for _ in "qkv"]
    dy = torch.randn_like(inputs[0])
    scores = torch.rand(1, heads, length // block, length // block, device="cuda")
    choose = partial(top_blocks, scores, keys // block, block)
    torch.compiler.reset()
    # FlexAttention's tiles must divide the mask's blocks, and only autotuning offers some that do.
    mode = "max-autotune-no-cudagraphs" if block < 128 else None
    flex = torch.compile(flex_attention, dynamic=False, mode=mode)

    def both_passes(mask: BlockMask) -> None:
        torch.autograd.grad(flex(*inputs, block_mask=mask), inputs, dy)

    name = f"attention_dynamic/{length}-b{block}"
    bench.time(f"{name}/fresh", "flex_attention", lambda: both_passes(choose()), lead=0)
    bench.time(f"{name}/kept", "flex_attention", partial(both_passes, choose()), lead=0)


def attention_dynamic(bench: Bench) -> None:
    for block in (128, 64):
        attention_dynamic_case(bench, block)
