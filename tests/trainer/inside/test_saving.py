"""What with_plan saves, resumes from, and shows to callbacks and to vLLM."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

from benchmarks.post_training.turns import as_launched
from tests.trainer.inside.jobs import assert_same_weights, figures, make_trainer, save_model, stock_class
from tests.trainer.inside.test_like_stock import ALL_LINEAR, compare
from tests.trainer.reference import assert_close
from trainer import InputError, Plan, RunError, with_plan

PLANS = {
    2: Plan(world_size=2, default={"tp": 2}, zero=1),
    3: Plan(world_size=3, stages=[{"ranks": [0], "layers": 1}, {"ranks": [1, 2], "layers": 1}], zero=3),
    1: Plan(world_size=1),
}


def run(worker, kind, model, out, resumed, planned, options):
    as_launched(worker)
    made = with_plan(stock_class(kind), PLANS[worker.world_size]) if planned else stock_class(kind)
    size = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6 // worker.world_size, "rows": 36}
    trainer = make_trainer(made, kind, model, out, max_steps=5, save_strategy="steps", save_steps=2, **size, **options)
    trainer.train(resumed and str(resumed))
    trainer.save_model()
    return [line["loss"] for line in figures(trainer)[:-1]]


@pytest.mark.parametrize(("kind", "lora"), [("SFT", None), ("DPO", ALL_LINEAR)])
def test_a_job_resumes_on_other_ranks_and_to_and_from_the_stock_trainer(on_ranks, tmp_path, kind, lora):
    def losses(ranks, name, resumed=None, planned=True):
        return on_ranks(ranks, run, kind, model, tmp_path / name, resumed, planned, {"lora": lora})[0]

    model, loader = (
        save_model(tmp_path / "base"),
        AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM,
    )
    unbroken = losses(2, "unbroken")
    assert losses(1, "stock", tmp_path / "unbroken/checkpoint-2", planned=False) == pytest.approx(unbroken, rel=1e-4)
    shutil.rmtree(tmp_path / "unbroken/checkpoint-2")
    assert losses(3, "again", tmp_path / "stock/checkpoint-4") == pytest.approx(unbroken, rel=1e-4)
    assert_same_weights(loader.from_pretrained(tmp_path / "again"), loader.from_pretrained(tmp_path / "unbroken"))


def in_bf16(worker, model, out, optim):
    options = {"model_init_kwargs": {"dtype": "bfloat16"}, "optim": optim}
    unbroken = run(worker, "SFT", model, out / "unbroken", None, True, options)
    assert run(worker, "SFT", model, out / "again", out / "unbroken/checkpoint-2", True, options) == unbroken


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_bnb_8bit"])
def test_a_model_in_bf16_resumes_from_its_masters(on_ranks, tmp_path, optim):
    on_ranks(2, in_bf16, save_model(tmp_path / "base", num_key_value_heads=2, num_attention_heads=4), tmp_path, optim)


def with_callbacks(worker, model, out):
    as_launched(worker)
    seen = []

    class Watching(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.watched = model

        def on_evaluate(self, *_, **__):
            seen.append(self.watched(ids := torch.tensor([[65, 66]]), labels=ids).logits.detach())

    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 9}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}

    def extra():
        return {"callbacks": [Watching()] * (worker.rank == 0) + [transformers.EarlyStoppingCallback(2)]}

    ours = compare(worker, "SFT", model, out, PLANS[2], extra=extra, warmup_steps=0, save_total_limit=2, **options)
    assert (ours.state.global_step, ours.state.best_global_step) == (3, 1)
    assert ours.evaluate()["eval_loss"] == pytest.approx(ours.state.best_metric)
    assert len(seen) == 7 * (worker.rank == 0)
    for stock, own in zip(seen[:3], seen[3:6], strict=True):
        assert_close(own, stock, "logits")


def test_callbacks_see_the_weights_and_early_stopping_ends_with_the_best(on_ranks, tmp_path):
    on_ranks(2, with_callbacks, save_model(tmp_path / "base"), tmp_path / "out")


def unforeseen(worker, model, out):
    as_launched(worker)

    class Norming(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            assert weight.shape == (263, 36) and weight.requires_grad
            weight.norm()

    trainer = make_trainer(with_plan(stock_class("SFT"), PLANS[1]), "SFT", model, out, extra={"callbacks": [Norming()]})
    weight = trainer.model.lm_head.weight
    with pytest.raises(RunError, match="gather_weights"):
        trainer.train()


def test_a_callback_that_reaches_the_weights_in_another_way_gets_an_error_and_never_nan(on_ranks, tmp_path):
    on_ranks(1, unforeseen, save_model(tmp_path / "base"), tmp_path / "out")


def interrupted(worker, model, out):
    as_launched(worker)

    class Interrupting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise KeyboardInterrupt

    for name, made in (("stock", stock_class("SFT")), ("ours", with_plan(stock_class("SFT"), PLANS[2]))):
        trainer = make_trainer(made, "SFT", model, out / name, extra={"callbacks": [Interrupting()]})
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        trainer.save_model()
    with pytest.raises(RunError, match="gather_weights"):
        trainer.model.state_dict()
    trainer.gather_weights()
    torch.distributed.barrier()
    for found in (trainer.model, transformers.AutoModelForCausalLM.from_pretrained(out / "ours")):
        assert_same_weights(found, transformers.AutoModelForCausalLM.from_pretrained(out / "stock"))


def test_an_interrupted_job_still_saves_its_weights(on_ranks, tmp_path):
    on_ranks(2, interrupted, save_model(tmp_path / "base"), tmp_path)


def to_vllm(worker, model, out):
    """TRL's own code for sending the weights runs, with no vLLM behind it."""
    from trl.distributed import DistributedBackend
    from trl.generation.vllm_generation import VLLMGeneration

    as_launched(worker)

    def send():
        sent.append({})
        for name, weight in sender._iter_named_params():
            sent[-1][name] = weight.clone()
            whole.append(sum(each.is_contiguous() for each in trained))

    class Sending(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            send()

    for lora in (None, ALL_LINEAR):
        sent = []
        for made in (stock_class("SFT"), with_plan(stock_class("SFT"), PLANS[2])):
            trainer = make_trainer(
                made, "SFT", model, out, lora, {"callbacks": [Sending()]}, max_steps=1, warmup_steps=0
            )
            sender, whole = object.__new__(VLLMGeneration), []
            sender.model, sender._dist = (
                trainer.model,
                DistributedBackend(SimpleNamespace(state=trainer.accelerator.state)),
            )
            trainer.use_vllm, trainer.vllm_generation = True, sender
            trained = [each for each in trainer.model.parameters() if each.requires_grad]
            trainer.train()
        assert list(sent[0]) == list(sent[1]) and max(whole) == (2 if lora else 1)
        for name, weight in sent[1].items():
            assert_close(weight, sent[0][name], name)


def test_vllm_gets_the_weights_one_at_a_time(on_ranks, tmp_path):
    on_ranks(2, to_vllm, save_model(tmp_path / "base"), tmp_path / "out")


def refusing(worker, model, out):
    class Logits(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.mean()

    class NoLabels(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).logits.mean()

    class Penalty(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + model.lm_head.weight.norm()

    for kind, stock, options, cause in (
        ("SFT", None, {"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        ("SFT", None, {"extra": {"compute_metrics": print}}, "compute_metrics. It needs the full logits"),
        ("Trainer", None, {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ("Trainer", None, {"fsdp": True}, "fsdp"),
        ("Trainer", None, {"optim": "galore_adamw"}, "galore_adamw"),
        ("DPO", None, {"sync_ref_model": True}, "sync_ref_model"),
        ("GRPO", None, {"entropy_coef": 0.1}, "entropy_coef"),
    ):
        with pytest.raises(InputError, match=cause):
            make_trainer(with_plan(stock or stock_class(kind), PLANS[1]), kind, model, out, **options)
    start = transformers.AutoModelForCausalLM.from_pretrained(model)
    late = (Logits, 1, "'logits'"), (NoLabels, 1, "the logits"), (Logits, 2, "for 2 ranks"), (Penalty, 1, "parameters")
    for stock, plan, cause in late:
        trainer = make_trainer(with_plan(stock, PLANS[plan]), "Trainer", model, out)
        with pytest.raises(InputError, match=cause):
            trainer.train()
        assert_same_weights(trainer.model, start)

    class Freezing(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            return [each.grad.zero_() for each in model.lm_head.parameters()]

    planned = with_plan(transformers.Trainer, PLANS[1])
    with pytest.raises(InputError, match="Freezing"):
        make_trainer(planned, "Trainer", model, out, extra={"callbacks": [Freezing()]}).train()
    patched = make_trainer(planned, "Trainer", model, out)
    patched.model.forward = lambda input_ids, **_: None
    with pytest.raises(InputError, match="own forward"):
        patched.train()
    with pytest.raises(InputError, match="_clip_grad_norm"):
        with_plan(type("Clipping", (transformers.Trainer,), {"_clip_grad_norm": lambda *_: None}), PLANS[1])
    outside = {"optimizers": (torch.optim.SGD(start.parameters()), None)}
    with pytest.raises(InputError, match="outside the model"):
        make_trainer(with_plan(Logits, PLANS[1]), "Trainer", model, out, extra=outside).train()
    for arguments, keywords in (([trainer], {}), ([Logits, 3], {}), ([Logits, PLANS[1]], {"trials": 1})):
        with pytest.raises(InputError, match="plan"):
            with_plan(*arguments, **keywords)


def test_what_cannot_be_honoured_is_refused_by_name_and_the_model_stays_as_it_was(on_ranks, tmp_path):
    on_ranks(1, refusing, save_model(tmp_path / "base"), tmp_path / "out")
