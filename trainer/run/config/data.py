"""Finds and opens a run's data, and gives the batches that its ranks read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import constants

from trainer.batch import Batch, read_batch
from trainer.data.batches import Batches, StepRows
from trainer.data.chat.forms import Chat
from trainer.data.corpus import Bar, Corpus, DataOptions, Tokens, is_text, open_data, tokenized
from trainer.data.documents import DocumentBatches, DocumentOrder, index_documents
from trainer.data.held_out import truly_held_out
from trainer.data.items import Tokenized
from trainer.data.order import Order
from trainer.data.packing import IGNORED
from trainer.data.reading.folders import HELD_OUT, TRAINING, FileRules
from trainer.data.reading.kinds import PLAIN, is_compressed
from trainer.data.reading.rows import is_readable
from trainer.data.reading.sources import DataSource, find_sources
from trainer.data.tokenizing import Reading, first_content
from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.models.source import ModelSource
from trainer.plan import MAX_STEP_TOKENS
from trainer.run.config.settings import Settings
from trainer.run.results.model_assets import tokenizer_of
from trainer.step_size import StepSize

NO_DATA = "random tokens"
OTHER_FILES = ("model", "tokenizer", "chat_template", "profile", "plan", "families")  # These are never read as data.


@dataclass(frozen=True)
class DataSources:
    """These are the files that the settings name. It keeps its tokenizer and its tokens, so that each is made once."""

    settings: Settings
    training: list[DataSource]
    held_out: list[DataSource]
    has_text: bool  # If so, they need a tokenizer.
    tokens: dict[str, Tokens] = field(default_factory=dict)  # This has what is tokenized so far, by the data's name.
    _tokenizers: dict[str, Any] = field(default_factory=dict)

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
        return text and model.shape.packs and (self.has_documents or _end_of_text(model, tokenizer) is not None)

    def tokenizer(self, model: ModelSource) -> Any:
        if model.name not in self._tokenizers:
            name, template = self.settings.tokenizer, self.settings.chat_template
            self._tokenizers[model.name] = tokenizer_of(model, name, template, self.has_text)
        return self._tokenizers[model.name]


def find_data(settings: Settings) -> DataSources:
    reading = _reading(settings)
    named = (getattr(settings, name) for name in OTHER_FILES)
    others = frozenset(Path(os.path.abspath(path)) for path in named if path)

    def find(names: Sequence[str], splits: tuple[str, ...]) -> list[DataSource]:
        found = (find_sources(name, FileRules(splits, bool(settings.unusable), others)) for name in names)
        return [source for each in found for source in (_usable(each, reading) if settings.unusable else each)]

    def needs_tokenizer(sources: list[DataSource]) -> bool:
        text = next(filter(is_text, sources), None)
        return bool(text and (is_compressed(text.name) or not isinstance(first_content(text, reading), Tokenized)))

    training, held_out = find(settings.data, TRAINING), find(settings.eval_data, HELD_OUT)
    return DataSources(settings, training, held_out, needs_tokenizer(training) or needs_tokenizer(held_out))


def _reading(settings: Settings, separate: bool = False) -> Reading:
    return Reading(settings.text_column, settings.data_format, settings.unusable, separate)


def _usable(sources: list[DataSource], reading: Reading) -> list[DataSource]:
    """Leaves out a folder's plain text if it cannot be decoded, or if the folder has chats."""
    if not (sources[1:] and any(source.kind in PLAIN for source in sources)):
        return sources
    table = next((source for source in sources if source.kind not in PLAIN), None)
    has_chats = bool(table and isinstance(first_content(table, reading), Chat))
    left_out = {each.files[0] for each in sources if each.kind in PLAIN and (has_chats or not is_readable(each))}
    first, *rest = [source for source in sources if source.files[0] not in left_out] or sources
    return [replace(first, beside=(*sources[0].beside, *sorted(left_out))), *rest]


@dataclass(frozen=True)
class RunData:
    training: Corpus | None  # None means random tokens.
    held_out: Corpus | None
    order: Order | DocumentOrder | None
    separator: int | None
    identity: dict[str, Any]  # The run's checkpoints store this.
    passed_over: tuple[Path, ...] = ()  # These lie in the data's folders, and are not read.
    shared_tokens: int = 0  # So many held-out tokens were found in the training data.
    none_held_out: bool = False  # All of them were, which only `--unusable keep` allows.
    batches_change: bool = False  # The run resumes, and had other ids from the same data.
    held_out_order: Order | DocumentOrder | None = None

    @property
    def name(self) -> str:
        return str(self.identity["data"])

    @property
    def rows_fingerprint(self) -> str | None:
        """It is equal for data that gives the same rows, wherever its files are, and None for random tokens."""
        if not self.training:
            return None
        separated = self.separator is not None and not self.training.chats
        form = "/documents" if isinstance(self.order, DocumentOrder) else ""
        return self.training.fingerprint + (f"/{self.separator}" if separated else "") + form

    @property
    def paths(self) -> list[Path]:
        edges = [order.path for order in (self.order, self.held_out_order) if isinstance(order, DocumentOrder)]
        return [file.path for corpus in (self.training, self.held_out) if corpus for file in corpus.files] + edges

    def batches(self, held_out: bool = False) -> Batches | DocumentBatches | None:
        corpus, order = (self.held_out, self.held_out_order) if held_out else (self.training, self.order)
        if not (corpus and order):
            return None
        return (
            DocumentBatches(corpus, order)
            if isinstance(order, DocumentOrder)
            else Batches(corpus, order, self.separator)
        )


def other_data_words(name: str | None, fingerprint: str | None, data: RunData | None) -> str | None:
    """Says how the data that something was measured on differs from this job's, or returns None if it is the same."""
    if fingerprint == (data.rows_fingerprint if data else None):
        return None
    if data and name == data.name:
        return f"on {name} with other contents, or read with other options"
    return f"on {name or NO_DATA}, and this job is on {data.name if data else NO_DATA}"


def _options(
    sources: DataSources, model: ModelSource, tokenizer: Any, size: StepSize, out: Path, bar: Bar
) -> DataOptions:
    settings, in_tokens = sources.settings, bool(size.batch_tokens)
    return DataOptions(
        vocabulary=model.shape.vocabulary,
        seq_len=size.seq_len,
        cache=settings.data_cache or _default_cache(out),
        tokenizer=tokenizer,
        eos=_end_of_text(model, tokenizer),
        reading=_reading(settings, sources.keeps_apart(model, tokenizer, in_tokens)),
        token_dtype=settings.token_dtype,
        overlong=settings.overlong,
        model_length=model.longest,
        bar=bar,
        # For a hybrid, --global-batch counts chats.
        packs="no rows" if in_tokens else model.shape.packs and not model.shape.recurrent,
    )


def labelled_examples(
    sources: DataSources, model: ModelSource, out: Path, bar: Bar, in_tokens: bool = False
) -> dict[str, Tokens]:
    """Tokenizes the training and the held-out data, and returns by name those whose examples must fit in a row."""
    settings = sources.settings
    options = _options(sources, model, sources.tokenizer(model), StepSize(None, 0, int(in_tokens)), out, bar)
    for names, side in ((settings.data, sources.training), (settings.eval_data, sources.held_out)):
        if side and all(map(is_text, side)):
            sources.tokens[" ".join(names)] = tokenized(side, options)
    return {name: tokens for name, tokens in sources.tokens.items() if tokens.chats}


def longest_text(sources: DataSources, model: ModelSource, out: Path, bar: Bar) -> int:
    """Returns the length of the training data's longest document, if that is text or ids, within the model's own."""
    size = StepSize(None, model.longest or MAX_STEP_TOKENS, 1)
    options = replace(
        _options(sources, model, sources.tokenizer(model), size, out, bar), known=sources.tokens, seq_len=1
    )
    corpus, _ = open_data(" ".join(sources.settings.data), sources.training, options)
    path = index_documents(corpus, _separator(model, options, sources), replace(options, seq_len=size.seq_len))
    return DocumentOrder(path, 1, 0).longest()[1]


def open_run_data(
    sources: DataSources,
    settings: Settings,
    model: ModelSource,
    tokenizer: Any,
    size: StepSize,
    out: Path,
    earlier: tuple[int, dict[str, Any]],
    several_hosts: bool,
    bar: Bar,
) -> RunData:
    """Opens the data in steps. `earlier` is the step and the identity of the checkpoint that the run resumes from."""
    (rows, seq_len, tokens), (step, stored), name = size, earlier, " ".join(settings.data)
    stored = stored if "data_fingerprint" in stored else {}  # A script's checkpoint knows nothing of the data.
    options = _options(sources, model, tokenizer, size, out, bar)
    copy_to = out / "tokens" if several_hosts and not settings.data_cache else None
    options = replace(options, copy_to=copy_to, known=sources.tokens)
    if stored:  # A run keeps the length at which it began to truncate.
        options = replace(options, model_length=stored.get("model_length"))
    separator = _separator(model, options, sources)

    def order_of(
        corpus: Corpus, seed: int, whole_epochs: bool = False, short_row: bool = True
    ) -> Order | DocumentOrder:
        if tokens:
            return DocumentOrder(index_documents(corpus, separator, options), tokens, seed)
        return Order(len(corpus.span), seq_len, rows or 1, seed, whole_epochs, short_row)

    training = held_out = order = None
    if settings.data:
        training, held_out = open_data(name, sources.training, options, settings.eval_fraction or 0)
        whole_epochs = stored.get("whole_epochs", False) if stored else bool(training.chats)
        order = order_of(
            training, settings.seed, whole_epochs, stored.get("short_row", whole_epochs) if stored else True
        )
        if settings.epochs and isinstance(order, Order) and not whole_epochs:
            order = _by_epochs(order, step, out)
    if settings.eval_data:
        held_out, _ = open_data(" ".join(settings.eval_data), sources.held_out, options)
    shared, given = 0, held_out
    if training and held_out:
        held_out, shared = truly_held_out(" ".join(settings.eval_data) or name, training, held_out, options)
    fingerprint = training and training.fingerprint
    changed = bool(stored) and stored.get("ids_fingerprint", stored.get("data_fingerprint")) != fingerprint
    is_same_run = bool(stored) and (not changed or _has_same_origin(stored, settings, sources, training))
    identity = {
        "data": name or NO_DATA,
        "data_fingerprint": stored.get("data_fingerprint") if is_same_run else fingerprint,  # It names the run.
        "ids_fingerprint": fingerprint,
        "data_origin": training and training.origin,
        "model_length": options.model_length,
        "whole_epochs": isinstance(order, Order) and order.whole_epochs,
        "short_row": isinstance(order, Order) and order.short_row,
    }
    beside = tuple(path for source in sources.training for path in source.beside)
    found = beside, shared, bool(shared) and held_out is given, changed, order_of(held_out, 0) if held_out else None
    return RunData(training, held_out, order, separator, identity, *found)


def _separator(model: ModelSource, options: DataOptions, sources: DataSources) -> int | None:
    if not options.reading.separate:
        return None
    eos, asked = options.eos, sources.settings.separate_documents
    if not model.shape.packs:
        raise InputError("--separate-documents is not possible: this model cannot keep the documents of a row apart.")
    if (
        asked
        and eos is None
        and any(not is_text(each) or each.kind in PLAIN for each in sources.training + sources.held_out)
    ):
        raise InputError("--separate-documents needs an end-of-text token, and the tokenizer and the config have none.")
    return -1 if eos is None else eos  # Rows mark their own ends.


def _has_same_origin(stored: dict[str, Any], settings: Settings, sources: DataSources, training: Corpus | None) -> bool:
    """Says whether other ids come from the same data, because a later release reads it more correctly."""
    if not training or not stored.get("data_fingerprint"):
        return False
    if "data_origin" in stored:
        return bool(stored["data_origin"] == training.origin)
    # The checkpoint knows only names. One file of ids with no header can be read in only one way.
    first = sources.training[0]
    if not (is_text(first) or sources.training[1:] or _may_have_a_header(first, training)):
        return False

    def last_parts(value: Any) -> list[str]:
        listed = value if isinstance(value, list | tuple) else [value]
        return [os.path.basename(os.path.abspath(each)) for each in listed if each]

    before = {"data": stored["data"]} | stored.get("settings", {})
    names = before.keys() & {"data", "tokenizer", "chat_template", "text_column", "data_format", "token_dtype"}
    # Files that are still where the checkpoint saw them have not moved, so others of the same names are other data.
    listed = before["data"] if isinstance(before["data"], list) else [before["data"]]
    stayed = {os.path.realpath(path) for path in listed if os.path.isabs(path) and os.path.exists(path)}
    has_all = stayed <= set(map(os.path.realpath, map(os.path.expanduser, settings.data)))
    return has_all and all(last_parts(before[name]) == last_parts(getattr(settings, name)) for name in names)


def _may_have_a_header(source: DataSource, corpus: Corpus) -> bool:
    return source.kind == ".bin" and bool(corpus.files[0].offset or source.files[0].with_suffix(".idx").exists())


def _end_of_text(model: ModelSource, tokenizer: Any) -> int | None:
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        return int(tokenizer.eos_token_id)
    ids = getattr(model.text_config, "eos_token_id", None)
    listed = ids if isinstance(ids, list) else [ids]
    return next((token for token in listed if token is not None and 0 <= token < model.shape.vocabulary), None)


def _default_cache(out: Path) -> Path:
    cache = Path(constants.HF_ASSETS_CACHE) / "tp-autotune"
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    return cache if os.access(nearest, os.W_OK) else out / "tokens"


def _by_epochs(order: Order, step: int, out: Path) -> Order:
    """Makes steps end where epochs do. That order is the same until the first epoch's last step."""
    if step * order.batch > order.rows:
        raise InputError(
            f"{out} was begun with --steps, and has passed its first epoch, so its steps do not end where epochs do. "
            "Go on with --steps."
        )
    return replace(order, whole_epochs=True, short_row=True)


def as_batch(rows: StepRows, shape: ModelShape) -> Batch:
    labels = None if rows.scored is None else np.where(rows.scored, rows.ids, IGNORED)
    batch = read_batch({"input_ids": rows.ids, "labels": labels, "position_ids": rows.positions}, shape)
    return batch if rows.padding is None else replace(batch, padding=torch.from_numpy(rows.padding))
