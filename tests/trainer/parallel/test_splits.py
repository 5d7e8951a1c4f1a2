"""Plans that split blocks by width, by expert and by sequence train the same model as one process."""

import math
import random
from itertools import permutations

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.tiny import SPECIAL, make_model, random_batch
from tests.todays import CASES, make_todays, plan_for, with_splits
from tests.trainer.api.test_own_loop import descend, one_process, stock_log_probs
from tests.trainer.parallel.test_attention import batches_of_each_kind
from tests.trainer.reference import adamw, assert_close, assert_shards_match, assert_trains_like_one_process, sgd
from trainer import InputError, Plan, RunError, Trainer
from trainer.blocks import grouped, matrix
from trainer.blocks.attention import visibility
from trainer.engine.engine import Engine
from trainer.layout import order
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.splits import base
from trainer.layout.traffic import link_elements
from trainer.models.describe import describe
from trainer.models.finding import find_model
from trainer.run.worker.elastic import into_held, take_over

EVERY = [*SPECIAL, *CASES]
ROUTED = ["mixtral", "qwen3_moe", "qwen3.5-moe", "gpt-oss", "deepseek-v3", "gemma4-moe", "nemotron-h-latent"]


def build(case, seed=0, **changes):
    return (make_model if case in SPECIAL else make_todays)(case, seed, **changes)


def as_on_a_gpu(on):
    """Buffers have room for any routing, and the rows that no expert takes are left as garbage."""

    def poisoned(left, right, offs):
        result = torch.nn.functional.grouped_mm(left, right, offs=offs)
        if right.ndim == 3:
            result[offs[-1] :] = torch.nan
        return result

    matrix.READABLE, matrix.grouped_mm = ((), poisoned) if on else (("cpu",), torch.nn.functional.grouped_mm)


def random_cases(worker, cases, count):
    order.BUCKET_ELEMENTS, base.OVERLAP_ROWS, used = 2000, 4, set()
    for case in cases:
        for draw in range(count):
            rng = random.Random(f"splits {case} {worker.world_size} {draw}")
            as_on_a_gpu(rng.random() < 0.5)
            shape = describe(model := build(case, draw, tie_word_embeddings=rng.random() < 0.5))
            stages = 2 if shape.pipelines and worker.world_size > 2 and rng.random() < 0.25 else 1
            plan = with_splits(rng, plan_for(rng, worker.world_size, shape, stages), shape)
            print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            used |= {entry.split for entry in plan.blocks.values()}
            batches = [random_batch(rng, max(rng.randint(1, 6), 1 + pads), rng.randint(5, 13), pads) for pads in (0, 1)]
            optimizer, clip = rng.choice([sgd, adamw]), rng.choice([None, 0.01, 1.0])
            native = worker.device.type == "cuda" or rng.random() < 0.5
            assert_trains_like_one_process(worker, model, plan, batches, optimizer, clip, native)
    assert used == {"tp", "ep", "ep_all_to_all", "cp"}


@pytest.mark.parametrize(
    ("world_size", "cases", "count"),
    [
        (3, EVERY, 1),
        (5, ROUTED, 2),
        pytest.param(2, EVERY, 2, marks=pytest.mark.slow),
        pytest.param(4, ROUTED, 4, marks=pytest.mark.slow),
        pytest.param(5, EVERY, 1, marks=pytest.mark.slow),
    ],
)
def test_random_plans(on_ranks, world_size, cases, count):
    on_ranks(world_size, random_cases, cases, count)


def split_plan(world_size, exchange="all_to_all", **options):
    """Attention by sequence and experts by expert, in a model whose every layer has both."""
    blocks = {"*.attn": {"cp": world_size, **options}, "*.mlp": {"ep": world_size, "exchange": exchange, **options}}
    return Plan(world_size=world_size, blocks=blocks)


def every_kind_of_row(worker):
    visibility.TILE[worker.device.type] = 6
    plan = Plan(world_size=worker.world_size, default={"cp": worker.world_size})
    for case in ("gpt-oss", "deepseek-v3", "gemma4-sharing", "ministral3", "gemma2", "phi3", "llama"):
        model = build(case)
        for batch in batches_of_each_kind(20).values():
            assert_trains_like_one_process(worker, model, plan, [batch])


def test_cp_takes_every_kind_of_row_with_windows_sinks_and_heads_that_do_not_divide(on_ranks):
    on_ranks(4, every_kind_of_row)


def other_kernels(worker):
    """With a patched module the model's own kernel runs, and with a hook its own projections."""
    batches = [random_batch(random.Random(step), 2, 9, padded) for step, padded in enumerate((False, True))]
    for case, recompute in (("llama", False), ("gpt2", True), ("gpt-oss", False), ("olmo2", True)):
        # transformers records no router's logits in a subclass, so the reference would have no auxiliary loss.
        (model := build(case, output_router_logits=False)).set_attn_implementation("eager")
        model.base_model.__class__ = type("Own", (type(model.base_model),), {"forward": own_forward})
        for name, module in model.named_modules():
            if name.endswith(("q_proj", "c_attn")):
                module.register_forward_hook(lambda _, __, output: 2 * output)
        plan = Plan(world_size=4, default={"cp": 4, "recompute": recompute})
        assert_trains_like_one_process(worker, model, plan, batches)


def own_forward(self, *args, **kwargs):
    return super(type(self), self).forward(*args, **kwargs)


def test_cp_runs_the_models_own_kernel_too(on_ranks):
    on_ranks(4, other_kernels)


def starved(worker):
    """Every token takes the last two experts. With 3 tokens, two ranks also own none."""
    for on_a_gpu, exchange, recompute in [
        (False, "gather", False),
        (True, "gather", "light"),
        (False, "all_to_all", True),
        (True, "all_to_all", False),
    ]:
        as_on_a_gpu(on_a_gpu)
        model = make_todays("gpt-oss", num_experts_per_tok=2, num_local_experts=10)
        for layer in model.model.layers:
            layer.mlp.router.bias.data[-2:] += 100
        batches = [random_batch(random.Random(0), *size) for size in ((5, 7), (1, 3))]
        assert_trains_like_one_process(worker, model, split_plan(5, exchange, recompute=recompute), batches, adamw)


def test_a_rank_that_gets_no_token_for_its_experts_takes_part(on_ranks):
    on_ranks(5, starved)


def overlapped(worker):
    """The waits and the experts' matmuls of a step, in order."""
    base.OVERLAP_ROWS, events = 4, []
    for on_a_gpu, recompute, case in [(False, False, "mixtral"), (True, "light", "mixtral"), (True, True, "gpt-oss")]:
        as_on_a_gpu(on_a_gpu)
        batches = [random_batch(random.Random(step), 3, 9) for step in range(2)]
        assert_trains_like_one_process(worker, build(case), split_plan(2, recompute=recompute), batches)
    with Trainer(
        make_model("mixtral", num_hidden_layers=1), Plan(world_size=2, default={"ep": 2, "exchange": "all_to_all"})
    ) as trainer:
        deal, times = trainer._engine.comm.start_all_to_all, matrix.ExpertMatrices.times

        def noted(rows, *more):
            finish = deal(rows, *more)
            events.extend("(" * (rows.shape[1] == 36))
            return lambda: (events.extend(")" * (rows.shape[1] == 36)), finish())[1]

        trainer._engine.comm.start_all_to_all = noted
        matrix.ExpertMatrices.times = lambda *args, **options: (events.append("x"), times(*args, **options))[1]
        trainer.step(batches[0])
    return "".join(events)


def test_in_a_pair_every_all_to_all_of_tokens_has_a_matmul_beside_it(on_ranks):
    assert on_ranks(2, overlapped) == ["(x)xx(x)" * 2] * 2


def sent_elements(worker, plan):
    """In a step's all-to-alls: what this rank deals out, and what is listed."""
    sent = []
    with Trainer(make_model("mixtral", num_local_experts=16, num_experts_per_tok=2), plan) as trainer:
        comm, deal = trainer._engine.comm, trainer._engine.comm.start_all_to_all

        def counted(rows, ranks, sends, *more):
            sent.append(sum(sends) * math.prod(rows.shape[1:]))
            return deal(rows, ranks, sends, *more)

        comm.start_all_to_all = counted
        trainer.step(random_batch(random.Random(0), 8, 60))
        listed = [each.elements for each in order.step_order(trainer._engine.layout, 8, 60) if each.op == "all_to_all"]
    return sum(sent), sum(listed)


def test_the_all_to_alls_are_as_large_as_the_cost_model_is_told(on_ranks):
    for sent, listed in on_ranks(2, sent_elements, Plan(world_size=2, default={"cp": 2})):
        assert sent == listed > 0
    found = on_ranks(4, sent_elements, Plan(world_size=4, default={"ep": 4}))
    assert sum(sent for sent, _ in found) == pytest.approx(4 * found[0][1], rel=0.05)


def plans_of_each_split(world_size):
    uneven = [[0, 1], list(range(2, world_size))]
    return [
        Plan(world_size=world_size, default={"groups": uneven, "zero": 1}),
        Plan(world_size=world_size, zero=3, blocks={"*.1.attn": {"cp": uneven}, "*.mlp": {"ep": uneven}}),
        Plan(world_size=world_size, default={"ep": world_size, "exchange": "gather"}),
        Plan(world_size=world_size, default={"ep": [[0], list(range(1, world_size))], "exchange": "all_to_all"}),
    ]


def moved(worker, folder, case):
    """From the model's files, through every ordered pair of plans: by a checkpoint, and from rank to rank."""
    plans, source = plans_of_each_split(worker.world_size), find_model(folder / case)
    batches = [random_batch(random.Random(step), 4, 7) for step in range(2)]
    for number, (first, second) in enumerate(permutations(plans, 2)):
        reference = one_process(build(case), worker.device)
        optimizer = adamw([param for param in reference.parameters() if param.requires_grad])

        def step(trainer, batch, reference=reference, optimizer=optimizer):
            loss = reference(**{key: value.to(worker.device) for key, value in batch.items()}).loss
            expected, result = descend(reference, optimizer, loss), trainer.step(batch)
            assert (result.loss, result.grad_norm) == expected
            assert_shards_match(trainer, reference, worker.rank)

        before = Engine(source, first, adamw, precision="fp32")
        step(before, batches[0])
        saved = before.checkpoints.save(folder / f"{case}-{number}", before.steps, before.seed, 1, None).result()
        before.comm.close()
        layout, held = before.layout, into_held(before)
        with (
            Engine(source, second, adamw, precision="fp32", load=False) as live,
            Engine(source, second, adamw, precision="fp32", load=False) as restored,
        ):
            take_over(live, held, layout, range(worker.world_size))
            restored.checkpoints.restore(saved)
            for ours, theirs in zip(live.state.kept(), restored.state.kept(), strict=True):
                assert ours.slots.keys() == theirs.slots.keys()
                assert all(torch.equal(ours.slots[slot], theirs.slots[slot]) for slot in ours.slots), ours.param.name
            step(restored, batches[1])
        worker.report()


@pytest.mark.parametrize(
    ("world_size", "case"), [(4, "mixtral"), (3, "gpt-oss"), pytest.param(5, "qwen3.5-moe", marks=pytest.mark.slow)]
)
def test_state_moves_between_any_two_splits(on_ranks, tmp_path, world_size, case):
    build(case).save_pretrained(tmp_path / case)
    on_ranks(world_size, moved, tmp_path, case)


def chained(worker, folder):
    """One run, with another random plan at every step."""
    for case in ROUTED:
        rng, model = random.Random(case), build(case)
        reference, shape = one_process(model, worker.device), describe(model)
        optimizer = adamw([param for param in reference.parameters() if param.requires_grad])
        for step in range(4):
            plan = with_splits(rng, plan_for(rng, worker.world_size, shape, 1 + (step == 2)), shape)
            with Trainer(model, plan, adamw, precision="fp32") as trainer:
                trainer.load_checkpoint(folder / case)
                batch = random_batch(rng, 4, 7)
                loss = reference(**{key: value.to(worker.device) for key, value in batch.items()}).loss
                expected, result = descend(reference, optimizer, loss), trainer.step(batch)
                assert (result.loss, result.grad_norm) == expected, case
                assert_shards_match(trainer, reference, worker.rank)
                trainer.save_checkpoint(folder / case).result()
        worker.report()


@pytest.mark.slow
def test_a_checkpoint_moves_between_random_plans(on_ranks, tmp_path):
    on_ranks(5, chained, tmp_path)


def with_lora(worker):
    for exchange, options in (("gather", {"zero": 3}), ("all_to_all", {"recompute": True})):
        config = LoraConfig(r=3, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
        model, batch = get_peft_model(make_todays("gpt-oss"), config), random_batch(random.Random(0), 2, 9)
        reference = one_process(model, worker.device)
        optimizer = sgd([param for param in reference.parameters() if param.requires_grad])
        with Trainer(model, split_plan(3, exchange, **options), sgd, precision="fp32") as trainer:
            assert_close(trainer.log_probs(batch).cpu(), stock_log_probs(reference, batch)[0].detach(), "log_probs")
            loss = reference(**{key: value.to(worker.device) for key, value in batch.items()}, use_cache=False).loss
            result = trainer.step(batch)
            assert (result.loss, result.grad_norm) == descend(reference, optimizer, loss)
            for name, weight in trainer.full_state_dict().items():
                assert_close(weight, reference.state_dict()[name], name)


def test_lora_and_log_probs(on_ranks):
    on_ranks(3, with_lora)


def noisy(worker):
    model, found = make_model("mixtral", attention_dropout=0.5, router_jitter_noise=0.5), []
    for recompute in (False, "light", True):
        with Trainer(model, split_plan(2, recompute=recompute), sgd, precision="fp32") as trainer:
            found.append([trainer.step(random_batch(random.Random(0), 3, 9)).grad_norm for _ in range(2)])
            quiet = {trainer.evaluate(random_batch(random.Random(0), 3, 9)) for _ in range(2)}
    assert found[0] == pytest.approx(found[1], rel=1e-5) == found[2] and len(quiet) == 1


def test_recomputation_repeats_the_noise_and_evaluation_has_none(on_ranks):
    on_ranks(2, noisy)


def in_bf16(worker):
    for case, exchange in zip(ROUTED, ["gather", "all_to_all"] * 4, strict=False):
        model, results = build(case), []
        layout = resolve(Plan(world_size=2, default={"tp": 2}), shape := describe(model))
        ways = {
            block.name: block.splits[min(1 + (exchange != "gather"), len(block.splits) - 1)] for block in shape.blocks
        }
        for precision in ("fp32", "bf16"):
            with Trainer(model, as_plan(layout.with_option("split", ways)), precision=precision) as trainer:
                results.append(trainer.step(random_batch(random.Random(0), 6, 16, padded=True)))
        assert results[1].loss == pytest.approx(results[0].loss, rel=0.01), case
        assert results[1].grad_norm == pytest.approx(results[0].grad_norm, rel=0.15), case


def test_bf16_follows_fp32(on_ranks):
    on_ranks(2, in_bf16)


def own_modules(worker):
    model = make_model("mixtral")
    model.model.layers[0].mlp.experts.forward = lambda tokens, *_: tokens
    with pytest.raises(InputError, match=r"layers\.0\.mlp has ep, but its experts have a forward"):
        Trainer(model, split_plan(2))
    model = make_model("mixtral")
    model.model.layers[0].self_attn.forward = lambda hidden_states, *_, **__: (hidden_states, None)
    with pytest.raises(RunError, match="does not call transformers' attention interface"):
        Trainer(model, split_plan(2)).step(random_batch(random.Random(0), 2, 8))


def test_a_module_that_a_split_would_get_wrong_is_refused(on_ranks):
    on_ranks(2, own_modules)


@pytest.mark.parametrize(
    ("case", "fields", "cause"),
    [
        ("llama", {"default": {"ep": 2}}, "default has ep, which the model cannot take: it has no experts"),
        ("qwen3_moe", {"blocks": {"*.mlp": {"ep": 2}}}, "layers.0.mlp has ep, which it cannot take: it has no experts"),
        ("qwen3.5", {"blocks": {"*.attn": {"cp": 8}}}, "layers.0.attn has a group of 8 ranks, but the block has 5"),
        ("llama", {"blocks": {"embed": {"cp": 2}}}, "embed has cp, which it cannot take"),
        ("mixtral", {"default": {"ep": 8}}, "the block has 5 experts"),
        ("mixtral", {"default": {"cp": 8}}, "the block has 6 heads"),
        ("mixtral", {"default": {"ep": 3}}, 'as in "ep": [[0, 1], [2]]'),
        ("mixtral", {"default": {"cp": [[0, 1], [3, 2]]}}, "must list the ranks 0 to 7"),
        ("mixtral", {"default": {"ep": 2, "tp": 2}}, "has both tp and ep"),
        ("mixtral", {"default": {"cp": 2, "exchange": "gather"}}, "which only ep has"),
        *(("mixtral", {"default": {"ep": bad}}, "Use a degree of 1 or more") for bad in (0, True, "2", 2.5, [0, 1])),
    ],
)
def test_a_split_that_a_block_cannot_take_is_refused(case, fields, cause):
    with pytest.raises(ValueError) as refusal:
        resolve(Plan.model_validate({"world_size": 8, **fields}), describe(build(case)))
    assert cause in str(refusal.value)


def test_a_default_leaves_other_blocks_whole_and_an_open_exchange_goes_by_the_group():
    shape = describe(build("qwen3_moe"))
    for degree, split in ((1, None), (2, "ep"), (4, "ep_all_to_all")):
        layout = resolve(Plan(world_size=4, default={"ep": degree, "recompute": True}), shape)
        assert layout.having("split") == ({"layers.1.mlp": split} if split else {})
        assert [len(layout.groups[block.name][0]) for block in shape.blocks] == [1, 1, 1, 1, degree, 1]
        assert len(layout.having("recompute")) == 4 and resolve(as_plan(layout), shape) == layout


def bias_gradients(worker):
    model, found = make_todays("gpt-oss", num_hidden_layers=1, num_local_experts=3), []
    ids = torch.full((64, 64), 5)  # Every row adds the same to the sum.
    for precision in ("fp32", "bf16"):
        with Trainer(model, Plan(world_size=1), sgd, None, precision=precision) as trainer:
            trainer.step({"input_ids": ids})
            found.append(
                trainer._engine.state.masters["model.layers.0.mlp.experts.gate_up_proj_bias"].grad.norm().item()
            )
    assert found[1] == pytest.approx(found[0], rel=0.05)


def test_an_experts_bias_sums_thousands_of_rows_in_fp32(on_ranks):
    on_ranks(1, bias_gradients)


def test_garbage_from_an_aborted_exchange_reads_no_row_out_of_range():
    selection = grouped.Selection(torch.zeros(6, 2, dtype=torch.long), limit=3, rows=4)
    assert selection.collect(torch.ones(5, 1)).flatten().tolist() == [2, 2, 0, 0, 0, 0]


def test_a_whole_block_keeps_the_defaults_own_zero():
    layout = resolve(Plan(world_size=4, zero=3, default={"ep": 2, "zero": 0}), describe(build("mixtral")))
    assert not layout.having("zero")


def test_an_all_to_all_uses_every_link_of_its_group():
    carried = link_elements(resolve(Plan(world_size=4, default={"cp": 4}), describe(build("llama"))), 4, 4096)
    assert len(carried) == 6 and 0 < carried[0, 2] == carried[1, 3] < carried[0, 1]


def test_experts_on_a_kernel_of_the_users_choice_are_not_offered_ep():
    (model := build("mixtral")).config._experts_implementation_internal = "sonicmoe"
    assert {split for block in describe(model).blocks for split in block.splits} == {"tp", "cp"}
