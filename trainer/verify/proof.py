"""Gives a model with no table the first guess under which a shrunken copy of it passes the check, on CPU ranks.

A registered table is proved in the same way.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.errors import InputError, RunError, one_line
from trainer.layout.ranges import partition
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout, stage_ranks
from trainer.models.configs import on_meta
from trainer.models.describe import describe
from trainer.models.parts import text_config
from trainer.models.tiers import Proof
from trainer.plan import BlockOptions, StepOptions
from trainer.tables import Family, Traits
from trainer.verify.cases import Case
from trainer.verify.check import TOLERANCE, Verification, compare_case
from trainer.verify.compare import Errors, compare
from trainer.verify.infer import candidates
from trainer.verify.shrink import noisy_model, shrunken
from trainer.verify.trace import Trace
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

RANKS, SEQ_LEN, SILENCE_S = 3, 13, 120
ALL, UNEVEN, APART = (range(3),), (range(2), range(2, 3)), partition(range(3), 3)


def prove(model_class: Any, config: Any, supervisor: Supervisor, log: Path, given: Family | None = None) -> Proof:
    """With a `given` table, only that is tried. If it passes, it comes back with what was found of it."""
    try:
        small = shrunken(model_class, config)
        trace = Trace(noisy_model(model_class, small))
        tables = [given] if given else list(candidates(trace))
    except Exception as error:  # Whatever a model's code raises.
        unknown = f"It fails in a trial: {type(error).__name__}: {one_line(error)}"
        return Proof(failures=(str(error) if isinstance(error, InputError) else unknown,))
    whole, copy, failures = on_meta(model_class, config), on_meta(model_class, small), []
    run = partial(supervisor.call, _compare_rank, model_class, small, device_type="cpu", log=log, silence_s=SILENCE_S)

    def fault(case: Case) -> str:
        try:
            return Verification(compare_case(run, case, 0, TOLERANCE)[0], [], 0).findings
        except RunError as error:
            return str(getattr(error, "reason", error))

    for table in tables:
        try:
            describe(whole, table)
            if given:
                _require_same_head(copy, given, trace)
            flat, staged, chunked = _cases(describe(copy, table))
        except InputError as error:
            failures.append(f"{_tier(table)}: {error}")
            continue
        if words := next(filter(None, map(fault, flat)), ""):
            failures.append(f"{_tier(table)}: {words}")
            continue
        found = table.found or Traits()
        pipelines, chunks = bool(staged and not fault(staged)), found.whole or not fault(chunked)
        found = replace(found, pipelines=pipelines, chunks=chunks)
        return Proof(table=replace(table, found=found), failures=tuple(failures))
    if not given and getattr(text_config(config), "output_router_logits", False):
        failures[-1] += " Its router's auxiliary loss may be the cause: set output_router_logits to false."
    return Proof(failures=tuple(failures))


def _require_same_head(model: Any, table: Family, trace: Trace) -> None:
    """A small copy's logits are too small to meet a cap, so the comparison could miss one that the table lacks."""
    fields: Any = trace.head()
    if fields is None:
        raise InputError("Its forward changes the logits in a way that no table describes.")
    stated = describe(model, table)
    shown = describe(model, replace(table, **dict.fromkeys(("logit_divisor", "logit_factor", "logit_cap")) | fields))
    if (stated.logit_scale, stated.logit_cap) != (shown.logit_scale, shown.logit_cap):
        raise InputError(f"Its forward has {fields or 'no scale or cap'} for the logits, which the table does not say.")


def _tier(table: Family) -> str:
    if not table.found:
        return "It fails on a shrunken copy"
    if table.found.own_ends:
        return "Its own head fails too"
    return "Whole layers fail" if table.found.whole else "An inferred table fails"


def _compare_rank(worker: Worker, model_class: Any, config: Any, case: Case, seed: int) -> Errors:
    return compare(worker, noisy_model(model_class, config), case, seed)


def _cases(shape: ModelShape) -> tuple[list[Case], Case | None, Case]:
    """Returns the cases that must pass, a pipeline, and one with chunks, where a rank has two sequences a pass.

    In the first, sequences lie across ranks. The second has ZeRO, recomputation, and a rank with no token.
    """

    def case(rows: int, wanted: dict[str, Any], options: BlockOptions, stages: Any = None) -> Case:
        ranks = stage_ranks(shape, stages or [(range(RANKS), len(shape.layers))])
        groups = {}
        for block in shape.blocks:
            own = (ranks[block.name],) if stages else wanted[block.kind]
            covering = (each for each in (own, UNEVEN) if (each[0][0], each[-1][-1]) == (own[0][0], own[-1][-1]))
            fitting = (each for each in covering if max(map(len, each)) <= block.units)
            groups[block.name] = next(fitting, partition(ranks[block.name], len(ranks[block.name])))
        chosen = {b.name: options if b.layer is not None else options._replace(recompute=False) for b in shape.blocks}
        seq_len = min(SEQ_LEN, shape.max_positions or SEQ_LEN)
        return Case(Layout(shape, groups, chosen, StepOptions(micro_batches=2)), rows, seq_len)

    wide = {"embed": ALL, "attn": ALL, "mlp": UNEVEN, "head": ALL}
    flat = [
        case(7, wide, BlockOptions()),
        case(3, {"embed": UNEVEN, "attn": APART, "mlp": UNEVEN, "head": UNEVEN}, BlockOptions(recompute=True, zero=3)),
    ]
    half = len(shape.layers) // 2
    stages = [(range(1), half), (range(1, RANKS), len(shape.layers) - half)]
    staged = case(3, {}, BlockOptions(), stages) if shape.pipelines and half else None
    return flat, staged, case(4 * RANKS, wide, BlockOptions(chunks=2))
