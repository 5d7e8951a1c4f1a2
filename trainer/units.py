"""Parses and formats quantities as people type and read them. An option that is not given stays None.

pydantic's ByteSize cannot serve here: it takes 20 as bytes and 20G as powers of ten, and it ignores trailing text.
"""

import math
import re
from contextlib import suppress

from trainer.errors import InputError

BYTES = {"b": 1} | {f"{p}b": 1000**n for n, p in enumerate("kmgt", 1)}
BYTES |= {f"{p}{suffix}": 1024**n for n, p in enumerate("kmgt", 1) for suffix in ("ib", "i", "")}
SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
NUMBER = r"\s*(\d{1,18}(?:\.\d+)?|\.\d+)\s*([a-z]*)\s*"


def parse_bytes(value: str | int | None, option: str) -> int | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else f"{value:.0f}B"
    match = re.fullmatch(NUMBER, text.lower())
    # A bare number counts bytes, but a small one was surely meant in some larger unit.
    if match and (match[2] in BYTES or (not match[2] and float(match[1]) > 4096)):
        size = int(float(match[1]) * BYTES.get(match[2], 1))
        if size > 0:
            return size
    raise InputError(f"{option} is {value!r}. Give a positive size with its unit, such as 20GiB or 500MB.")


def parse_seconds(value: str | float | None, option: str) -> float | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else f"{value:f}s"
    parts = re.findall(NUMBER, text.lower())
    understood = not re.sub(NUMBER, "", text.lower()) and all(unit in SECONDS for _, unit in parts)
    if understood and (total := sum(float(number) * SECONDS[unit] for number, unit in parts)):
        return total
    raise InputError(f"{option} is {value!r}. Give a positive time with its unit, such as 90s, 10m or 1h30m.")


def parse_count(text: str, option: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([kmbt]?)\s*", text.lower().replace("_", ""))
    if match and 1 <= (count := float(match[1]) * 1000 ** " kmbt".index(match[2] or " ")) <= 1e18:
        return round(count)
    raise InputError(f"{option} is {text!r}. Give a count up to 1e18, such as 300B, 15T or 2e12.")


def parse_betas(text: str, option: str) -> str:
    """Returns the two numbers in one spelling, with a comma between them."""
    with suppress(ValueError):
        first, second = map(float, text.strip(" ()[]").replace(",", " ").split())
        if 0 <= first < 1 and 0 <= second < 1:
            return f"{first},{second}"
    raise InputError(f"{option} is {text!r}. Give two numbers from 0 to below 1, as in 0.9,0.95.")


def part_of(count: int, share: float) -> int:
    """Rounds up, but not for the error of a float: 0.07 of 100 is 7."""
    return math.ceil(float(f"{count * share:.15g}"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def format_span(seconds: float) -> str:
    """Formats a time that may be long, in seconds, minutes or hours."""
    unit = next(unit for unit in ("h", "min", "s") if unit == "s" or seconds >= 2 * SECONDS[unit])
    return f"{seconds / SECONDS[unit]:,.1f} {unit}"
