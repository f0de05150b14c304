"""Checks generate.lua, evaluate.lua and finetune.lua against transformers, on the CPU in f32:

    python3 tests/transformers/scripts.py build/gk scripts FOLDER...

Every model must give transformers' greedy text, alone and in a conversation. The first, which
should be small, must also give its perplexity, and after fine-tuning load there with the same loss.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

TEXT = (
    "The lighthouse stood on a ledge of granite, 3 miles from the harbour of Ålesund. Its keeper "
    "lit the lamp at dusk, wrote the weather in a book, and slept until the gulls woke him. In "
    "winter the boat came only twice a month, with oil, flour and letters. The keeper read each "
    "letter twice, and then he lit the lamp again.\n"
)
QUESTIONS = ("Name a planet.", "And its größte moon?")
TRAIN = [{"text": sentence} for sentence in TEXT.split(". ")]
HELD_OUT: list[dict[str, Any]] = [
    {"text": "The keeper lit the lamp."},
    {"prompt": "The boat came with", "completion": " oil and letters."},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Who lit the lamp?"},
            {"role": "assistant", "content": "The keeper."},
        ]
    },
]
NEW_TOKENS, CONTEXT, WINDOW = 6, 48, 8
LOSS_TOLERANCE = 2e-4  # the scripts print four decimals


@dataclass
class Scripts:
    program: Path
    folder: Path
    scratch: Path

    def run(self, name: str, *words: object, feed: str = "") -> subprocess.CompletedProcess[str]:
        command = [self.program, "--device", "cpu", self.folder / f"{name}.lua", *words]
        result = subprocess.run(
            list(map(str, command)), input=feed, capture_output=True, text=True, cwd=self.scratch
        )
        if result.returncode != 0:
            sys.exit(f"{name}.lua failed: {result.stderr}")
        return result


def expect(what: str, got: object, want: object, holds: bool) -> None:
    print(f"{'ok' if holds else 'FAILED'}  {what}: gk {got!r}, transformers {want!r}", flush=True)
    if not holds:
        sys.exit(1)


def expect_loss(what: str, got: str, want: float) -> None:
    expect(what, float(got), round(want, 5), abs(float(got) - want) < LOSS_TOLERANCE)


def load(folder: Path) -> tuple[Any, Any]:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model, AutoTokenizer.from_pretrained(folder)


def greedy(model: Any, tokenizer: Any, ids: list[int]) -> str:
    tokens = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)[0]
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(tokens[len(ids) :], **options))


def chat_ids(tokenizer: Any, messages: list[dict[str, str]], opens: bool) -> list[int]:
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=opens, return_dict=False)
    return list(ids)


def loss_sum(model: Any, ids: list[int], first: int = 1, mask: Any = None) -> float:
    """Of the tokens from ids[first] on."""
    logits = model(torch.tensor([ids[:-1]]), attention_mask=mask).logits[0, first - 1 :]
    targets = torch.tensor(ids[first:])
    return float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))


def check_generate(scripts: Scripts, folder: Path, model: Any, tokenizer: Any) -> None:
    prompt, limit = "The capital of France is", ("--max-tokens", NEW_TOKENS)
    got = scripts.run("generate", folder, prompt, *limit).stdout
    want = greedy(model, tokenizer, tokenizer.encode(prompt)) + "\n"
    expect(f"{folder.name} continues", got, want, got == want)

    messages, want, lengths = [], "", []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        ids = chat_ids(tokenizer, messages, True)
        messages.append({"role": "assistant", "content": greedy(model, tokenizer, ids)})
        want += messages[-1]["content"] + "\n"
        lengths.append(len(ids))
    result = scripts.run("generate", folder, "--chat", *limit, feed="\n".join(QUESTIONS))
    expect(f"{folder.name} answers", result.stdout, want, result.stdout == want)
    counts = [int(count) for count in re.findall(r"tokens after (\d+)", result.stderr)]
    expect("its prompts' lengths", counts, lengths, counts == lengths)


def check_evaluate(scripts: Scripts, folder: Path, model: Any, tokenizer: Any) -> None:
    (scripts.scratch / "text").write_text(TEXT, encoding="utf-8")
    flags = ("--context", CONTEXT, "--pattern", f"causal,window:{WINDOW}")
    table = scripts.run("evaluate", folder, "text", *flags).stdout
    ids = tokenizer.encode(TEXT)
    for name, window in (("causal", CONTEXT), (f"window:{WINDOW}", WINDOW)):
        total = 0.0
        for first in range(0, len(ids) - 1, CONTEXT):
            piece = ids[first : first + CONTEXT + 1]
            seen = torch.ones(len(piece) - 1, len(piece) - 1).tril().triu(1 - window).bool()
            total += loss_sum(model, piece, mask=seen[None, None])
        (got,) = re.findall(rf"^{name} +\S+% +(\S+)", table, re.MULTILINE)
        expect_loss(f"the loss under {name}", got, total / (len(ids) - 1))


def held_out_loss(model: Any, tokenizer: Any) -> float:
    """Each document alone, where gk has packed them."""
    text, pair, talk = HELD_OUT
    end = [tokenizer.eos_token_id]
    answered = chat_ids(tokenizer, talk["messages"], False)
    while answered[-1] != tokenizer.eos_token_id:
        answered.pop()
    documents = [
        (tokenizer.encode(text["text"]) + end, 1),
        (
            tokenizer.encode(pair["prompt"] + pair["completion"]) + end,
            len(tokenizer.encode(pair["prompt"])),
        ),
        (answered, len(chat_ids(tokenizer, talk["messages"][:-1], True))),
    ]
    total = sum(loss_sum(model, ids, first) for ids, first in documents)
    return total / sum(len(ids) - first for ids, first in documents)


def check_finetune(scripts: Scripts, folder: Path, model: Any, tokenizer: Any) -> None:
    for name, records in (("train", TRAIN), ("held_out", HELD_OUT)):
        lines = "".join(json.dumps(record) + "\n" for record in records)
        (scripts.scratch / f"{name}.jsonl").write_text(lines)
    want_before = held_out_loss(model, tokenizer)
    common = ("--held-out-file", "held_out.jsonl", "--context", 64, "--steps", 2, "--warmup", 0)
    for name, flags in (("full", ("--lr", 1e-4)), ("lora", ("--lora", 4, "--lr", 2e-3))):
        log = scripts.run("finetune", folder, "train.jsonl", "--out", name, *common, *flags).stdout
        before, after = re.findall(r"held-out loss \w+ +(\S+)", log)
        assert abs(float(before) - float(after)) > 100 * LOSS_TOLERANCE, "it has learnt nothing"
        expect_loss(f"before {name} training", before, want_before)
        expect_loss(f"after {name} training", after, held_out_loss(*load(scripts.scratch / name)))


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    program, scripts_folder, *folders = (Path(word).resolve() for word in sys.argv[1:])
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        scripts = Scripts(program, scripts_folder, Path(scratch))
        for folder in folders:
            model, tokenizer = load(folder)
            check_generate(scripts, folder, model, tokenizer)
            if folder == folders[0]:
                check_evaluate(scripts, folder, model, tokenizer)
                check_finetune(scripts, folder, model, tokenizer)


if __name__ == "__main__":
    main()
