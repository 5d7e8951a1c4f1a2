"""What happens when a run is started at its last step: it can only confirm the result, or write it."""

from contextlib import suppress

from safetensors import SafetensorError, safe_open

from trainer.errors import InputError
from trainer.models.files.hub import ADAPTER
from trainer.models.files.stored import weight_files
from trainer.models.files.tokenizer_files import TOKENIZER_CONFIG
from trainer.models.lora.peft_form import ADAPTER_WEIGHTS
from trainer.run.config.prepare import TrainingJob
from trainer.run.config.stored_settings import StoredSettings
from trainer.run.records.journal import run_fingerprint
from trainer.run.records.ledger import load_account
from trainer.run.results.model_assets import CONFIG, GENERATION

# These say how a run is carried out and watched, and change none of its results. Any other setting may.
OPERATING = {
    *("plan", "nproc", "tune", "spares", "families", "profile", "data_cache"),
    *("memory_limit_bytes", "host_memory_bytes"),
    *("checkpoint_every", "keep_checkpoints", "eval_every", "eval_batches", "keep_best", "tensorboard", "wandb"),
    *("hang_timeout_s", "rejoin_after_s", "rebalance", "compare_every", "audit_every"),
}
# The data's fingerprint vouches for these.
BY_CONTENTS = {"data", "random_tokens", "data_format", "text_column", "token_dtype"}
# A result does not load as it was trained without these. Whether it has any other file is up to its user.
LOADED = {CONFIG, ADAPTER, GENERATION, TOKENIZER_CONFIG, "tokenizer.json", "chat_template.jinja"}


def require_same_training(
    job: TrainingJob, stored: StoredSettings, changes: dict[str, str], in_config: list[str]
) -> None:
    """Refuses a setting that no step would use. `changes` are those of the options, and `in_config` the model's."""
    unused = [
        words for name, words in changes.items() if name not in OPERATING | BY_CONTENTS and not stored.has_moved(name)
    ]
    if unused := unused + in_config:
        raise InputError(
            f"{job.out} is complete at step {job.first_step}, so no step would be made with the new settings: "
            f"{'; '.join(unused)}. To train with them from the start, choose another --out. To train on with them, "
            f"raise {'--epochs' if job.settings.epochs else '--steps'}."
        )


def has_result(job: TrainingJob) -> bool:
    """Whether the model or the adapter is there, whole, and of the run's last step.

    The ledger says that a start has finished only after that start has saved its result.
    """
    folder = job.result
    with suppress(InputError, OSError, SafetensorError):
        account = load_account(job.out)
        ending = account.ending and (account.run, account.ending.how, account.ending.steps)
        weights = [ADAPTER_WEIGHTS] if job.source.lora else weight_files(folder)
        for name in weights:
            safe_open(folder / name, "pt")  # It refuses a file that is cut short.
        code = [f"{job.source.module.rpartition('.')[2]}.py"] if job.identity["own_code"] else []
        others = job.asset_files.keys() & {*LOADED, *code}
        whole = bool(weights) and all((folder / name).exists() for name in others)
        return whole and ending == (run_fingerprint(job), "finished", job.first_step)
    return False
