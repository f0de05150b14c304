"""Times the cases of scripts/bench.lua in PyTorch, on a CUDA GPU, by the same method.

Before each sample a 256 MiB buffer is read, which empties L2, and the GPU then idles while the
host queues the work, so that launch overhead is hidden. The median is reported. In
attention_dynamic, model and model_decode the GPU does not idle first, so the host's time counts.

OUT.json gets {case: {peer: microseconds}}, and keeps the times that are not measured again. A peer
whose name starts with "limit" is a yardstick that does not do the case's work. blksprs and apex's
GroupNorm are timed if they are installed. The families of models need transformers.
"""

import argparse
import importlib
import importlib.util
import json
from pathlib import Path

import torch
from peer_cases import attentions, block_sparse, dense_ops, experts, gemm, hashing, models
from peer_cases.timing import Bench

FAMILIES = {
    f.__name__: f
    for f in (
        attentions.attention,
        attentions.attention_decode,
        attentions.attention_dynamic,
        attentions.attention_shapes,
        dense_ops.dense,
        hashing.gather_lse,
        gemm.gmm,
        gemm.gmm_f32,
        gemm.group_gemm,
        dense_ops.group_norm,
        models.model,
        models.model_decode,
        experts.moe,
        experts.moe_decode,
        block_sparse.sparse,
        block_sparse.sparse_linear,
        block_sparse.sparse_matmul,
        block_sparse.sparse_softmax,
        models.transformer,
    )
}


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = ", ".join(FAMILIES)
    parser.add_argument("out", metavar="OUT.json", type=Path)
    parser.add_argument("families", metavar="FAMILY", nargs="*", help=f"{known} (default: all)")
    parser.add_argument("--samples", metavar="N", type=int, default=21, help="default: 21")
    arguments = parser.parse_args()
    for family in arguments.families:
        if family not in FAMILIES:
            parser.error(f"unknown family {family!r}; there are {known}")
    if arguments.samples < 1:
        parser.error(f"--samples must be positive, got {arguments.samples}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    return arguments


def main() -> None:
    arguments = read_arguments()
    out = arguments.out
    bench = Bench(json.loads(out.read_text()) if out.exists() else {}, arguments.samples)

    def save() -> None:
        out.write_text(json.dumps(bench.times, indent=1) + "\n")

    save()  # so that a place that cannot be written is found before the work
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    if not block_sparse.blksprs_ops():
        print("blksprs is not installed, so it is left out")
    if not importlib.util.find_spec("group_norm_cuda"):
        print("apex's GroupNorm is not installed, so it is left out")
    torch.manual_seed(0)
    for family in arguments.families or FAMILIES:
        FAMILIES[family](bench)
        save()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
