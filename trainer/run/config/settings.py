"""The settings of a training run. Each is an option of `autotune train`, and other commands share some of them."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainer.errors import InputError
from trainer.limits import Sizes, parse_host_memory, parse_limits
from trainer.plan import Lora, Quantize, lora_of
from trainer.run.config.declare import declare, option, options_of
from trainer.run.config.schedule import RateSchedule, ScheduleName
from trainer.units import parse_betas, parse_seconds, part_of

EVAL_EVERY, LEAST_EVAL_EVERY = 100, 5
WSD_DECAY_RATIO, DPO_BETA, ROUTER_BIAS_RATE = 0.1, 0.1, 1e-3
FROM_RANDOM, FULL, LORA = "training from random weights", "a full fine-tune", "LoRA"
DPO, DPO_LORA = "DPO", "DPO with LoRA"
DEFAULT_RATES = {FROM_RANDOM: 3e-4, FULL: 1e-5, LORA: 1e-4, DPO: 1e-6, DPO_LORA: 1e-5}
RATE_WORDS = ", ".join(f"{rate:g} for {kind}" for kind, rate in DEFAULT_RATES.items())
MODEL_HELP = "A Hub id, a model folder, a config file (random weights) or 'demo'."
# With LORA, these are the groups of options. `run`, `profile` and `plan` take them too, to time or price the same job.
DATA, STEP = "Data", "Step size"


@dataclass(frozen=True)
class Settings:
    steps: int = declare(0, "The step to end at.", "set by --epochs", low=1)
    epochs: float | None = declare(None, "The epochs to end after, such as 2 or 0.5, in place of --steps.", low=0)
    plan: Path | None = declare(None, "The plan to train under.", "tune on the run's own steps")
    tune: bool = declare(
        True,
        "With no --plan, --no-tune keeps the whole model on each rank.",
        "on from 25 steps, or if the model needs a plan to fit",
    )
    model: str | None = declare(None, MODEL_HELP, "the one that the plan or the checkpoint names")
    families: Path | None = declare(None, "A Python file that calls trainer.register_family.", once=True)
    optimizer: Literal["adamw", "muon"] = declare("adamw", "muon is for the layers' matrices, with AdamW for the rest.")
    lr: float | None = declare(None, "The peak learning rate.", RATE_WORDS, low=0)
    betas: str = declare("0.9,0.999", "AdamW's two betas.", parse=parse_betas)
    eps: float = declare(1e-8, "AdamW's epsilon.", low=1e-30)
    schedule: ScheduleName | None = declare(None, "How the rate decays.", "cosine with --decay-steps, else constant")
    warmup_steps: int = declare(0, "Steps of linear warm-up.", low=0)
    warmup_ratio: float | None = declare(None, "The warm-up as a share of the schedule's steps.", low=0, high=1)
    decay_steps: int | None = declare(None, "The step at which the schedule ends.", "the run's last", low=1)
    decay_ratio: float | None = declare(None, "The share in which wsd decays.", str(WSD_DECAY_RATIO), low=0, high=1)
    min_lr: float | None = declare(None, "The rate after the decay.", "a tenth of --lr for cosine, else 0", low=0)
    weight_decay: float = declare(0.0, "Weight decay of the matrices, and not of norms and biases.", low=0)
    max_grad_norm: float = declare(1.0, "Clip the gradient to this norm. 0 turns that off.", low=0)
    dpo_beta: float | None = declare(None, "DPO's beta, for pairs of answers.", str(DPO_BETA), low=1e-6)
    router_bias_rate: float | None = declare(
        None, "The step of the experts' routing bias.", f"{ROUTER_BIAS_RATE:g} from random weights, else 0", low=0
    )
    seed: int = declare(0, "Seeds weights, data order and simulations.", low=0, high=2**32 - 1)
    random_tokens: bool = declare(False, "Train pretrained weights with no --data. It ruins them.", on_only=True)

    data: tuple[str, ...] = declare(
        (), "A file, glob, folder or Hub dataset. NAME:0.3 gives its weight in a mix.", "random tokens", group=DATA
    )
    data_format: Literal["text", "chat", "pairs"] | None = declare(
        None, "If a row can be read in several ways.", "by the columns", group=DATA
    )
    data_cache: Path | None = declare(None, "Holds tokenized data.", "$HF_HOME/assets/tp-autotune", group=DATA)
    separate_documents: bool | None = declare(
        None, "Keep attention within each document.", "on for text, and with --batch-tokens", group=DATA
    )
    text_column: str = declare("text", "The column that holds the documents.", group=DATA, once=True)
    tokenizer: str | None = declare(None, "A Hub id or a folder.", "the model's", group=DATA)
    chat_template: Path | None = declare(None, "A Jinja file.", "the tokenizer's", group=DATA)
    token_dtype: Literal["uint16", "uint32", "int64"] | None = declare(
        None,
        "The type of a .bin file's ids.",
        "its header's, else uint16 if the vocabulary fits, else uint32",
        group=DATA,
    )
    overlong: Literal["cut", "drop", "split"] | None = declare(
        None, "For chats and pairs that are too long.", "refuse", group=DATA
    )
    unusable: Literal["drop", "keep"] | None = declare(None, "For untrainable rows and files.", "refuse", group=DATA)
    eval_data: tuple[str, ...] = declare((), "A held-out set, in any format of --data.", "none")
    eval_fraction: float | None = declare(None, "The share of --data to hold out.", group=DATA)
    eval_every: int | None = declare(
        None, "Steps between evaluations.", f"a quarter of the run, from {LEAST_EVAL_EVERY} to {EVAL_EVERY}", low=1
    )
    eval_batches: int = declare(20, "The most batches of each held-out set.", low=1)
    keep_best: bool = declare(True, "Keep the weights with the lowest held-out loss in best/.")
    seq_len: int | None = declare(
        None,
        "Tokens in a row, or with --batch-tokens the most in a document.",
        "the plan's; else 1024 on GPUs, 128 on CPUs, 4096 or the profile's for `plan`; more for longer documents",
        group=STEP,
    )
    global_batch: int | None = declare(
        None,
        "Rows in a step.",
        "the plan's; else 4 per GPU, 1 per CPU rank; fewer for longer chats; at most 16M tokens for `plan`",
        group=STEP,
    )
    batch_tokens: int | None = declare(
        None,
        "About so many tokens in a step, in whole documents. It takes the place of --global-batch.",
        "the plan's; else, for chats and tables of documents, as many as the default rows have",
        group=STEP,
    )
    lora_rank: int | None = declare(None, "Train only LoRA adapters, of this rank.", group=LORA)
    lora_alpha: float | None = declare(None, "The scale is this over the rank.", "twice the rank", group=LORA)
    lora_targets: str | None = declare(
        None, "As in q_proj,v_proj.", "all, or in an MoE the mixers'", group=LORA, once=True
    )
    lora_dropout: float = declare(0.0, "The dropout of the adapters' inputs.", low=0, high=0.99)
    adapter: Path | None = declare(None, "A peft adapter to go on from. It gives the model and the LoRA options.")
    quantize: Quantize | None = declare(None, "Hold the frozen matrices in 4 bits.", "as they come", group=LORA)

    checkpoint_every: int | None = declare(None, "Steps between saves.", "the plan's, else 10 minutes", low=1)
    keep_checkpoints: int = declare(3, "How many of the newest checkpoints to keep.", low=1)
    tensorboard: bool = declare(False, "Log to TensorBoard.")
    wandb: bool = declare(False, "Log to Weights & Biases.")
    hang_timeout_s: float | None = declare(
        None, "The run has hung if no step ends for this long.", "10 steps' time, at least 60s", parse=parse_seconds
    )
    rejoin_after_s: float | None = declare(
        None, "Restart a lost worker after this time.", "on `autotune rejoin`", parse=parse_seconds
    )
    rebalance: bool = declare(True, "Move work off slow ranks, and replan for slow links.")
    spares: int = declare(0, "Workers that stand by, besides the ranks, to replace lost ones.", low=0)
    compare_every: int = declare(50, "Steps between checks of replicas for flipped bits; 0 is never.", low=0)
    audit_every: int | None = declare(None, "Repeat every Nth step on other ranks, and compare.", "never", low=1)
    nproc: int | None = declare(
        None, "Ranks, one for each GPU.", "the plan's; else those launched, the visible GPUs, or 2 on CPUs"
    )
    memory_limit_bytes: Sizes | None = declare(
        None,
        "For all ranks, or for each, as in 20GiB,70GiB.",
        "up to 90% of each GPU, or its share of 80% of RAM, or in `train` the plan's",
        parse=parse_limits,
    )
    host_memory_bytes: int | None = declare(
        None,
        "Each host's memory for offloading; 0 is none.",
        "80% of RAM on GPUs, 0 on CPUs, 256GiB in a prediction",
        parse=parse_host_memory,
    )
    profile: Path | None = declare(None, "A profile to tune or replan by.", "the profile.json beside the plan")

    def __post_init__(self) -> None:
        for each in SETTINGS:
            if (value := getattr(self, each.name)) != each.default:
                each.check(value)
        if self.epochs == 0:
            raise InputError("--epochs is 0. Use a number above 0.")
        self._check_schedule()
        if self.batch_tokens is not None and self.global_batch is not None:
            raise InputError("--batch-tokens and --global-batch are two ways to size a step. Leave out one of the two.")
        if self.random_tokens and self.data:
            raise InputError("--random-tokens takes the place of --data. Leave out one of the two.")
        if self.eval_every and not self.evaluates:
            raise InputError("--eval-every needs --eval-data or --eval-fraction.")
        if self.eval_fraction is not None and not 0 < self.eval_fraction < 1:
            raise InputError(f"--eval-fraction is {self.eval_fraction}. Use a number between 0 and 1, such as 0.05.")
        if self.eval_fraction and self.eval_data:
            raise InputError("--eval-fraction and --eval-data both give the held-out data. Leave out one of the two.")
        for name in ("epochs", "eval_fraction"):
            if getattr(self, name) and not self.data:
                raise InputError(f"{option(name)} needs --data.")

    def _check_schedule(self) -> None:
        rates = self.rates
        if self.warmup_steps and self.warmup_ratio is not None:
            raise InputError("--warmup-steps and --warmup-ratio both give the warm-up. Leave out one of the two.")
        if self.decay_ratio is not None and rates.name != "wsd":
            raise InputError("--decay-ratio needs --schedule wsd.")
        if self.decay_steps is not None and rates.name == "constant":
            raise InputError("--decay-steps is where a decay ends, so it cannot go with --schedule constant.")
        is_asked = self.decay_steps or self.warmup_steps or self.warmup_ratio == 1
        if rates.name != "constant" and 0 < rates.end <= rates.warmup and is_asked:
            raise InputError(
                f"{'--decay-steps' if self.decay_steps else 'The last step'} is {rates.end}. It is the step at which "
                f"the decay ends, so it must be after the warm-up's {rates.warmup}."
            )
        if self.min_lr is not None and rates.name == "constant":
            raise InputError("--min-lr is where the decay ends, so it needs --decay-steps or --schedule.")
        if self.min_lr is not None and self.lr is not None and self.min_lr > self.lr:
            raise InputError(f"--min-lr is where the decay ends, so it must not be above --lr, which is {self.lr:g}.")
        if rates.name in ("linear", "wsd") and self.min_lr is None and self.steps > rates.end:
            raise InputError(
                f"The rate is 0 after step {rates.end}, and the run ends at {self.steps}. Raise --decay-steps, or give "
                "--min-lr."
            )

    def lora(self, base: Lora | None = None) -> Lora | None:
        """Returns the adapters to train. What the options leave out comes from `base`."""
        return lora_of(self.lora_rank, self.lora_alpha, self.lora_targets, base)

    @property
    def of_data(self) -> dict[str, Any]:
        """These are the settings of the data that differ from their defaults."""
        return {name: value for name in DATA_SETTINGS if (value := getattr(self, name)) != getattr(Settings, name)}

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_data or self.eval_fraction)

    def evaluates_at(self, step: int) -> bool:
        every = self.eval_every or min(max(math.ceil(self.steps / 4), LEAST_EVAL_EVERY), EVAL_EVERY)
        return self.evaluates and (step % every == 0 or step == self.steps)

    def saves_at(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def compares_at(self, step: int) -> bool:
        return bool(self.compare_every) and step % self.compare_every == 0

    def audits_at(self, step: int) -> bool:
        return self.audit_every is not None and step % self.audit_every == 0

    @property
    def rates(self) -> RateSchedule:
        name = self.schedule or ("cosine" if self.decay_steps else "constant")
        peak, end = DEFAULT_RATES[FROM_RANDOM] if self.lr is None else self.lr, self.decay_steps or self.steps
        least = (peak / 10 if name == "cosine" else 0.0) if self.min_lr is None else self.min_lr
        warmup = self.warmup_steps or part_of(end, self.warmup_ratio or 0)
        decay = part_of(end, WSD_DECAY_RATIO if self.decay_ratio is None else self.decay_ratio)
        return RateSchedule(name, peak, least, warmup, max(end - decay, warmup) if name == "wsd" else warmup, end)

    def lr_at(self, step: int) -> float:
        return self.rates.at(step)


SETTINGS = options_of(Settings)
DATA_SETTINGS = tuple(each.name for each in options_of(Settings, DATA))


def default_folder(model: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(model)))
    return Path(f"runs/train-{path.stem if os.path.isfile(path) else path.name}")


def data_settings(options: Mapping[str, Any], seed: int = 0) -> Settings:
    """Picks the settings of the data from the options of a command that reads data, but does not train on it."""
    values, data = {name: options[name] for name in DATA_SETTINGS}, options["data"]
    names = [] if data is None else data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError(f"data is {data!r:.60}. Give the name of a file, a folder or a dataset, or a list of those.")
    values["data"] = tuple(map(os.fspath, names))
    values |= {name: Path(values[name]) for name in ("data_cache", "chat_template") if values[name]}
    values["tokenizer"] = values["tokenizer"] and os.fspath(values["tokenizer"])
    settings = Settings(seed=seed, **values)
    if settings.of_data and not settings.data:
        raise InputError(f"{option(next(iter(settings.of_data)))} needs --data.")
    return settings
