"""Opens a run's data, and gives the batches that its ranks read."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import constants

from trainer.batch import Batch, read_batch
from trainer.data.batches import SCANNED_TOKENS, Batches, StepRows
from trainer.data.corpus import Bar, Corpus, DataOptions, Tokens, is_text, open_data, tokenized
from trainer.data.documents import DocumentBatches, DocumentOrder, index_documents
from trainer.data.held_out import truly_held_out
from trainer.data.mix import Mix
from trainer.data.order import Order
from trainer.data.packing import ID_BITS, IGNORED
from trainer.data.reading.kinds import PLAIN
from trainer.data.reading.sources import DataSource
from trainer.errors import InputError
from trainer.files import nearest_existing
from trainer.layout.shape import ModelShape
from trainer.models.source import ModelSource
from trainer.plan import MAX_STEP_TOKENS
from trainer.run.config.finding import DataSources, end_of_text
from trainer.run.config.mixing import FIRST_STAGE, MIX, POSITIONS, mix_identity, mixed, new_stage, short_names
from trainer.run.config.settings import Settings
from trainer.step_size import StepSize

NO_DATA = "random tokens"


class HeldOut(NamedTuple):
    name: str
    corpus: Corpus
    order: Order | DocumentOrder
    shared_tokens: int  # So many of its tokens were found in the training data.
    is_trained_on: bool  # All of them were, which only `--unusable keep` allows.


@dataclass(frozen=True)
class RunData:
    training: Corpus | None  # None means random tokens.
    order: Order | DocumentOrder | None
    separator: int | None
    identity: dict[str, Any]  # The run's checkpoints store this.
    held_out: Sequence[HeldOut] = ()
    mix: Mix | None = None
    pairs: bool = False
    passed_over: tuple[Path, ...] = ()  # These lie in the data's folders, and are not read.
    batches_change: bool = False  # The run resumes, and had other ids from the same data.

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
        parts: list[Any] = [*(self.mix.sources if self.mix else ()), *self.held_out]
        orders, corpora = (
            [self.order, *(each.order for each in parts)],
            [self.training, *(each.corpus for each in parts)],
        )
        edges = [order.path for order in orders if isinstance(order, DocumentOrder)]
        return list(dict.fromkeys([file.path for corpus in corpora if corpus for file in corpus.files] + edges))

    def batches(self) -> Batches | DocumentBatches | None:
        return self.batches_of(self.training, self.order) if self.training and self.order else None

    def batches_of(self, corpus: Corpus, order: Order | DocumentOrder) -> Batches | DocumentBatches:
        if isinstance(order, DocumentOrder):
            return DocumentBatches(corpus, order)
        return Batches(corpus, order, self.separator)

    def progress(self, steps: int) -> dict[str, Any]:
        """Returns what a checkpoint stores of a mix after so many steps, so that a later mix can go on from there."""
        if not (self.mix and self.order):
            return {}
        return {POSITIONS: self.identity[MIX]["starts"] | self.mix.positions(self.order.taken(steps))}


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
        eos=end_of_text(model, tokenizer),
        reading=sources.reading(sources.keeps_apart(model, tokenizer, in_tokens)),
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
    options = _options(sources, model, sources.tokenizer(model), StepSize(None, 0, int(in_tokens)), out, bar)
    for name, files, _ in (*sources.parts, *sources.sets):
        if all(map(is_text, files)):
            sources.tokens[name] = tokenized(files, options)
    return {name: tokens for name, tokens in sources.tokens.items() if tokens.chats}


def longest_text(sources: DataSources, model: ModelSource, out: Path, bar: Bar) -> int:
    """Returns the length of the training data's longest document, if that is text or ids, within the model's own."""
    size = StepSize(None, model.longest or MAX_STEP_TOKENS, 1)
    options = replace(
        _options(sources, model, sources.tokenizer(model), size, out, bar), known=sources.tokens, seq_len=1
    )
    separator, whole = _separator(model, options, sources), replace(options, seq_len=size.seq_len)
    corpora = (open_data(name, files, options)[0] for name, files, _ in sources.parts)
    return max(DocumentOrder(index_documents(corpus, separator, whole), 1, 0).longest()[1] for corpus in corpora)


def with_added_tokens(model: ModelSource, sources: DataSources, out: Path, bar: Bar) -> ModelSource:
    """Grows the vocabulary to the tokenizer's, if the data has a token that was added past its end.

    Some tokenizers come with such a token, and their models must stay as they are unless it is used.
    """
    if not sources.has_text or (tokenizer := sources.tokenizer(model)) is None:
        return model
    rows, added = model.shape.vocabulary, set(tokenizer.get_added_vocab().values())
    if not (past := {index for index in tokenizer.get_vocab().values() if index >= rows}) or not past <= added:
        return model
    options = _options(sources, model, tokenizer, StepSize(None, 0, int(sources.pairs)), out, bar)
    for _, files, _ in (*sources.parts, *sources.sets):
        if all(map(is_text, files)) and (tokens := tokenized(files, options)).path.stat().st_size:
            ids = np.memmap(tokens.path, tokens.dtype, "r")
            parts = (ids[at : at + SCANNED_TOKENS].astype("<u4") for at in range(0, len(ids), SCANNED_TOKENS))
            if any((part & ID_BITS).max() >= rows for part in parts):
                return model.with_vocabulary(max(past) + 1)
    return model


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
    new_mix: bool = False,
) -> RunData:
    """Opens the data in steps. `earlier` is the step and the identity of the checkpoint that the run resumes from.

    With `new_mix`, that run may have had other data.
    """
    (rows, seq_len, tokens), (step, stored) = size, earlier
    stored = stored if "data_fingerprint" in stored else {}  # A script's checkpoint knows nothing of the data.
    if sources.pairs and not tokens:
        raise InputError("DPO packs its pairs into a step that is sized in tokens. Use --batch-tokens.")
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

    opened = [open_data(name, files, options, settings.eval_fraction or 0) for name, files, _ in sources.parts]
    corpora = [corpus for corpus, _ in opened]
    fingerprint, origin = mix_identity(sources.parts, corpora)
    changed = bool(stored) and stored.get("ids_fingerprint", stored.get("data_fingerprint")) != fingerprint
    is_same_run = bool(stored) and (not changed or _has_same_origin(stored, settings, sources, corpora, origin))
    moves = bool(new_mix and stored and corpora) and not is_same_run
    if moves and bool(stored.get("pairs")) != sources.pairs:
        raise InputError(f"--new-mix cannot move {out} to or from DPO. Start a new run from its result.")
    training, order, mix, stage = next(iter(corpora), None), None, None, {}
    whole_epochs = stored.get("whole_epochs", False) if stored else bool(training and training.chats)
    short_row = stored.get("short_row", whole_epochs) if stored else True
    if corpora and (moves or MIX in stored or sources.parts[0].share):
        if settings.epochs:
            raise InputError("The sources of a mix each have epochs of their own. Say where it ends with --steps.")
        orders = [order_of(corpus, settings.seed, whole_epochs, short_row) for corpus in corpora]
        stage = {MIX: new_stage(step, stored, corpora, orders) if moves else stored.get(MIX, FIRST_STAGE)}
        mix, order = mixed(sources.parts, corpora, orders, stage[MIX])
        training = mix.joined(fingerprint or "", origin or "")
    elif training:
        order = order_of(training, settings.seed, whole_epochs, short_row)
        if settings.epochs and isinstance(order, Order) and not whole_epochs:
            order = _by_epochs(order, step, out)

    given = [(part.name, own) for part, (_, own) in zip(sources.parts, opened, strict=True) if own]
    given += [(name, open_data(name, files, options)[0]) for name, files, _ in sources.sets]
    held_out = []
    for (name, corpus), short_name in zip(given, short_names([name for name, _ in given]), strict=True):
        rest, shared = corpus, 0
        for trained in corpora:
            rest, found = truly_held_out(name, trained, rest, options)
            shared += found
        held_out.append(HeldOut(short_name, rest, order_of(rest, 0), shared, bool(shared) and rest is corpus))
    identity = {
        "data": " ".join(settings.data) or NO_DATA,
        "data_fingerprint": stored.get("data_fingerprint")
        if is_same_run or moves
        else fingerprint,  # It names the run.
        "ids_fingerprint": fingerprint,
        "data_origin": origin,
        "model_length": options.model_length,
        "whole_epochs": isinstance(order, Order) and order.whole_epochs,
        "short_row": isinstance(order, Order) and order.short_row,
    }
    identity |= stage | ({"pairs": True} if sources.pairs else {})
    beside = tuple(path for source in sources.training for path in source.beside)
    return RunData(training, order, separator, identity, held_out, mix, sources.pairs, beside, changed and not moves)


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


def _has_same_origin(
    stored: dict[str, Any], settings: Settings, sources: DataSources, corpora: list[Corpus], origin: str | None
) -> bool:
    """Says whether other ids come from the same data, because a later release reads it more correctly."""
    if not corpora or not stored.get("data_fingerprint"):
        return False
    if "data_origin" in stored:
        return bool(stored["data_origin"] == origin)
    # The checkpoint knows only names. One file of ids with no header can be read in only one way.
    first = sources.training[0]
    if not (is_text(first) or sources.training[1:] or _may_have_a_header(first, corpora[0])):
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


def _default_cache(out: Path) -> Path:
    cache = Path(constants.HF_ASSETS_CACHE) / "tp-autotune"
    return cache if os.access(nearest_existing(cache), os.W_OK) else out / "tokens"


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
