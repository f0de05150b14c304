"""Seeded random text in many scripts, and texts that hold every character."""

import random
import string
from collections.abc import Sequence


def characters(*ranges: tuple[int, int]) -> str:
    return "".join(chr(code) for first, last in ranges for code in range(first, last + 1))


EVERY = characters((0, 0xD7FF), (0xE000, 0x10FFFF))
MARKS = characters((0x300, 0x36F), (0x591, 0x5BD), (0x1AB0, 0x1ACE), (0x1DC0, 0x1DFF))
ALPHABETS = [
    *3 * ["etaoinshrdlu"],
    string.ascii_letters,
    string.digits,
    string.punctuation,
    "aeiouAEOÅßſKﬁǅİıǆ" + characters((0xC0, 0xFF)),
    "aeoAωаか" + "\u0301\u0308\u0323\u0327\u0345\u3099",
    "aeo" + MARKS,
    characters((0x391, 0x3C9)),  # Greek
    characters((0x410, 0x44F)),  # Cyrillic
    characters((0x5D0, 0x5EA), (0x5B0, 0x5B9)),  # Hebrew
    characters((0x627, 0x655), (0x660, 0x669)),  # Arabic
    characters((0x915, 0x96F), (0x9BE, 0x9D7)),  # Devanagari and Bengali
    characters((0xE01, 0xE4E)),  # Thai
    characters((0x3041, 0x30FF)),  # kana
    characters((0x4E00, 0x4E40), (0x9FA0, 0x9FAA), (0x31350, 0x31354), (0xF900, 0xF904)),  # Han
    characters((0xAC00, 0xAC3F), (0x1100, 0x1103), (0x1161, 0x1164), (0x11A7, 0x11AA)),  # Hangul
    characters((0x1F600, 0x1F610), (0x1FA70, 0x1FA77)) + "\u200d\ufe0f\U0001f3fd❤",  # emoji
    "²½Ⅷ①０１_‿Ⓐ▁Ġ\ufffd",
]
SPACES = "\t\n\v\f\r \x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff\0"
GAPS = [*8 * [" "], "", "", "  ", "\n", "\r\n", "\n\n", ", ", ". ", "/\n", "'s", "'LL", "'ſ", "'Re"]


def word(rng: random.Random, added: Sequence[str]) -> str:
    kind = rng.random()
    if added and kind < 0.12:
        token = rng.choice(added)
        return token if rng.random() < 0.8 else token[: rng.randrange(len(token))]
    if kind < 0.2:
        return "".join(rng.choices(SPACES, k=rng.randint(1, 4)))
    if kind < 0.24:
        return rng.choice(" a7\n!é") * rng.randint(2, 40)
    if kind < 0.28:
        return EVERY[rng.randrange(0x20000)]
    return "".join(rng.choices(rng.choice(ALPHABETS), k=rng.randint(1, 7)))


def random_text(rng: random.Random, added: Sequence[str] = ()) -> str:
    parts = [
        part for _ in range(rng.randint(1, 24)) for part in (rng.choice(GAPS), word(rng, added))
    ]
    return "".join(parts[rng.randrange(2) :]) + rng.choice(["", *GAPS])


def every_character(form: str = "{}") -> list[str]:
    """Each character in `form`. Planes 4 to 13 are empty, and 15 and 16 all alike."""
    chosen = [c for c in EVERY if ord(c) < 0x34000 or 0xE0000 <= ord(c) < 0xE0200]
    return ["".join(map(form.format, chosen[i : i + 4096])) for i in range(0, len(chosen), 4096)]
