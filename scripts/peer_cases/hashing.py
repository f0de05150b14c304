"""The peer of gather_lse, which stores the scores."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from peer_cases.timing import Bench


def random_sets(labels: int, count: int) -> Tensor:
    """Masks of i64 [count, 2]. Each set has three draws, which may repeat."""
    draws = torch.randint(labels, (3, count, 1), device="cuda")
    masks = (draws // 64 == torch.arange(2, device="cuda")).long() << (draws % 64)
    return masks[0] | masks[1] | masks[2]


def gather_lse_case(
    bench: Bench,
    rows: int,
    count: int,
    bits: int,
    suffix: str = "",
    labels: int = 1024,
    sets: bool = False,
) -> None:
    x = torch.rand(rows, bits, 2, device="cuda", requires_grad=True)
    dy = torch.rand(rows, device="cuda")
    codes = torch.randint(1 << bits, (count,), device="cuda")
    code_labels = (
        random_sets(labels, count) if sets else torch.randint(labels, (count,), device="cuda")
    )
    x_labels = code_labels[:rows].clone()

    def loss(x: Tensor) -> Tensor:
        states = ((codes[:, None] >> torch.arange(bits, device="cuda")) & 1).float()
        scores = x[..., 0].sum(1, keepdim=True) + (x[..., 1] - x[..., 0]) @ states.T
        own = x_labels[:, None]
        same = (own & code_labels).any(2) if sets else own == code_labels
        negatives = scores.masked_fill(same, -torch.inf).logsumexp(1)
        positives = (-scores).masked_fill(~same, -torch.inf).logsumexp(1)
        return softplus(negatives + positives - same.sum(1).log())

    torch.compiler.reset()
    compiled = torch.compile(loss, dynamic=False)
    case = f"gather_lse/{rows}x{count}x{bits}{suffix}/fwd+bwd"
    bench.time(case, "torch.compile", lambda: torch.autograd.grad(compiled(x), x, dy))


def gather_lse(bench: Bench) -> None:
    for sizes in ((1000, 20000, 31), (2048, 2048, 12), (8192, 65536, 16), (8192, 262144, 31)):
        gather_lse_case(bench, *sizes)
        torch.cuda.empty_cache()
    gather_lse_case(bench, 8192, 65536, 16, "-labels10", labels=10)
    gather_lse_case(bench, 8192, 65536, 16, "-sets80", labels=80, sets=True)
