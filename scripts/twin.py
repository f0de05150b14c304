"""The transformer of scripts/bench/transformer.lua and its training step, in PyTorch.

As there, the parameters, their gradients and AdamW are f32, and the activations bf16. The
parameters have the same names and shapes. scripts/peers.py times the step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import cross_entropy, embedding, linear, rms_norm, silu

Parameters = dict[str, Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # each [batch, length, heads, head size]


@dataclass(frozen=True)
class Config:
    batch: int = 4
    length: int = 8192
    window: int = 1024
    vocabulary: int = 32768
    width: int = 1024
    blocks: int = 8
    heads: int = 8
    kv_heads: int = 4
    head_size: int = 128
    experts: int = 32
    hidden: int = 512
    top_k: int = 8
    balance: float = 0.01
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"


# ---- Attention on a window ----


def flash_window(c: Config) -> Attend:
    """PyTorch's FlashAttention kernel, the one fused window that needs no compiler."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward.default(
            *(q, k, v, None, None, c.length, c.length, 0.0, True, False),
            window_size_left=c.window - 1,
            window_size_right=0,
        )[0]

    return attend


def flex_window(c: Config) -> Attend:
    """FlexAttention, which is fused only under torch.compile."""
    window = c.window

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window)

    mask = create_block_mask(sees, None, None, c.length, c.length, device=c.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)

    return attend


# ---- The layers ----


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight.to(x.dtype), 1e-5)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def attention(
    c: Config, attend: Attend, p: Parameters, x: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    fused = linear(x, p["attention.qkv.weight"].to(x.dtype)).unflatten(-1, (-1, c.head_size))
    q, k, v = fused.split([c.heads, c.kv_heads, c.kv_heads], 2)
    mixed = attend(rotary(q, cos, sin), rotary(k, cos, sin), v)
    return linear(mixed.flatten(2), p["attention.out.weight"].to(x.dtype))


def experts(c: Config, p: Parameters, x: Tensor) -> tuple[Tensor, Tensor]:
    """The result for x of shape [tokens, width], and the balance loss."""
    router, up, down = (p[f"experts.{name}"].to(x.dtype) for name in ("router", "up", "down"))
    logits = linear(x, router).float()
    chosen, ids = logits.topk(c.top_k)
    sorted_ids, order = ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(sorted_ids, torch.arange(c.experts + 1, device=x.device))
    ends = bounds[1:].int()
    gate, value = torch._grouped_mm(x[order // c.top_k], up.mT, offs=ends).chunk(2, -1)
    rows = torch._grouped_mm(silu(gate) * value, down.mT, offs=ends)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    weights = chosen.softmax(-1).to(x.dtype)
    y = (rows[inverse].view(-1, c.top_k, c.width) * weights[..., None]).sum(1)
    shares = (bounds[1:] - bounds[:-1]) / len(order)
    return y, c.experts * (shares * logits.softmax(-1).mean(0)).sum()


def block(
    c: Config, attend: Attend, p: Parameters, x: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    x = x + attention(c, attend, p, norm(x, p["attention_norm.weight"]), cos, sin)
    update, balance = experts(c, p, norm(x, p["experts_norm.weight"]).flatten(0, 1))
    return x + update.view_as(x), balance


def head_loss(p: Parameters, x: Tensor, targets: Tensor) -> Tensor:
    logits = linear(norm(x, p["norm.weight"]), p["head.weight"].to(x.dtype))
    return cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


# ---- The model and its step ----


def first_values(c: Config, shapes: dict[str, tuple[int, ...]]) -> Parameters:
    def first(name: str, shape: tuple[int, ...]) -> Tensor:
        value, bound = torch.ones(shape, device=c.device), shape[-1] ** -0.5
        if name == "embed.weight":
            return value.normal_()
        return value.uniform_(-bound, bound) if len(shape) > 1 else value

    return {name: first(name, shape).requires_grad_() for name, shape in shapes.items()}


class Trainer:
    """The model, its optimiser and one batch of random tokens."""

    def __init__(self, c: Config) -> None:
        self.config = c
        table, vector = (c.vocabulary, c.width), (c.width,)
        self.ends = first_values(
            c, {"embed.weight": table, "norm.weight": vector, "head.weight": table}
        )
        shapes: dict[str, tuple[int, ...]] = {
            "attention_norm.weight": vector,
            "attention.qkv.weight": ((c.heads + 2 * c.kv_heads) * c.head_size, c.width),
            "attention.out.weight": (c.width, c.heads * c.head_size),
            "experts_norm.weight": vector,
            "experts.router": (c.experts, c.width),
            "experts.up": (c.experts, 2 * c.hidden, c.width),
            "experts.down": (c.experts, c.width, c.hidden),
        }
        self.blocks = [first_values(c, shapes) for _ in range(c.blocks)]
        self.parameters = [value for part in (self.ends, *self.blocks) for value in part.values()]
        groups = [
            {"params": [value for value in self.parameters if value.ndim > 1], "weight_decay": 0.1},
            {"params": [value for value in self.parameters if value.ndim == 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-6, betas=(0.9, 0.95), fused=True)
        self.inputs, self.targets = torch.randint(
            c.vocabulary, (2, c.batch, c.length), device=c.device
        )
        rates = 10000 ** (-torch.arange(0, c.head_size, 2).double() / c.head_size)
        angles = torch.arange(c.length)[:, None, None] * rates
        self.cos, self.sin = angles.cos().to(c.device, c.dtype), angles.sin().to(c.device, c.dtype)

    def parameter_count(self) -> int:
        return sum(value.numel() for value in self.parameters)

    def step(
        self, run_block: Callable[..., tuple[Tensor, Tensor]], run_head: Callable[..., Tensor]
    ) -> Tensor:
        x = embedding(self.inputs, self.ends["embed.weight"]).to(self.config.dtype)
        balances = []
        for parameters in self.blocks:
            x, balance = run_block(parameters, x, self.cos, self.sin)
            balances.append(balance)
        loss = run_head(self.ends, x, self.targets)
        self.optimizer.zero_grad()
        (loss + self.config.balance * torch.stack(balances).sum()).backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        return loss.detach()

    def eager_step(self) -> Callable[[], Tensor]:
        return partial(self.step, partial(block, self.config, flash_window(self.config)), head_loss)

    def compiled_step(self) -> Callable[[], Tensor]:
        """One compiled block serves them all, which keeps the compiler's time short."""
        compiled = partial(torch.compile, dynamic=False)
        run_block = partial(compiled(block), self.config, flex_window(self.config))
        return partial(self.step, run_block, compiled(head_loss))
