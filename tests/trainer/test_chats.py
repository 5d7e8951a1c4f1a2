"""Chats: their forms, what is scored, and packed rows against each chat alone."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import torch

from tests.corpora import BYTES, TEMPLATE, by_hand, byte_tokenizer, opened, random_chats, turns, write_lines
from tests.tiny import make_model
from tests.trainer.reference import assert_shards_match, sgd
from tests.trainer.test_own_loop import descend, one_process, plans
from trainer import InputError, Trainer
from trainer.data import packing
from trainer.data.batches import Batches
from trainer.data.order import Order
from trainer.run.data import as_batch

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


def test_cut_and_unlabelled_chats_are_counted(read):
    chats = [turns("a", "b"), turns("a", "b" * 99), turns("a" * 99, "b"), turns("a"), turns("a", " "), []]
    counts = read([{"messages": chat} for chat in chats]).chats
    assert (counts.examples, counts.cut, counts.without_labels, counts.tokens, counts.scored) == (2, 1, 4, 72, 61)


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


def test_a_text_column_beside_a_chat_is_read_as_it_was_released(read):
    rows = [{"instruction": "a", "output": "b", "text": "c" * 70}]
    with pytest.warns(UserWarning, match="add --data-format chat"):
        assert read(rows).chats is None
    assert every_example(read(rows, data_format="chat")) == [by_hand(TOKENIZER, turns("a", "b"))]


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
                    result = trainer.step(as_batch(rows, trainer._layout.shape))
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
    with pytest.warns(UserWarning, match=r"the columns \['chosen', 'label'\] are no part"):
        read([{"messages": CHAT, "chosen": "a", "label": False, "prompt_id": 1}])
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
