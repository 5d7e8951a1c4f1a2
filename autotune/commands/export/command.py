"""`autotune export`: chooses a plan, and writes it under comments that explain it."""

import hashlib
import math
import os
import sys
from pathlib import Path

from autotune.export.choose import choose
from autotune.export.megatron import MEGATRON
from autotune.export.mesh import ExportJob, Mesh
from autotune.export.nemo import NEMO
from autotune.export.torchtitan import TORCHTITAN
from autotune.planner.space import WHOLE
from trainer.errors import InputError, RunError
from trainer.files import require_replaceable, require_writable, write_text
from trainer.layout.resolving import resolve
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.config.prepare import model_of

TARGETS = {"megatron": MEGATRON, "nemo": NEMO, "torchtitan": TORCHTITAN}


def export(plan: Plan, target: str, model: str | None, out: Path | None, storage: str | None, trusted: bool) -> None:
    if out:
        require_replaceable(out, _is_export, "an earlier export as it was written")
    lines, text = render(plan, target, model_of(plan, model, trusted, weights=False), storage)
    if out is None:
        sys.stdout.write(text)
        return
    require_writable(out.parent)
    try:
        write_text(out, text)
    except OSError as error:
        raise RunError(f"The export could not be written to {out}: {error.strerror}. Choose another --out.") from error
    print(*lines, _printable(f"Wrote {out}."), sep="\n")


def render(plan: Plan, name: str, source: ModelSource, storage: str | None = None) -> tuple[list[str], str]:
    """Returns the explanation's lines, and the text of the file, which starts with them."""
    if plan.lora:
        raise InputError(f"{plan.origin}: is for LoRA, and an export states only the training of every weight.")
    if not (size := plan.size):
        raise InputError(f"{plan.origin}: an export needs seq_len and global_batch, or batch_tokens. Add them.")
    layout = resolve(plan, source.shape)
    replicas = min(len(layout.groups[block.name]) for block in source.shape.blocks if block.mixes_sequence)
    rows = size.global_batch or math.ceil(size.in_rows(1, has_documents=False)[0] / replicas) * replicas
    target, job = TARGETS[name], ExportJob(source, plan.world_size, size.seq_len, rows)
    target.write(Mesh(job, WHOLE, WHOLE, (len(source.shape.layers),)))  # A model that it lacks is refused first.
    chosen, account = choose(plan, job, target, storage)
    notes, body = target.write(chosen)
    if size.batch_tokens:
        account.append(
            f"The plan has {size.words}. The export has {rows:,} rows of that length in their place, "
            f"which is {rows * size.seq_len / size.batch_tokens:.2f} times as many tokens. Each replica needs a row."
        )
    if unused := [name for name, value in (("torch.compile", plan.compile), ("fallbacks", plan.fallbacks)) if value]:
        account.append(f"Not exported: {' and '.join(unused)}.")
    lines = [
        f"{plan.origin} for {target.name}: {source.name} ({source.shape.summary}).",
        f"Exported: {chosen.words}.",
        *account,
        f"Any time here is of tp-autotune's own trainer. Nothing was timed in {target.name}, whose speed and memory "
        "differ.",
        *notes,
    ]
    lines = list(map(_printable, lines))
    if any("\ud800" <= character <= "\udfff" for character in body):
        raise InputError(f"The model's path {source.name!a} is not UTF-8, so a script cannot hold it. Rename it.")
    return lines, _signed("".join(f"# {line}\n" for line in lines) + "\n" + body)


def _printable(text: str) -> str:
    """Escapes every character that could end a comment or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _signed(text: str) -> str:
    """Python takes an encoding from a comment in the first two lines, so those hold nothing of the user's."""
    return f"# Written by autotune export ({hashlib.sha256(text.encode()).hexdigest()[:12]}).\n#\n{text}"


def _is_export(path: Path) -> bool:
    """Says whether the file is an export that nobody has edited."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(2**20)
    return text == _signed(text.split("\n", 2)[-1])
