"""Finds the files that a job's settings name as its data, and tells what they hold."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from trainer.data.chat.forms import Chat
from trainer.data.chat.pairs import is_pair
from trainer.data.corpus import Tokens, is_text
from trainer.data.items import Tokenized
from trainer.data.reading.folders import HELD_OUT, TRAINING, FileRules
from trainer.data.reading.kinds import PLAIN, is_compressed
from trainer.data.reading.rows import is_readable
from trainer.data.reading.sources import DataSource, find_sources
from trainer.data.reading.weights import weighted_names
from trainer.data.tokenizing import Reading, first_content, first_row
from trainer.errors import InputError
from trainer.models.source import ModelSource
from trainer.run.config.settings import Settings
from trainer.run.results.model_assets import tokenizer_of

OTHER_FILES = ("model", "tokenizer", "chat_template", "profile", "plan", "families")  # These are never read as data.
MOST_UNPACKED_BYTES = 2**28  # A larger archive is not unpacked only to see whether it has pairs.


class NamedData(NamedTuple):
    name: str
    sources: list[DataSource]
    share: float | None = None  # It is set in a mix.


@dataclass(frozen=True)
class DataSources:
    """These are the files that the settings name. It keeps its tokenizer and its tokens, so that each is made once."""

    settings: Settings
    parts: list[NamedData]  # These are the sources of a mix, or else all of the training data as one.
    sets: list[NamedData]  # These are held out.
    has_text: bool  # If so, they need a tokenizer.
    pairs: bool  # If so, they train by DPO.
    tokens: dict[str, Tokens] = field(default_factory=dict)  # This has what is tokenized so far, by the data's name.
    _tokenizers: dict[str, Any] = field(default_factory=dict)

    @property
    def training(self) -> list[DataSource]:
        return [source for part in self.parts for source in part.sources]

    @property
    def held_out(self) -> list[DataSource]:
        return [source for each in self.sets for source in each.sources]

    def reading(self, separate: bool) -> Reading:
        settings = self.settings
        return Reading(
            settings.text_column, "pairs" if self.pairs else settings.data_format, settings.unusable, separate
        )

    @property
    def has_documents(self) -> bool:
        """This says whether the training data is a table of chats or texts, and not a stream of text or ids."""
        return bool(self.training) and all(is_text(each) and each.kind not in PLAIN for each in self.training)

    def keeps_apart(self, model: ModelSource, tokenizer: Any, in_tokens: bool) -> bool:
        """Says whether documents do not see each other. In a file of ids, where they end is only a guess."""
        asked = self.settings.separate_documents
        if in_tokens and asked is False and self.training:
            raise InputError(
                "A step that is sized in tokens keeps its documents apart. Use --global-batch to join them."
            )
        if in_tokens or asked is not None:
            return in_tokens or bool(asked)
        text = bool(self.training) and all(map(is_text, self.training + self.held_out))
        return text and model.shape.packs and (self.has_documents or end_of_text(model, tokenizer) is not None)

    def tokenizer(self, model: ModelSource) -> Any:
        if model.name not in self._tokenizers:
            name, template = self.settings.tokenizer, self.settings.chat_template
            self._tokenizers[model.name] = tokenizer_of(model, name, template, self.has_text)
        return self._tokenizers[model.name]


def find_data(settings: Settings) -> DataSources:
    reading = Reading(settings.text_column, settings.data_format, settings.unusable)
    named = (getattr(settings, name) for name in OTHER_FILES)
    others = frozenset(Path(os.path.abspath(path)) for path in named if path)

    def find(names: Sequence[str], splits: tuple[str, ...], share: float | None = None) -> NamedData:
        found = (find_sources(name, FileRules(splits, bool(settings.unusable), others)) for name in names)
        sources = [source for each in found for source in (_usable(each, reading) if settings.unusable else each)]
        return NamedData(" ".join(names), sources, share)

    def needs_tokenizer(data: NamedData) -> bool:
        text = next(filter(is_text, data.sources), None)
        return bool(text and (is_compressed(text.name) or not isinstance(first_content(text, reading), Tokenized)))

    if shares := weighted_names(settings.data):
        parts = [find([name], TRAINING, share) for name, share in shares.items()]
    else:
        parts = [find(settings.data, TRAINING)] if settings.data else []
    sets = [find([name], HELD_OUT) for name in dict.fromkeys(settings.eval_data)]
    paired = {_has_pairs(part.sources[0], reading): part.name for part in parts}
    if len(paired) > 1:
        raise InputError(f"{paired[True]} has pairs for DPO, and {paired[False]} has none. A mix takes one kind.")
    pairs = True in paired
    if pairs and settings.overlong == "split":
        raise InputError("DPO compares whole answers, so a pair cannot be split. Use --overlong cut or drop.")
    if settings.dpo_beta and not pairs:
        raise InputError("--dpo-beta needs --data whose rows have chosen and rejected answers. See --data-format.")
    return DataSources(settings, parts, sets, pairs or any(map(needs_tokenizer, (*parts, *sets))), pairs)


def _has_pairs(source: DataSource, reading: Reading) -> bool:
    """With --text-column or `--unusable keep`, the user has asked for a part of such a row."""
    if reading.data_format or reading.unusable == "keep" or reading.text_column != Reading.text_column:
        return reading.data_format == "pairs"
    if not is_text(source) or (is_compressed(source.name) and source.files[0].stat().st_size > MOST_UNPACKED_BYTES):
        return False
    return is_pair(first_row(source, reading) or {})


def _usable(sources: list[DataSource], reading: Reading) -> list[DataSource]:
    """Leaves out a folder's plain text if it cannot be decoded, or if the folder has chats."""
    if not (sources[1:] and any(source.kind in PLAIN for source in sources)):
        return sources
    table = next((source for source in sources if source.kind not in PLAIN), None)
    has_chats = bool(table and isinstance(first_content(table, reading), Chat))
    left_out = {each.files[0] for each in sources if each.kind in PLAIN and (has_chats or not is_readable(each))}
    first, *rest = [source for source in sources if source.files[0] not in left_out] or sources
    return [replace(first, beside=(*sources[0].beside, *sorted(left_out))), *rest]


def end_of_text(model: ModelSource, tokenizer: Any) -> int | None:
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        return int(tokenizer.eos_token_id)
    ids = getattr(model.text_config, "eos_token_id", None)
    listed = ids if isinstance(ids, list) else [ids]
    return next((token for token in listed if token is not None and 0 <= token < model.shape.vocabulary), None)
