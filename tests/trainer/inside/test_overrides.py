"""with_plan overrides methods that transformers and TRL may change. Each has a case, which fails by its name."""

import inspect

import pytest

from tests.trainer.inside.jobs import stock_class
from trainer.inside.steps import MAKING_THE_LOSS, PLAIN, PREFERENCES
from trainer.inside.subclass import UnderPlan

# Each has the trainer that defines it, a method that calls it, and the arguments that we take by their place or name.
OVERRIDDEN = {
    "create_accelerator_and_postprocess": ("Trainer", "__init__", ""),
    "_validate_args": ("Trainer", "__init__", ""),
    "_move_model_to_device": ("Trainer", "__init__", "model device"),
    "train": ("Trainer", None, None),
    "_wrap_model": ("Trainer", "_prepare_for_training", "model training dataloader"),
    "get_batch_samples": ("Trainer", "_run_epoch", None),
    "training_step": ("Trainer", "_run_epoch", "model inputs num_items_in_batch"),
    "_clip_grad_norm": ("Trainer", "_run_epoch", "model"),
    "_get_grad_norm": ("Trainer", "_run_epoch", "model grad_norm"),
    "_finalize_training": ("Trainer", "_inner_training_loop", None),
    "evaluation_loop": ("Trainer", "evaluate", None),
    "predict": ("Trainer", None, None),
    "save_model": ("Trainer", "_save_checkpoint", "output_dir _internal_call"),
    "_save_optimizer_and_scheduler": ("Trainer", "_save_checkpoint", "output_dir"),
    "_load_optimizer_and_scheduler": ("Trainer", "_prepare_for_training", "checkpoint"),
    "_precompute_ref_logps": ("DPO", "__init__", None),
    "_generate": ("GRPO", "_generate_and_score_completions", None),
}
OURS = {"_shard", "_unshard", "_unsharding", "_sharded", "_foresee", "gather_weights"}


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_an_overridden_method_is_still_called_as_it_was(name):
    kind, caller, arguments = OVERRIDDEN[name]
    method = getattr(stock := stock_class(kind), name)
    assert caller is None or f"self.{name}(" in inspect.getsource(getattr(stock, caller))
    assert arguments is None or list(inspect.signature(method).parameters)[1:] == arguments.split()


def test_each_override_has_a_case_and_the_known_losses_are_where_they_were():
    methods = {name for name, value in vars(UnderPlan).items() if inspect.isfunction(value)}
    assert methods - OURS == OVERRIDDEN.keys()
    known = [stock_class(kind) for kind in ("Trainer", "SFT", "DPO", "KTO")]
    assert [stock.compute_loss.__module__ for stock in known] == [*PLAIN, *PREFERENCES]
    assert all(hasattr(known[-1], name) for name in MAKING_THE_LOSS)
    source = inspect.getsource(known[0]._prepare_for_training)
    assert source.index("self.create_optimizer()") < source.index("self._wrap_model(")
