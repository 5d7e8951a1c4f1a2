"""Chooses a model's table: a built-in or registered one, or else the first that passes the proof, which is cached."""

import copy
import fcntl
import hashlib
import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub import constants

from trainer.errors import InputError, RunError
from trainer.families import FAMILIES
from trainer.files import Record, write_text
from trainer.models.parts import text_config
from trainer.tables import Family

LIMIT_S = 900
# The proof starts ranks of its own, on the CPU, whatever launched this process.
LAUNCHERS = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_", "SLURM_", "GLOO_")
_KNOWN: dict[str, "Proof"] = {}


class Proof(Record):
    version: Literal[1] = 1
    table: Family | None = None
    failures: tuple[str, ...] = ()  # These say why each earlier tier failed.


def table_of(model: Any) -> Family:
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(f"{type(model).__name__} is no transformers model. Load one with AutoModelForCausalLM.")
    if model.get_output_embeddings() is None:
        raise InputError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    table, text_type = FAMILIES.get(model.config.model_type), text_config(model.config).model_type
    if table and text_type in (table.text_types or [text_type]):
        return table
    if (proof := proof_of(type(model), model.config)).table is None:
        raise InputError(
            f"{type(model).__name__} cannot be trained rightly. {proof.failures[-1]} "
            "To write a table for it, see docs/reference/families.md."
        )
    return proof.table


def importable_module(model_class: Any, config: Any) -> str:
    """Returns the name of the module that defines the model, and refuses one that workers cannot import."""
    if "__main__" in (model_class.__module__, type(config).__module__) or "<locals>" in model_class.__qualname__:
        raise InputError(
            f"{model_class.__name__} is defined in the running script or in a function, so workers cannot import it. "
            "Move it and its config class to a module."
        )
    return str(model_class.__module__)


def proof_of(model_class: Any, config: Any, table: Family | None = None) -> Proof:
    """Proves `table`, or else finds one."""
    if (key := _key(model_class, config, table)) in _KNOWN:
        return _KNOWN[key]
    path = Path(constants.HF_ASSETS_CACHE, "tp-autotune", "proofs", f"{key}.json")
    with ExitStack() as stack:
        with suppress(OSError):  # With no cache, each process proves it for itself.
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        with suppress(OSError, ValueError):
            return _KNOWN.setdefault(key, Proof.model_validate_json(path.read_bytes()))
        proof = _prove(model_class, config, table)
        if proof.table:  # A refusal may have been the machine's fault.
            with suppress(OSError, InputError):
                write_text(path, proof.model_dump_json())
    return _KNOWN.setdefault(key, proof)


def _key(model_class: Any, config: Any, table: Family | None) -> str:
    """Hashes all that a proof depends on: the config, and the code of the model, its libraries and the trainer."""
    fields = {
        k: v for k, v in config.to_dict().items() if not k.startswith("_") and k not in ("dtype", "architectures")
    }
    file = Path(sys.modules[importable_module(model_class, config)].__file__ or "")
    code = file.parent.glob("*.py") if model_class.__module__.startswith("transformers") else [file]
    known = [
        model_class.__qualname__,
        repr(table),
        _digest(*sorted(code)),
        _own_digest(),
        torch.__version__,
        transformers.__version__,
    ]
    return hashlib.sha256(json.dumps([fields, known], default=str, sort_keys=True).encode()).hexdigest()[:24]


def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _own_digest() -> str:
    return _digest(*sorted(Path(__file__).parents[1].rglob("*.py")))


def _prove(model_class: Any, config: Any, table: Family | None) -> Proof:
    what = "has a table or code of its own. Proving that" if table else "has no table. Proving one"
    print(f"{config.model_type} {what} on a shrunken copy, which is remembered.", file=sys.stderr)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHERS)}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", "trainer.verify"]
    given = pickle.dumps((model_class, copy.deepcopy(config), table))
    try:
        ended = subprocess.run(command, input=given, env=environment, capture_output=True, timeout=LIMIT_S)
    except subprocess.TimeoutExpired as error:
        raise RunError(f"The proof of {model_class.__name__} did not end in {LIMIT_S} s.") from error
    if ended.returncode:
        cause = "".join(ended.stderr.decode(errors="replace").splitlines()[-1:])
        raise RunError(f"The proof of {model_class.__name__} could not run (status {ended.returncode}): {cause}")
    proof = Proof.model_validate_json(ended.stdout.splitlines()[-1])
    for failure in proof.failures if proof.table else ():
        print(f"  {failure}", file=sys.stderr)
    return proof
