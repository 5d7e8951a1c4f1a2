"""Chooses the special token ids for a result's configs, where its tokenizer is not the start model's own."""

import copy
from contextlib import suppress
from typing import Any

from trainer.errors import InputError
from trainer.files import read_json
from trainer.models.finding import find_tokenizer
from trainer.models.source import ModelSource

BOS, EOS, PAD = "bos_token_id", "eos_token_id", "pad_token_id"
# These generation settings name tokens too, and mean nothing in another vocabulary.
OTHER_IDS = (
    *("forced_bos_token_id", "forced_eos_token_id", "decoder_start_token_id", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids"),
)


def listed_ids(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else list(value or ())


def special_ids(source: ModelSource, tokenizer: Any, named: bool) -> dict[str, Any]:
    """Returns the tokenizer's ids, or nothing if the start's still hold. It is `named` if --tokenizer gave it."""
    if tokenizer is None or (source.folder and not named):
        return {}
    ends, own = listed_ids(getattr(source.text_config, EOS, None)), None
    if source.folder:
        with suppress(InputError):
            ends += listed_ids(read_json(source.folder / "generation_config.json").get(EOS))
        with suppress(InputError):
            own = find_tokenizer(source.name, source.trusted, source.revision).get_vocab()
    if own is None:  # Only its config says which vocabulary it is made for.
        if tokenizer.eos_token_id in ends and tokenizer.bos_token_id in (None, getattr(source.text_config, BOS, None)):
            return {}
    elif own.items() <= tokenizer.get_vocab().items():
        return {}

    def with_a_row(token: int | None) -> int | None:
        return token if token is not None and token < source.shape.vocabulary else None

    # A special token that has kept its id still ends a text.
    kept = [index for token, index in tokenizer.get_added_vocab().items() if own and own.get(token) == index]
    ids: dict[str, Any] = {key: with_a_row(getattr(tokenizer, key)) for key in (BOS, EOS, PAD)}
    ends = list(dict.fromkeys([*listed_ids(ids[EOS]), *(index for index in ends if index in kept)]))
    return ids | {EOS: ends if ends[1:] else next(iter(ends), None)}


def for_config(source: ModelSource, ids: dict[str, Any]) -> dict[str, Any]:
    """Returns the ids that the config can take. Some models count positions from the padding id, or embed it."""
    config, taken = copy.deepcopy(source.text_config), {}
    for key, value in ids.items():
        if key != PAD or (source.shape.built_in and not source.shape.encoders):
            with suppress(Exception):  # A config's class checks its fields, with errors of its own.
                setattr(config, key, value)
                taken[key] = value
    return taken
