"""Small tokenizers, trained here: one in the form of each family, and random mixtures of steps."""

import json
import random
import unicodedata
from collections.abc import Iterator
from typing import Any

from texts import every_character, random_text
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
LLAMA3 = ENDINGS + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + BLANKS
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    f"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + BLANKS
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
OTHER_PATTERNS = [
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\s++$",
    r"^\s+|\d{2}|\W\w",
    r"[^\S\r\n]+|(?<=e)t|(?>a+)o",
    r"\A.|.\z|[\x41-\x{5A}\u00e0-\u00ff]+?",
    r"(?:\r?\n)+|\P{L}{2,}|\D\d",
    r"[\w-]",
    r"\s",
]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<｜end▁of▁sentence｜>"]
SETS = "L Lu Ll Lt Lm Lo M Me N Nd Nl No P Pc Pd Ps Pe Pi Pf Po S Sm Sc Sk So Z Zs Zl Zp Cc Cf Co"


def byte_level(*patterns: str) -> pre.PreTokenizer:
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=not patterns)])


def starts_with(token: str) -> processors.PostProcessor:
    marks = [(token, SPECIAL.index(token))]
    return processors.TemplateProcessing(single=f"{token} $A", special_tokens=marks)


def fallback_decoder(strip: int = 1) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", strip, 0)])


def train(
    rng: random.Random,
    model: dict[str, Any] | None = None,
    added: list[AddedToken] | None = None,
    byte_tokens: int = 0,
    **parts: Any,
) -> Tokenizer:
    """`parts` are the tokenizer's attributes, and `model` has fields of the file's model."""
    tokenizer = Tokenizer(models.BPE())
    for name, part in ({"decoder": decoders.ByteLevel()} | parts).items():
        setattr(tokenizer, name, part)
    is_byte_level = "ByteLevel" in repr(tokenizer.pre_tokenizer)
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=SPECIAL,
        initial_alphabet=pre.ByteLevel.alphabet() if is_byte_level else [],
        limit_alphabet=400,
        show_progress=False,
    )
    tokenizer.train_from_iterator((random_text(rng) for _ in range(300)), trainer)
    contents = json.loads(tokenizer.to_str())
    vocab = contents["model"]["vocab"]
    # The last is a word that only ignore_merges finds.
    for token in [*(f"<0x{byte:02X}>" for byte in range(byte_tokens)), "aaaaaaaaaaa"]:
        vocab.setdefault(token, len(vocab))
    contents["model"] |= model or {}
    tokenizer = Tokenizer.from_str(json.dumps(contents))
    tokenizer.add_tokens(added or [])
    return tokenizer


def families(rng: random.Random) -> Iterator[tuple[str, Tokenizer]]:
    marks = [AddedToken(token, normalized=False) for token in ("<think>", "</think>", "<｜User｜>")]
    spaces = [AddedToken(" " * count, normalized=True) for count in range(24, 1, -1)]
    whole = {"ignore_merges": True}
    yield "gpt2", train(rng, pre_tokenizer=byte_level(), post_processor=processors.ByteLevel())
    yield "smollm2", train(rng, pre_tokenizer=pre.Sequence([pre.Digits(True), byte_level()]))
    yield "olmoe", train(rng, None, spaces, normalizer=norm.NFC(), pre_tokenizer=byte_level())
    start = processors.Sequence([processors.ByteLevel(), starts_with("<s>")])
    yield "llama3", train(rng, whole, pre_tokenizer=byte_level(LLAMA3), post_processor=start)
    qwen3 = byte_level(LLAMA3.replace("{1,3}", ""))
    yield "qwen3", train(rng, None, marks, normalizer=norm.NFC(), pre_tokenizer=qwen3)
    yield "glm4", train(rng, whole, marks, pre_tokenizer=byte_level(LLAMA3))
    yield "gpt_oss", train(rng, whole, pre_tokenizer=byte_level(O200K))
    deepseek = {"normalizer": norm.Sequence([]), "pre_tokenizer": byte_level(*DEEPSEEK)}
    yield "deepseek_v3", train(rng, None, marks, **deepseek)

    model = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    common = {"byte_tokens": 256, "decoder": fallback_decoder(), "post_processor": start}
    normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    added = [AddedToken("[INST]", normalized=True, special=True), AddedToken("e t"), *marks]
    yield "llama2", train(rng, model, added, normalizer=normalizer, **common)
    for scheme in ("first", "always", "never"):
        metaspace = pre.Metaspace(prepend_scheme=scheme, split=False)
        yield f"mixtral_{scheme}", train(rng, model, added, pre_tokenizer=metaspace, **common)


def mixture(rng: random.Random) -> Tokenizer:
    def flag() -> bool:
        return rng.random() < 0.5

    def pattern() -> str | Regex:
        return Regex(rng.choice(OTHER_PATTERNS)) if rng.random() < 0.7 else rng.choice(" e.▁")

    forms = [norm.NFC(), norm.NFD(), norm.NFKC(), norm.NFKD()]
    normalizers = [rng.choice(forms), norm.Prepend("▁"), norm.Replace(pattern(), "▁x")]
    normalizers = rng.sample(normalizers, rng.choice([0, 0, 1, 2]))
    steps = [pre.Split(pattern(), rng.choice(BEHAVIORS), flag()) for _ in range(rng.randrange(3))]
    steps += [pre.Digits(flag())] * flag()
    scheme = rng.choice(["always", "never", *["first"] * (0 if normalizers else 2)])
    if flag():
        last = pre.ByteLevel(add_prefix_space=flag(), use_regex=flag())
        decoder = rng.choice([decoders.ByteLevel(), None])
    else:
        last = pre.Metaspace(prepend_scheme=scheme, split=flag())
        choices = [decoders.Metaspace(prepend_scheme=scheme), decoders.ByteFallback(), None]
        decoder = rng.choice([*choices, fallback_decoder(rng.randrange(3))])
    steps.insert(rng.randint(0, len(steps)), last)
    # gk refuses two added tokens that normalise to the same spelling.
    normalizer = norm.Sequence(normalizers)
    tokens = ("<a>", "<a><b>", "a><", "tao", "é", " <x>", "中 文")
    distinct = {normalizer.normalize_str(token): token for token in tokens}
    added = [
        AddedToken(
            token,
            single_word=rng.random() < 0.3,
            lstrip=flag(),
            rstrip=flag(),
            normalized=flag(),
            special=flag(),
        )
        for token in distinct.values()
    ]
    model = {"unk_token": rng.choice(["<unk>", "<unk>", None]), "fuse_unk": flag()}
    return train(
        rng,
        model | {"byte_fallback": flag(), "ignore_merges": flag()},
        [*added, AddedToken("\n\n", normalized=False)],
        rng.choice([0xE0, 256]),
        normalizer=normalizer,
        pre_tokenizer=pre.Sequence(steps),
        decoder=decoder,
        post_processor=rng.choice([None, processors.RobertaProcessing(("</s>", 2), ("<s>", 1))]),
    )


def probes() -> Iterator[tuple[str, Tokenizer, list[str]]]:
    """Tokenizers whose ids show what one step does to every character, and texts for them."""

    def probe(vocab: dict[str, int], **parts: Any) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
        for name, part in parts.items():
            setattr(tokenizer, name, part)
        return tokenizer

    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    alone = every_character()
    sets = [rf"\p{{{name}}}" for name in SETS.split()]
    for name in [*sets, r"\s", r"[\S]", r"\d", r"\w", r"[\w]", "(?i:[sdmtk]|l|v|e|r|i)"]:
        yield name, probe(vocab, pre_tokenizer=pre.Split(Regex(name), "removed", True)), alone
    digits = pre.Sequence([pre.Digits(True), pre.Metaspace("_", split=False)])
    yield "Digits", probe(vocab, pre_tokenizer=digits), alone
    yield "NFC", probe(vocab, normalizer=norm.NFC()), every_character("a\u0345{}\u0334")
    yield "NFKD", probe(vocab, normalizer=norm.NFKD()), alone
    decomposed = [unicodedata.normalize("NFD", text) for text in alone]
    yield "NFKC", probe(vocab, normalizer=norm.NFKC()), decomposed
    words = probe({})
    words.add_tokens([AddedToken("<>", single_word=True)])
    yield "single_word", words, every_character(" <>{}")
