"""Builds a run's mix, and carries each source's place over when the run moves to another."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainer.data.cache import json_digest
from trainer.data.corpus import Corpus
from trainer.data.documents import DocumentOrder
from trainer.data.mix import Mix, MixedDocuments, MixedRows, MixSource
from trainer.data.order import Order
from trainer.errors import InputError
from trainer.run.config.finding import NamedData

MIX, POSITIONS = "mix", "mix_positions"  # These are keys of a checkpoint's metadata.
FIRST_STAGE: dict[str, Any] = {"first_step": 0, "starts": {}}


def mix_identity(parts: Sequence[NamedData], corpora: Sequence[Corpus]) -> tuple[str | None, str | None]:
    """Returns the fingerprint and the origin of the training data. The order of a mix's sources does not count."""
    if not corpora[1:]:
        return (corpora[0].fingerprint, corpora[0].origin) if corpora else (None, None)
    shares = [float(f"{part.share:.9g}") for part in parts]
    both = [corpus.fingerprint for corpus in corpora], [corpus.origin for corpus in corpora]
    if len(set(both[0])) < len(corpora):
        twins = [part.name for part, own in zip(parts, both[0], strict=True) if both[0].count(own) > 1]
        raise InputError(f"{twins[0]} and {twins[1]} have the same contents. Give one, with the sum of their weights.")
    fingerprint, origin = (json_digest(sorted(zip(keys, shares, strict=True))) for keys in both)
    return fingerprint, origin


def new_stage(
    step: int, stored: dict[str, Any], corpora: Sequence[Corpus], orders: Sequence[Order | DocumentOrder]
) -> dict[str, Any]:
    """A source that the run has trained on goes on where it was. `orders` are those that each would have alone."""
    alone = () if MIX in stored else zip((corpus.fingerprint for corpus in corpora), orders, strict=True)
    before = stored.get("ids_fingerprint", stored["data_fingerprint"])
    starts = {own: order.taken(step) for own, order in alone if own == before}
    return {"first_step": step, "starts": stored.get(POSITIONS, starts)}


def mixed(
    parts: Sequence[NamedData],
    corpora: Sequence[Corpus],
    orders: Sequence[Order | DocumentOrder],
    stage: dict[str, Any],
) -> tuple[Mix, Order | DocumentOrder]:
    sources = []
    for part, corpus, order in zip(parts, corpora, orders, strict=True):
        single = replace(order, batch=1, whole_epochs=False) if isinstance(order, Order) else order
        share, start = float(f"{part.share or 1:.9g}"), stage["starts"].get(corpus.fingerprint, 0)
        sources.append(MixSource(part.name, share, corpus, single, start))
    mix, first = Mix(sorted(sources, key=lambda each: each.corpus.fingerprint), stage["first_step"]), orders[0]
    if isinstance(first, DocumentOrder):
        return mix, MixedDocuments(first.path, first.step_tokens, first.seed, mix=mix)
    tokens = sum(len(corpus.span) for corpus in corpora)
    return mix, MixedRows(tokens, first.seq_len, first.batch, first.seed, False, first.short_row, mix=mix)


def short_names(names: Sequence[str]) -> list[str]:
    """Names each held-out set in the metrics, in a way that does not depend on the working folder."""
    paths = [os.path.abspath(os.path.expanduser(name)) for name in names]
    last = list(map(os.path.basename, paths))
    if len(set(last)) == len(names):
        return last
    shared = os.path.commonpath(list(map(os.path.dirname, paths)))
    return [os.path.relpath(path, shared) for path in paths]
