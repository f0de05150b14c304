"""Compares gk.models with transformers, in f32:

    python3 tests/transformers/compare.py build/gk [FOLDER...]

First come seeded tiny checkpoints of every architecture, with varied sizes and options: the logits,
the greedy tokens, the logits after an SGD step, and the logits of the folder that gk then saves.
Each FOLDER is a real model, whose logits must agree within 1e-3, and its greedy text exactly.
transformers writes what it computes into a file, and replay.lua checks gk against that.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from configs import ARCHITECTURES, random_config
from safetensors.torch import save_file

REPLAY = Path(__file__).with_name("replay.lua")
RATE = 0.02
TINY_TOLERANCE, REAL_TOLERANCE = 1e-4, 1e-3
PROMPT = "Why is the sky blue? Answer in one sentence."

Tensors = dict[str, torch.Tensor]


def load(folder: Path) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    faults = {kind: names for kind, names in report.items() if names}
    if faults:
        sys.exit(f"transformers does not take {folder} as it is: {faults}")
    return model


def write_tiny(folder: Path, config: dict[str, Any], rng: random.Random) -> None:
    """Every tensor is random. config.json stays as it was drawn, with its gaps and old names."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    settings = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name else 0, 0.2)
    model.to(rng.choice([torch.float32, torch.bfloat16, torch.float16])).save_pretrained(
        folder, save_original_format=rng.random() < 0.6, max_shard_size=rng.choice([20_000, 10**9])
    )
    (folder / "config.json").write_text(json.dumps(config))


def record_tiny(folder: Path, vocabulary: int) -> Tensors:
    model = load(folder)
    ids = torch.randint(vocabulary, (2, 21))
    ids[:, 3:6] = torch.tensor([0, 1, vocabulary - 1])  # any of them may be the pad token
    longer = ids
    with torch.no_grad():
        for _ in range(5):
            chosen = model(longer, use_cache=False).logits[:, -1:].argmax(-1)
            longer = torch.cat([longer, chosen], 1)
    result = model(ids, labels=ids, use_cache=False)
    result.loss.backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return {
        "ids": ids,
        "logits": result.logits,
        "greedy": longer[:, ids.shape[1] :],
        "loss": result.loss,
        "logits_after_step": model(ids, use_cache=False).logits,
    }


@torch.no_grad()
def record_real(folder: Path) -> Tensors:
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    turn = [{"role": "user", "content": PROMPT}]
    text = PROMPT
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    plain = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 24}
    greedy = model.generate(ids, attention_mask=torch.ones_like(ids), **plain)[:, ids.shape[1] :]
    print(f"{folder.name}: {tokenizer.decode(greedy[0])!r}", flush=True)
    return {"ids": ids, "logits": model(ids).logits, "greedy": greedy}


def case(folder: Path, want: Tensors, path: Path, tolerance: float) -> dict[str, Any]:
    save_file({name: tensor.detach().contiguous() for name, tensor in want.items()}, path)
    return {"folder": str(folder), "want": str(path), "tolerance": tolerance, "rate": RATE}


@torch.no_grad()
def reloads(saved: Path, want: Tensors) -> bool:
    logits = load(saved)(want["ids"], use_cache=False).logits
    error = (logits - want["logits_after_step"]).abs().max().item()
    if not error < 10 * TINY_TOLERANCE:
        print(f"FAIL {saved.name}: in transformers, the logits are off by {error:.3g}")
    return bool(error < 10 * TINY_TOLERANCE)


def main(scratch: Path) -> bool:
    parser = argparse.ArgumentParser(description="Compares gk.models with transformers.")
    parser.add_argument("gk", help="the gk program")
    parser.add_argument("folders", nargs="*", type=Path, help="real models")
    parser.add_argument("--seeds", type=int, default=8, help="checkpoints of each architecture")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    cases, saved = [], {}
    for architecture in ARCHITECTURES:
        for seed in range(arguments.seeds):
            folder = scratch / f"{architecture}-{seed}"
            rng = random.Random(folder.name)
            torch.manual_seed(seed)
            config = random_config(architecture, rng)
            write_tiny(folder, config, rng)
            want = record_tiny(folder, config["vocab_size"])
            cases.append(case(folder, want, folder / "want", TINY_TOLERANCE))
            cases[-1]["saved"] = f"{folder}-saved"
            saved[Path(cases[-1]["saved"])] = want
    for i, folder in enumerate(arguments.folders):
        cases.append(case(folder, record_real(folder), scratch / f"want-{i}", REAL_TOLERANCE))

    (scratch / "cases.json").write_text(json.dumps(cases))
    if subprocess.run([arguments.gk, REPLAY, scratch / "cases.json"], check=False).returncode:
        return False
    passed = sum(reloads(folder, want) for folder, want in saved.items())
    print(f"transformers reloads {passed} of the {len(saved)} folders that gk saved")
    return passed == len(saved)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not main(Path(temporary)))
