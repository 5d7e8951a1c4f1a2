import time
from dataclasses import dataclass
from pathlib import Path

from autotune.commands.early import require_named
from autotune.commands.options import MODEL, STORAGE, TRUST, Given
from trainer.run.config.declare import declare, options_of
from trainer.run.config.settings import DATA, LORA, STEP, Settings
from trainer.units import parse_seconds
from trainer.workers.launched import launched

EXIT_S = 2.0
TRIAL_TIMEOUT_WORDS = "60s, plus 20 predicted steps, the weights at 50 MB/s, and 10m to compile"


@dataclass(frozen=True)
class SearchOptions:
    trials: int = declare(12, "The most plans to try, counting those of earlier starts.")
    budget_s: float | None = declare(None, "The time within which to be done.", parse=parse_seconds)
    profile: Path | None = declare(None, "A profile to reuse.", "measure one")
    out: Path | None = declare(None, "The search's folder.", "runs/tune-MODEL")
    trial_timeout_s: float | None = declare(
        None, "A trial has hung if no step ends for this long.", TRIAL_TIMEOUT_WORDS, parse=parse_seconds
    )
    compile: bool | None = declare(None, "Try the best plans with torch.compile.", "on for GPUs")
    mtbf_s: float | None = declare(None, "Rank plans by goodput at this time between failures.", parse=parse_seconds)
    start_from: Path | None = declare(None, "A plan to try first, with its alternatives.", once=True)


OPTIONS = options_of(SearchOptions)
OPTIONS += options_of(
    Settings, STEP, DATA, LORA, "nproc", "memory_limit_bytes", "host_memory_bytes", "seed", "families"
)


def run(
    model: str = MODEL, given: Given = OPTIONS, storage: str | None = STORAGE, trust_remote_code: bool = TRUST
) -> None:
    """Search by real trials, and write the fastest plan. The same command again resumes."""
    keywords = {each.key: given[each.name] for each in OPTIONS if each.name in given}
    with launched(given.get("out", Path("runs"))) as cluster:
        started = time.monotonic()
        require_named(given | {"model": model})
        from autotune.tuner.tune import tune

        if budget_s := given.get("budget_s"):  # The imports have taken some of it, and the exit will.
            keywords["budget"] = max(budget_s - (time.monotonic() - started) - EXIT_S, 0.001)
        tune(model, storage=storage, trust_remote_code=trust_remote_code, _cluster=cluster, **keywords)
