"""Reads the cards that --hardware names: a known one, one that a YAML file describes, or a mix."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, Field

from profiles.known import KNOWN, Gpu, on_pcie
from trainer.errors import InputError
from trainer.files import Record, parse_record, read_yaml
from trainer.limits import MOST_UNEQUAL
from trainer.plan import MAX_WORLD_SIZE

Figure = Annotated[float, Field(ge=0.01, le=1e6)]
COUNTED = re.compile(r"\s*(\d{1,9})\s*[x×]\s*(.+?)\s*", re.IGNORECASE)


class Card(Record):
    model_config = ConfigDict(strict=False)  # YAML takes 1e3 for text.

    name: str | None = None
    memory_gib: Figure
    tflops: Figure  # It is the peak for dense bf16, with sums in fp32.
    memory_gb_per_s: Figure
    matmul_share: Annotated[float, Field(gt=0, le=1)] = 0.75  # A large matmul reaches this share of the peak.
    host_gb_per_s: Figure = 25  # Each way.
    link_gb_per_s: Figure | None = None  # It is nccl-tests' bus bandwidth between two cards.


def _card(name: str) -> Gpu | None:
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml"):
        return KNOWN.get(name.lower())
    card = parse_record(Card, read_yaml(path), path)
    figures = card.memory_gib, card.tflops, card.matmul_share, card.memory_gb_per_s, card.host_gb_per_s
    return on_pcie(card.name or path.stem, "", *figures, card.link_gb_per_s)


def find_cards(text: str) -> tuple[Gpu | None, list[Gpu]]:
    """Returns a single kind of card with no count, or else each rank's card. It has neither for any other file."""
    if single := _card(text) if os.path.exists(text) or not COUNTED.fullmatch(text) else None:
        return single, []
    if os.path.exists(text):
        return None, []
    kinds: list[tuple[int, Gpu]] = []
    for part in text.split("+"):
        match = COUNTED.fullmatch(part)
        count, name = (int(match[1]), match[2]) if match else (1, part.strip())
        if not (card := _card(name)) or not count:
            raise InputError(
                f"--hardware has {part.strip()!r}, which is no file and no known card. Give a profile, a card's YAML "
                f"file, a mix such as 2xrtx4090+2xa100-sxm, or one of {', '.join(KNOWN)}."
            )
        kinds.append((count, card))
    most = MOST_UNEQUAL if len({card for _, card in kinds}) > 1 else MAX_WORLD_SIZE
    if (total := sum(count for count, _ in kinds)) > most:
        raise InputError(f"--hardware has {total:,} cards, and the limit for such a list is {most:,}.")
    return None, [card for count, card in kinds for _ in range(count)]
