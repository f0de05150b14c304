"""How a peer is timed, which is as in scripts/bench.lua."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch._functorch.config
from torch import Tensor

Work = Callable[[], object]

WARM_UPS, SLOW_SAMPLES = 3, 3
LEAD_CYCLES = 3_000_000  # about 1.7 ms, as in bench.lua
LONG_LEAD_CYCLES = 10_000_000  # for peers that launch many kernels


class Bench:
    """Times peers, and prints and collects the results."""

    def __init__(self, times: dict[str, dict[str, float]], samples: int) -> None:
        self.times = times
        self.samples = samples
        self.cache_filler = torch.ones(64 << 20, device="cuda")
        # A compiled backward pass that overwrites what was saved for it could run only once.
        torch._functorch.config.donated_buffer = False

    def sample(self, work: Work, lead: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.cache_filler.sum()
        if lead:
            torch.cuda._sleep(lead)
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def time(
        self, case: str, peer: str, work: Work, lead: int = LEAD_CYCLES, slow: bool = False
    ) -> bool:
        """Returns False if the peer cannot run the case, which does not stop the others."""
        samples = min(self.samples, SLOW_SAMPLES) if slow else self.samples
        try:
            for _ in range(1 if slow else WARM_UPS):
                work()
            micros = statistics.median(self.sample(work, lead) for _ in range(samples))
        except Exception as error:
            print(f"{case:44}{peer:22}failed: {error!r:.120}", flush=True)
            return False
        self.times.setdefault(case, {})[peer] = round(micros, 1)
        print(f"{case:44}{peer:22}{micros:10.1f} us", flush=True)
        return True

    def time_both(
        self,
        name: str,
        peer: str,
        forward: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        lead: int = LEAD_CYCLES,
    ) -> None:
        """Times name/fwd as in training, and name/bwd with a gradient for every input."""
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        if not self.time(f"{name}/fwd", peer, partial(forward, *leaves), lead):
            return
        y = forward(*leaves)
        backward = partial(torch.autograd.grad, y, leaves, torch.randn_like(y), retain_graph=True)
        self.time(f"{name}/bwd", peer, backward, lead)

    def time_copy(self, case: str, moved_bytes: int) -> None:
        """The limit of a case that memory bounds: a kernel that reads and writes as many bytes."""
        source = torch.randn(moved_bytes // 8, device="cuda")
        self.time(case, "limit: copy", partial(torch.neg, source, out=torch.empty_like(source)))


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")
