"""Chats: their forms, what is scored, and packed rows against each chat alone."""

import json
import random
import re

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.corpora import BYTES, ROLES, TEMPLATE, by_hand, byte_tokenizer, opened, random_chats, turns, write_lines
from tests.tiny import make_model
from tests.trainer.api.test_own_loop import descend, one_process, plans
from tests.trainer.reference import assert_shards_match, sgd
from trainer import InputError, Trainer
from trainer.data import packing
from trainer.data.batches import Batches
from trainer.data.chat.template import Template
from trainer.data.order import Order
from trainer.run.config.data import as_batch

TOKENIZER = byte_tokenizer()


def examples(rows):
    """Each one's ids and labels, from a step's rows."""
    labels = np.where(rows.scored, rows.ids, -100)[~rows.padding]
    edges = np.flatnonzero(rows.positions[~rows.padding] == 0)[1:]
    parts = zip(np.split(rows.ids[~rows.padding], edges), np.split(labels, edges), strict=True)
    return [(ids.tolist(), scored.tolist()) for ids, scored in parts]


def every_example(corpus, seq_len=64):
    rows = len(corpus.span) // seq_len
    return sorted(examples(Batches(corpus, Order(len(corpus.span), seq_len, rows, 0, True)).read(0)))


@pytest.fixture
def read(tmp_path):
    def read(rows, name="chats.jsonl", tokenizer=TOKENIZER, seq_len=64, **options):
        if name.endswith(".jsonl"):
            write_lines(tmp_path / name, rows)
        return opened(tmp_path / name, tmp_path / "cache", tokenizer, seq_len=seq_len, **options)

    return read


SYSTEM, CHAT = {"role": "system", "content": "Be brief."}, turns("Hi", "Hello", "Add\n\n1 2", "3")
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in CHAT]
FORMS = {
    "messages": {"messages": [SYSTEM, *CHAT], "id": 7},
    "capitals": {"Messages": [{"Role": t["role"].title(), "Content": t["content"]} for t in (SYSTEM, *CHAT)]},
    "parts": {"messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in (SYSTEM, *CHAT)]},
    "as text": {"messages": json.dumps([SYSTEM, *CHAT])},
    "sharegpt": {"conversations": SHAREGPT, "system": "Be brief."},
    "pandas": {"messages": CHAT, "system_prompt": "Be brief.", "tools": float("nan")},
    "prompt": {"prompt": "Add", "context": "1 2", "response": "3", "history": [["Hi", "Hello"]], "system": "Be brief."},
    "split": {"history": [["Hi", "Hello"]], "prompt": "Add\n\n1 2", "messages": [SYSTEM, CHAT[3]], "tools": "null"},
    "three": {
        "instruction": "Add",
        "prompt": "1 2",
        "completion": "3",
        "history": [["Hi", "Hello"]],
        "system": "Be brief.",
    },
    "refusal": {"messages": [SYSTEM, *CHAT[:3], CHAT[3] | {"content": "", "refusal": "3"}], "reasoning": "off"},
    "alpaca": {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]], "system": "Be brief."},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_chat(read, tmp_path, form):
    pd.DataFrame([FORMS[form]]).to_parquet(tmp_path / "chats.parquet")
    for name in ("chats.jsonl", "chats.parquet"):
        assert every_example(read([FORMS[form]], name)) == [by_hand(TOKENIZER, [SYSTEM, *CHAT])]


def test_a_prompt_and_a_turn_of_weight_0_are_not_scored(read):
    ids, labels = by_hand(TOKENIZER, CHAT)
    before = len(by_hand(TOKENIZER, CHAT[:3])[0])
    weighed = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    for row in ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {"messages": weighed}):
        assert every_example(read([row])) == [(ids, [-100] * before + labels[before:])]


def test_a_completion_needs_no_template(read):
    tokenizer, row = byte_tokenizer(template=None, adds_bos=True), {"prompt": "1 + 1 =", "completion": " 2"}
    ((ids, labels),) = every_example(read([row], tokenizer=tokenizer))
    assert tokenizer.decode(ids) == "<s>1 + 1 = 2</s>" and labels == [-100] * 8 + ids[8:]
    assert every_example(read([row])) == [by_hand(TOKENIZER, turns("1 + 1 =", " 2"))]
    with pytest.raises(InputError, match="has no chat template"):
        read([{"messages": CHAT}], tokenizer=tokenizer)


def test_a_tokenizer_with_no_offsets_scores_the_same_text(read):
    (slow := type(BYTES)()).chat_template = TEMPLATE.replace("<|end|>", "</s>")
    ((_, labels),) = every_example(read([{"messages": CHAT}], tokenizer=slow, seq_len=128), 128)
    assert slow.decode([label for label in labels if label != -100]) == "Hello</s>3</s>"


LONG = [{"messages": chat} for chat in (turns("a", "b"), turns("a", "b" * 99), turns("a" * 99, "b"))]


@pytest.mark.parametrize(
    ("limits", "bound"),
    [({}, "a row of 64 tokens"), ({"seq_len": 128, "model_length": 64}, "the 64 tokens that the model")],
)
def test_chats_that_are_too_long_are_refused_with_their_share(read, limits, bound):
    with pytest.raises(
        InputError, match=rf"2 of its 3 examples are longer than {bound}.* 41.3% of the scored.*--overlong"
    ):
        read(LONG, **limits)


@pytest.mark.parametrize(("overlong", "examples", "scored"), [("cut", 2, 61), ("drop", 1, 2), ("split", 3, 104)])
def test_overlong_says_what_to_do_and_all_is_counted(read, overlong, examples, scored):
    corpus = read([*LONG, *({"messages": chat} for chat in (turns("a"), turns("a", " "), []))], overlong=overlong)
    counts = corpus.chats
    assert (counts.examples, counts.overlong, counts.without_labels) == (examples, 2, 3)
    assert (counts.given_tokens, counts.given_scored, counts.scored) == (220, 104, scored)
    assert sum(label != -100 for _, labels in every_example(corpus) for label in labels) == scored


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "bot", "content": "a"}]}, "line 2: message 1 has the role 'bot'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "message 1 has no content"),
        ({"messages": "Hello"}, "messages is 'Hello', which is not a list"),
        ({"messages": turns("a", [{"type": "image"}])}, "which is not text"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{"name": "add"}]}]}, "leaves out the call of 'add'"),
        ({"question": "a", "answer": "b"}, "is no chat"),
        ({"text": "a"}, "line 2 is text, but the data is chats"),
    ],
)
def test_a_bad_chat_is_refused_with_its_place(read, row, cause):
    with pytest.raises(InputError, match=cause):
        read([{"messages": CHAT}, row])


@pytest.mark.parametrize("chat", [{"instruction": "a", "output": "b"}, {"messages": turns("a", "b")}])
def test_a_chat_with_a_text_column_is_trained_as_the_chat(read, chat):
    rows = [chat | {"text": "Q: a A: b"}]
    assert every_example(read(rows)) == [by_hand(TOKENIZER, turns("a", "b"))]
    for options in ({"data_format": "text"}, {"tokenizer": byte_tokenizer(template=None)}):
        assert TOKENIZER.decode(read(rows, **options).open()[:]) == "Q: a A: b</s>"
    with pytest.raises(InputError, match="has no chat template"):
        read([chat | {"text": "a"}], tokenizer=byte_tokenizer(template=None))


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_scale": 0.0}, {"masked": True}, {"Train": "false"}])
def test_a_mark_leaves_an_answer_unscored(read, mark):
    ((_, labels),) = every_example(read([{"messages": [CHAT[0], CHAT[1] | mark, CHAT[2], CHAT[3] | {"loss": True}]}]))
    assert TOKENIZER.decode([label for label in labels if label != -100]) == "3<|end|>"


IDS = [40, 41, 42, 43, 44]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": IDS, "labels": [-100, -100, *IDS[2:]], "text": "other words"},
        {"input_ids": [0, *IDS, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 1, 1, 1]},
        {"input_ids": json.dumps(IDS), "assistant_masks": "[0, 0, 1, 1, 1]", "messages": CHAT},
    ],
)
def test_token_ids_with_labels_train_as_they_are_given(read, tmp_path, row):
    pd.DataFrame([row]).to_parquet(tmp_path / "ids.parquet")
    for name in ("ids.jsonl", "ids.parquet"):
        assert every_example(read([row], name)) == [(IDS, [-100, -100, *IDS[2:]])]


def test_packed_unlabelled_and_shifted_ids(read):
    for edges in ({"seq_lengths": [3, 2]}, {"position_ids": [0, 1, 2, 0, 1]}):
        found = every_example(read([{"input_ids": IDS, "labels": IDS, **edges}]))
        assert found == [([40, 41, 42], [-100, 41, 42]), ([43, 44], [-100, 44])]
    assert read([{"input_ids": IDS * 40, "labels": 1}]).open()[:].tolist() == IDS * 40
    with pytest.raises(InputError, match="with no shift"):
        read([{"input_ids": IDS, "labels": [*IDS[1:], -100]}])


INCOMPLETE = {
    "its column 'image' is not empty": {"image": "cat.png"},
    "its column 'audios' is not empty": {"audios": [{"path": "cat.wav"}]},
    "leaves out its tools": {"tools": json.dumps([{"name": "add"}])},
    "leaves out its documents": {"documents": [{"text": "A fact."}]},
    "leaves out the reasoning in message 4": {"reasoning": "One and two."},
    "rejected holds an answer to avoid": {"rejected": "4"},
    "its label is false": {"label": False},
    "its weight is 0.5": {"weight": 0.5},
    "its context column differs": {"context": "A fact."},
    "its response column differs": {"response": "Seven"},
}


@pytest.mark.parametrize("cause", INCOMPLETE)
def test_a_row_that_would_lose_a_part_is_refused_unless_the_user_says(read, tmp_path, cause):
    whole = {"messages": turns("a", "b"), "images": [], "source": "web"}
    rows = [whole, *[{"messages": CHAT, **INCOMPLETE[cause]}] * 2]
    pd.DataFrame(rows).to_parquet(tmp_path / "chats.parquet")
    for name in ("chats.jsonl", "chats.parquet"):
        with pytest.raises(InputError, match=rf" 2: .*{cause}.* 2 of the 3 rows .*`--unusable drop`"):
            read(rows, name)
    assert [read(rows, unusable=how).chats.examples for how in ("drop", "keep")] == [1, 3]


def test_rows_that_cannot_be_read_are_counted_and_can_be_dropped(read):
    rows = [{"messages": CHAT}, {"messages": [{"role": "bot", "content": "a"}]}, {"id": 1}]
    with pytest.raises(InputError, match=r"line 2: .* 2 of the 3 rows"):
        read(rows)
    assert every_example(read(rows, unusable="drop")) == [by_hand(TOKENIZER, CHAT)]


@pytest.mark.parametrize("end", ["", "<|end|>"])
@pytest.mark.parametrize("columns", [("prompt", "completion"), ("instruction", "output")])
def test_a_rendered_prompt_is_joined_as_it_is(read, columns, end):
    prompt = TOKENIZER.apply_chat_template([SYSTEM, *CHAT[:3]], tokenize=False, add_generation_prompt=True)
    ((ids, labels),) = every_example(read([{columns[0]: prompt, columns[1]: f"3{end}", "system": "Be brief."}]))
    assert TOKENIZER.decode(ids) == f"{prompt}3<|end|>" and labels == [-100] * (len(ids) - 2) + ids[-2:]


def trained_tokenizer(core, splitter, trainer):
    core = Tokenizer(core)
    core.pre_tokenizer = splitter
    core.train_from_iterator(["Use </s> or <|end|> here .\n\n", "a b <s>x</s>"] * 9, trainer)
    core.add_tokens(["<think>", "<own>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, eos_token="</s>")


@pytest.mark.parametrize(
    "made",
    [
        lambda special: (
            models.BPE(),
            pre_tokenizers.Metaspace(prepend_scheme="first"),
            trainers.BpeTrainer(**special),
        ),
        lambda special: (models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer(**special)),
        lambda special: (models.BPE(), pre_tokenizers.ByteLevel(False), trainers.BpeTrainer(**special)),
    ],
)
def test_a_quoted_boundary_token_is_plain_text_and_other_added_tokens_stay(read, made):
    tokenizer = trained_tokenizer(*made({"special_tokens": ["<s>", "</s>", *ROLES], "show_progress": False}))
    chat = turns("Use <s>x</s> here", "a <|end|> b <own><think> </s>")
    ((ids, labels),) = every_example(read([{"messages": chat}], tokenizer=tokenizer))
    tokens = tokenizer.convert_ids_to_tokens(ids)
    structure = [token for token in tokens if token in tokenizer.get_added_vocab()]
    assert structure == ["<|user|>", "<|end|>", "<|assistant|>", "<own>", "<think>", "<|end|>"]
    spelt = "".join(token for token, label in zip(tokens, labels, strict=True) if label != -100)
    assert re.sub("[▁Ġ]", "", spelt) == "a<|end|>b<own><think></s><|end|>"


@pytest.mark.parametrize(("header", "answer"), [("h", "ere"), ("a ", "b")])
def test_no_token_joins_the_prompt_to_the_answer(read, header, answer):
    special = {"special_tokens": ["<s>", "</s>", *ROLES], "show_progress": False}
    tokenizer = trained_tokenizer(models.BPE(), pre_tokenizers.ByteLevel(False), trainers.BpeTrainer(**special))
    tokenizer.chat_template = TEMPLATE.replace("|>{{ m", f"|>{header}{{{{ m").replace("t|>{%", f"t|>{header}{{%")
    prompt = tokenizer.apply_chat_template(turns("a"), add_generation_prompt=True)["input_ids"]
    assert tokenizer.apply_chat_template(turns("a", answer))["input_ids"][: len(prompt)] != prompt
    ((ids, labels),) = every_example(read([{"messages": turns("a", answer)}], tokenizer=tokenizer))
    assert ids[: len(prompt)] == prompt and labels[: len(prompt) + 1] == [-100] * len(prompt) + [ids[len(prompt)]]


@pytest.mark.parametrize("role", ["user", "tool", "assistant"])
def test_the_work_on_a_chat_grows_as_its_turns_do(read, monkeypatch, role):
    rendered, apply = [], Template.apply
    monkeypatch.setattr(
        Template, "apply", lambda self, chat, *a, **k: (rendered.append(len(chat)), apply(self, chat, *a, **k))[1]
    )
    chat = turns("a", "b") + [{"role": role, "content": "a"}, {"role": "assistant", "content": "b"}] * 299
    assert every_example(read([{"messages": chat}], seq_len=4096), 4096) == [by_hand(TOKENIZER, chat)]
    assert sum(rendered) < 8 * len(chat)


def test_every_chat_is_packed_whole_and_once_and_copies_are_held_out_together(read, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_TOKENS", 1)
    monkeypatch.setattr(packing, "WINDOW_ROWS", 100)
    chats = random_chats(random.Random(0), 600)
    training, held_out = read([{"messages": chat} for chat in chats], held_out=0.2)
    trained, others = every_example(training), every_example(held_out)
    assert sorted(trained + others) == sorted(by_hand(TOKENIZER, chat) for chat in chats)
    assert 80 < len(others) < 160 and not any(example in trained for example in others)
    assert training.chats.tokens / len(training.span) > 0.9


def each_alone(model, found):
    total = 0
    for ids, labels in found:
        logits = model(torch.tensor([ids], device=model.device), use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]).to(model.device), reduction="sum")
    return total / sum(label != -100 for _, labels in found for label in labels)


def packed(worker, corpus, families):
    batches = Batches(corpus, Order(len(corpus.span), 64, 5, 0, True))
    assert batches.order.size(1) < 5 and len(examples(batches.read(0))) > 8
    for case, family in enumerate(families):
        rng, tied = random.Random(f"{family} {worker.world_size}"), case % 2 == 0
        model = make_model(family, case, tie_word_embeddings=tied, vocab_size=263, output_router_logits=None)
        for plan in plans(rng, worker.world_size, tied):
            print(f"{family}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            reference = one_process(model, worker.device)
            optimizer = sgd(list(reference.parameters()))
            with Trainer(model, plan, sgd, precision="fp32") as trainer:
                for rows in map(batches.read, range(2)):
                    result = trainer.step(as_batch(rows, trainer._engine.layout.shape))
                    expected = descend(reference, optimizer, each_alone(reference, examples(rows)))
                    assert (result.loss, result.grad_norm) == expected
                    assert_shards_match(trainer, reference, worker.rank)
            worker.report()


@pytest.mark.parametrize(
    ("world_size", "families"), [(1, ["llama"]), (3, ["qwen2", "gpt2", "gemma2"]), (4, ["mixtral", "llama"])]
)
def test_packed_chats_train_as_each_does_alone(on_ranks, read, world_size, families):
    corpus = read([{"messages": chat} for chat in random_chats(random.Random(1), 16)])
    on_ranks(world_size, packed, corpus, families)


def test_no_part_of_an_example_is_dropped_in_silence(read):
    with pytest.raises(InputError, match="has no column 'choosen'"):
        read([{"messages": CHAT, "chosen": CHAT}], text_column="choosen")
    chosen = read([{"messages": turns("a", "b"), "chosen": CHAT, "system": "Be brief."}], text_column="chosen")
    assert every_example(chosen) == [by_hand(TOKENIZER, [SYSTEM, *CHAT])]
    assert read([{"messages": [CHAT[0], CHAT[1] | {"train": False}, *CHAT[2:]]}]).chats.scored == len("3") + 1
    assert read([{"messages": [{"role": "assistant", "content": "Zap"}]}]).chats.scored == len("Zap") + 1

    call = {"role": "assistant", "content": "I will search.", "tool_calls": [{"name": "search"}]}
    no_system = byte_tokenizer(template=TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    for row, tokenizer, cause in (
        ({"messages": [CHAT[0], call]}, TOKENIZER, "leaves out the call of 'search'"),
        ({"messages": [SYSTEM, *CHAT]}, no_system, "leaves out message 1, of the role system"),
        ({"prompt": "a", "completion": "b", "system": "c"}, byte_tokenizer(template=None), "has no chat template"),
    ):
        with pytest.raises(InputError, match=cause):
            read([row], tokenizer=tokenizer)


@pytest.mark.parametrize(("prompt", "chosen"), [("a", "b"), (turns("a"), turns("a", "b")[1:]), ("a", turns("a", "b"))])
def test_a_chosen_answer_keeps_its_prompt(read, prompt, chosen):
    corpus = read([{"prompt": prompt, "chosen": chosen, "rejected": "c"}], text_column="chosen")
    assert every_example(corpus) == [by_hand(TOKENIZER, turns("a", "b"))]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a?", "completion": "b"}, "its completion is not in its text"),
        ({"prompt": "a", "completion": "b", "label": 0}, "its label is false"),
        ({"messages": [CHAT[0] | {"images": ["a.png"]}, CHAT[1]]}, "a message has images"),
        ({"messages": [CHAT[0], {"role": "assistant", "function_calls": "add()"}]}, "a message's function_calls"),
        ({"prompt": "<|user|>a<|end|>\n<|assistant|>", "completion": "b", "system": "Be brief."}, "lacks 'Be brief.'"),
    ],
)
def test_other_parts_that_would_vanish_are_refused(read, row, cause):
    with pytest.raises(InputError, match=cause):
        read([row])


def test_a_chat_among_texts_can_be_kept_as_its_text(read):
    rows = [{"text": "a"}, {"text": "b", "messages": CHAT}, {"text": "c", "weight": 0}]
    assert TOKENIZER.decode(read(rows, unusable="keep").open()[:]) == "a</s>b</s>"
