"""Compares gk.tokenizer with the `tokenizers` library:

    python3 tests/tokenizer/compare.py build/gk [FOLDER...]

It takes the tokenizers of forms.py, and the tokenizer.json of each folder. It records what the
library gives for seeded random text and ids, and has replay.lua check that gk gives the same.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import forms
from texts import random_text
from tokenizers import Tokenizer

Record = dict[str, Any]


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def decoding(tokenizer: Tokenizer, ids: list[int]) -> Record:
    return {
        "ids": ids,
        "decoded": tokenizer.decode(ids, skip_special_tokens=False),
        "skipped": tokenizer.decode(ids, skip_special_tokens=True),
    }


def records(path: Path, rng: random.Random, count: int) -> Iterator[Record]:
    tokenizer, ordinary = Tokenizer.from_file(str(path)), Tokenizer.from_file(str(path))
    ordinary.encode_special_tokens = True
    bare = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    size = tokenizer.get_vocab_size()
    yield {
        "vocab": tokenizer.get_vocab(),
        "tokens": [tokenizer.id_to_token(i) for i in range(size)],
        "template": tokenizer.encode("").ids,
        "wrapped": tokenizer.encode("a tao").ids,
    }
    for text in ["", " ", *added[:50], *(random_text(rng, added) for _ in range(count))]:
        ids = encode(tokenizer, text)
        others = {"ordinary": encode(ordinary, text), "bare": encode(bare, text)}
        yield {"text": text, **others, **decoding(tokenizer, ids)}
        # Broken characters, and ids past the vocabulary.
        changed = [i if rng.random() < 0.8 else rng.randrange(size + 50) for i in ids]
        yield decoding(tokenizer, changed[rng.randrange(4) :])


def save(tokenizer: Tokenizer, path: Path, rng: random.Random) -> None:
    """Older files have each merge as one string."""
    contents = json.loads(tokenizer.to_str())
    merges = contents["model"]["merges"]
    if rng.random() < 0.5 and not any(" " in left + right for left, right in merges):
        contents["model"]["merges"] = [" ".join(pair) for pair in merges]
    path.write_text(json.dumps(contents, ensure_ascii=rng.random() < 0.5), encoding="utf-8")


def cases(arguments: argparse.Namespace, folder: Path) -> Iterator[Record]:
    rng = random.Random(arguments.seed)
    trained = [(name, tokenizer, 300) for name, tokenizer in forms.families(rng)]
    trained += [(f"mixture {i}", forms.mixture(rng), 60) for i in range(arguments.mixtures)]
    for i, (name, tokenizer, count) in enumerate(trained):
        path = folder / f"trained-{i}.json"
        save(tokenizer, path, rng)
        yield {"name": name, "path": str(path)}
        yield from records(path, rng, count)
    for i, (name, tokenizer, texts) in enumerate(forms.probes()):
        path = folder / f"probe-{i}.json"
        tokenizer.save(str(path))
        yield {"name": f"every character, {name}", "path": str(path)}
        yield from ({"text": text, "ids": encode(tokenizer, text)} for text in texts)
    for real in arguments.folders:
        yield {"name": str(real), "path": str(real)}
        yield from records(real / "tokenizer.json", rng, 2000)


def main() -> int:
    parser = argparse.ArgumentParser(description="Compares gk.tokenizer with `tokenizers`.")
    parser.add_argument("gk", help="the gk program")
    parser.add_argument("folders", nargs="*", type=Path, help="folders with a tokenizer.json")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mixtures", type=int, default=60, help="how many random tokenizers")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        recorded = Path(folder) / "records.jsonl"
        with recorded.open("w", encoding="utf-8") as file:
            for record in cases(arguments, Path(folder)):
                print(json.dumps(record, ensure_ascii=False), file=file)
        return subprocess.call([arguments.gk, Path(__file__).with_name("replay.lua"), recorded])


if __name__ == "__main__":
    sys.exit(main())
