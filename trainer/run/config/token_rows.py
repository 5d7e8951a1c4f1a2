"""Finds the tokens of a run's data whose rows of the embedding and the head must be trained under LoRA."""

from typing import Any

import numpy as np
import torch

from trainer.data.corpus import Corpus
from trainer.data.packing import ID_BITS, PADDING
from trainer.models.source import ModelSource
from trainer.models.untrained import untrained_tokens
from trainer.units import counted

READ_TOKENS = 2**22
MOST_NAMED = 8


def tokens_to_train(source: ModelSource, corpus: Corpus | None, tokenizer: Any) -> tuple[int, ...]:
    """The rows that were added to the vocabulary train too, used or not, since no base has them."""
    grown = range(source.ungrown.shape.vocabulary, source.shape.vocabulary) if source.ungrown else ()
    given = {*grown, *source.token_ids} if source.lora else set()
    if not (source.lora and source.folder and corpus):
        return tuple(sorted(given))
    words, seen = corpus.open(), np.zeros(source.shape.vocabulary, bool)
    for start in range(0, len(words), READ_TOKENS):
        part = words[start : start + READ_TOKENS]
        seen[part[part & PADDING == 0] & ID_BITS] = True
    added = [] if tokenizer is None else [*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids]
    return tuple(sorted(given.union(untrained_tokens(source, torch.from_numpy(seen.nonzero()[0]), added))))


def token_rows_words(token_ids: tuple[int, ...], tokenizer: Any) -> str:
    if not token_ids:
        return ""
    shown = list(token_ids[:MOST_NAMED])
    names = shown if tokenizer is None else tokenizer.convert_ids_to_tokens(shown)
    listed = ", ".join(map(repr, names)) + " and others" * (len(token_ids) > MOST_NAMED)
    return (
        f"The base model has never learnt {counted(len(token_ids), 'token')} ({listed}), so the adapter also "
        "trains those rows of the embedding and the head."
    )
