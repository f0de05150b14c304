"""The peers of whole models: scripts/twin.py, and transformers."""

import importlib
import importlib.util
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import twin
from torch.nn.attention import SDPBackend, sdpa_kernel

from peer_cases.timing import LONG_LEAD_CYCLES, Bench

TRANSFORMER = "transformer/window1024/step"


def transformer_peers(bench: Bench) -> Iterator[str]:
    """Yields the name of each peer once it has been timed."""
    trainer = twin.Trainer(twin.Config())
    print(f"transformer: {trainer.parameter_count()} parameters", flush=True)
    steps = {"torch eager": trainer.eager_step, "torch.compile": trainer.compiled_step}
    for peer, make_step in steps.items():
        if bench.time(TRANSFORMER, peer, make_step(), LONG_LEAD_CYCLES):
            yield peer
        torch.cuda.empty_cache()


def transformer(bench: Bench) -> None:
    list(transformer_peers(bench))


MODEL_LENGTH = 2048


def random_model(name: str) -> Any:
    transformers = importlib.import_module("transformers")
    fields = json.loads((Path(__file__).parents[1] / "bench/models.json").read_text())[name]
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**fields)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def model_prefill(bench: Bench, name: str) -> None:
    decoder = random_model(name).eval()
    ids = torch.randint(decoder.config.vocab_size, (1, MODEL_LENGTH), device="cuda")
    with torch.no_grad():
        work = partial(decoder, ids, use_cache=False, logits_to_keep=1)
        bench.time(f"model/{name}-prefill", "transformers", work, lead=0)


def model_training(bench: Bench, name: str) -> None:
    """All in bf16. That is less work than gk's f32 gradients, masters and moments."""
    decoder = random_model(name)
    optimizer = torch.optim.AdamW(decoder.parameters(), lr=1e-7, fused=True)
    ids = torch.randint(decoder.config.vocab_size, (4, MODEL_LENGTH), device="cuda")

    def step() -> None:
        decoder(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    bench.time(f"model/{name}-train", "transformers", step, lead=0)


def model(bench: Bench) -> None:
    model_prefill(bench, "qwen3-30b-a3b")
    torch.cuda.empty_cache()
    model_training(bench, "granite-1b-a400m")


def decode_case(bench: Bench, case: str, decoder: Any, batch: int) -> None:
    """Each sample adds one greedy token to the cache. The model is not compiled."""
    ids = torch.randint(decoder.config.vocab_size, (batch, MODEL_LENGTH), device="cuda")
    cache = decoder(ids, use_cache=True, logits_to_keep=1).past_key_values
    latest = ids[:, -1:].clone()

    def step() -> None:
        latest.copy_(decoder(latest, past_key_values=cache).logits.argmax(-1))

    bench.time(case, "transformers, eager", step, lead=0)


def model_decode(bench: Bench) -> None:
    for name, batches in (("qwen3-30b-a3b", (1, 8)), ("granite-1b-a400m", (1,))):
        decoder = random_model(name).eval()
        # cuDNN would plan anew for each length, which slows every step.
        with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for batch in batches:
                decode_case(bench, f"model_decode/{name}-b{batch}", decoder, batch)
        del decoder
        torch.cuda.empty_cache()
