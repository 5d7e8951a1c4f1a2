from pathlib import Path

from autotune.commands.early import require_named
from autotune.commands.options import TRUST, register
from trainer.errors import InputError
from trainer.run.config.declare import declare, options_of
from trainer.run.config.settings import DATA, LORA, STEP, Settings, data_settings
from trainer.workers.launched import launched


def profile(
    out: Path = declare(None, "The profile to write."),
    logs: tuple[Path, ...] = declare((), "Logs of nccl-tests.", "none", positional=True, metavar="[LOG]..."),
    from_nccl_tests: bool = declare(False, "Read the logs, and measure nothing.", on_only=True),
    op: tuple[str, ...] = declare((), "The collective of logs that name none, once or for each.", "none"),
    skip_failed: bool = declare(False, "Keep the whole tests of logs that also have failed ones.", on_only=True),
    settings: Settings = options_of(Settings, "model", "nproc", STEP, DATA, LORA, "families"),
    trust_remote_code: bool = TRUST,
) -> None:
    """Measure the blocks of a --model, the collectives and the devices. Or read collectives from nccl-tests' logs."""
    data_settings(vars(settings)), settings.lora()  # These refuse options that do not go together.
    measures = settings != Settings(families=settings.families)
    if from_nccl_tests and logs and not measures:
        from autotune.commands.profile.logs import import_logs

        return import_logs(logs, op, skip_failed, out)
    if from_nccl_tests or logs or op or skip_failed or settings.model is None:
        raise InputError("Give --model and its options, or --from-nccl-tests with at least one log, and not both.")
    with launched(out.parent) as cluster:
        require_named(vars(settings))
        from autotune.commands.profile import command

        register(settings.families)
        command.profile(cluster, settings.model, settings, out, trust_remote_code)
