"""What is scored under real chat templates. TRL ships each with a twin that marks its answers."""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from tests.corpora import byte_tokenizer, opened, turns, write_lines
from tests.trainer.data.test_chats import every_example
from trainer import InputError
from trainer.data.chat.examples import ChatEncoder
from trainer.data.chat.forms import chat_of
from trainer.data.chat.template import Template, _dated
from trainer.data.packing import ID_BITS, SCORED
from trainer.data.text import Encoder

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'\"]*?[|\uff5c]>|<\w+_of_\w+>|<\w+\|>|<\|\w+>|\[/?[A-Z_]+\]|</?think>|</?assistant>"
)
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "One."}}, "required": ["a"]}
CHATS = {
    "plain": {"messages": [{"role": "system", "content": "Be brief."}, *turns("Say A1", "A1", "Again: A1", "A1 A2")]},
    "no system": {"messages": turns("Say A1", "A1", "Again: A1", "A1 A2")},
    "reasoning": {"messages": turns("Q1", "<think>\nT1\n</think>\n\nA1", "Q2", "<think>\nT2\n</think>\n\nA2")},
    "tools": {
        "messages": [
            *turns("Q1"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "add", "tool_call_id": "abcdefghi", "content": "R1"},
            {"role": "assistant", "content": "A1"},
        ],
        "tools": [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}],
    },
}
WITH_TOOLS = [
    *("gemma4", "glm4moe", "glm5", "gptoss", "llama3_1", "llama3_2", "mistral_medium_3_5", "qwen2_5", "qwen3_coder"),
    *("qwen3_instruct_2507", "qwen3_vl"),
]
WITHOUT_TOOLS = ["cohere2", "gemma3", "lfm2", "llama3", "mistral", "phi4", "smollm2"]
DROP_REASONING = ["deepseekv3", "qwen3", "qwen3_5_think", "qwen3_thinking_2507"]  # Their twins keep it.


def tokenizer_for(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    return byte_tokenizer(sorted(set(SPECIAL.findall(template))), template)


def scored(folder, name, chat):
    """Each run of scored tokens, as text."""
    tokenizer, row = tokenizer_for(name), CHATS[chat] if isinstance(chat, str) else chat
    corpus = opened(write_lines(folder / "chat.jsonl", [row]), folder / "cache", tokenizer, seq_len=4096)
    ((_, labels),) = every_example(corpus, 4096)
    return [tokenizer.decode(list(run)).strip() for kept, run in groupby(labels, lambda label: label >= 0) if kept]


def marked(name, chat):
    """The twins differ in whether they mark the white space around an answer."""
    twin = (FOLDER / f"{name}_training.jinja").read_text(encoding="utf-8")
    options = {"tools": CHATS[chat].get("tools"), "bos_token": "<s>", "eos_token": "</s>"}
    (text,), (spans,) = render_jinja_template(
        [CHATS[chat]["messages"]], chat_template=twin, return_assistant_tokens_mask=True, **options
    )
    return [text[start:stop].strip() for start, stop in spans if text[start:stop].strip()]


@pytest.mark.parametrize("name", WITH_TOOLS + WITHOUT_TOOLS)
def test_the_scored_tokens_are_those_that_the_twin_marks(tmp_path, name):
    for chat in ["no system", "reasoning"] + ["plain"] * (name != "mistral") + ["tools"] * (name in WITH_TOOLS):
        assert len(expected := marked(name, chat)) == 2 and scored(tmp_path, name, chat) == expected, chat


@pytest.mark.parametrize("name", DROP_REASONING)
def test_reasoning_is_scored_where_the_template_keeps_it(tmp_path, name):
    earlier, last = scored(tmp_path, name, "reasoning")
    expected = marked(name, "reasoning")
    assert "T1" in expected[0] and earlier == expected[0][expected[0].index("A1") :]
    assert last.split() == expected[1].removeprefix("<think>").split() or last == expected[1]
    for chat in ("reasoning",) if name == "deepseekv3" else ("plain", "reasoning", "tools"):
        assert scored(tmp_path, f"{name}_training", chat) == marked(name, chat), chat


@pytest.mark.parametrize("name", ["llama3", "phi4", "smollm2"])
def test_a_template_that_would_drop_a_tool_call_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="leaves out the call of 'add'"):
        scored(tmp_path, name, "tools")


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


ASKED, (_, CALLING, RESULT, _), TOOLS = turns("Q1"), CHATS["tools"]["messages"], CHATS["tools"]["tools"]
OTHER_CALL = {"id": "bcdefghij", "type": "function", "function": {"name": "add", "arguments": {"a": 'x "V7"\né'}}}
# Each has the words that must be scored, with those of the last answer last.
SWEEP = {
    "plain": ({"messages": turns("Q1", " A1 \n\nis `this`.\n")}, [], ["A1 \n\nis `this`."]),
    "system": ({"messages": [{"role": "system", "content": "S1"}, *turns("Q1", "A1")]}, [], ["A1"]),
    "turns": ({"messages": turns("Q1", "A1", "Q2", "A2", "Q3", "A3")}, ["A1", "A2"], ["A3"]),
    "inline": (CHATS["reasoning"], ["A1"], ["T2", "A2"]),
    "reasoning_content": ({"messages": [*ASKED, answer("A1", reasoning_content="T1")]}, [], ["T1", "A1"]),
    "thinking": ({"messages": [*turns("Q1", "A1", "Q2"), answer("A2", thinking="T2")]}, ["A1"], ["T2", "A2"]),
    "tools": (CHATS["tools"], ["add"], ["A1"]),
    "last call": ({"messages": [*ASKED, CALLING | {"content": "A1"}], "tools": TOOLS}, [], ["A1", "add"]),
    "two calls": ({"messages": [*ASKED, answer("", tool_calls=[CALL, OTHER_CALL])], "tools": TOOLS}, [], ["add", "V7"]),
}
PLAIN = ("plain", "system", "turns", "inline")


def prompts(tokenizer, row):
    """What generation would give the last answer. A template that takes no system's message gets it in the question."""
    history, found = row["messages"][:-1], []
    options = {"tools": row.get("tools"), "tokenize": False, "add_generation_prompt": True}
    options["chat_template"] = _dated(tokenizer.chat_template)
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in history]
    switches = [{}, {"enable_thinking": True}, {"thinking": True}] if "T" in str(row["messages"][-1]) else [{}]
    for messages, switch in product((history, as_parts, turns("S1\n\nQ1")), switches):
        with suppress(TemplateError, TypeError, AttributeError):
            found.append(tokenizer.apply_chat_template(messages, **options, **switch))
    return found


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_under_every_template_a_chat_trains_whole_after_generations_prompt_or_is_refused(name):
    tokenizer = tokenizer_for(name)
    encoder, stop_ids = ChatEncoder(Encoder(tokenizer, tokenizer.eos_token_id)), Template(tokenizer).stop_ids
    for kind, (row, earlier, last) in SWEEP.items():
        try:
            words, rendered = encoder.words(chat_of(row))
            refusal = rendered.lost
        except ValueError as error:
            refusal = str(error)
        if refusal:
            assert kind not in PLAIN and "the chat template" in refusal, (kind, refusal)
            continue
        ids, is_scored = (words & ID_BITS).tolist(), words & SCORED != 0
        stop = np.flatnonzero(is_scored)[-1] + 1
        start = np.flatnonzero(~is_scored[:stop])[-1] + 1
        said, learnt = tokenizer.decode(ids[start:stop]), tokenizer.decode((words & ID_BITS)[is_scored])
        assert tokenizer.decode(ids[:start]) in prompts(tokenizer, row), kind
        assert all(part in said for part in last) and all(part in learnt for part in earlier), (kind, learnt)
        assert [token in stop_ids for token in ids[start:stop]].index(True) == stop - start - 1, (kind, said)
        assert not re.search(r"\b[QRS]\d", learnt), (kind, learnt)
        assert ("Adds." in tokenizer.decode(ids)) == ("tools" in row), kind
        assert rendered.dropped_reasoning == (kind == "inline" and "T1" not in learnt), kind


@pytest.mark.parametrize(
    ("name", "stops"),
    [("gptoss", {"<|return|>", "<|call|>"}), ("llama3_1_v2", {"<|eot_id|>"}), ("muse_spark", {"<|eot|>"})],
)
def test_only_what_ends_a_whole_answer_stops_generation(name, stops):
    tokenizer = tokenizer_for(name)
    assert set(tokenizer.convert_ids_to_tokens(Template(tokenizer).stop_ids)) == stops


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "qwen3_5_think"])
def test_an_answer_with_no_reasoning_closes_the_one_that_the_prompt_opens(tmp_path, name):
    assert re.match(r"</think>\s*A1<", scored(tmp_path, name, {"messages": turns("Q1", "A1")})[0])


@pytest.mark.parametrize("name", ["qwen2_5", "mistral_nemo"])
@pytest.mark.parametrize("roles", [("tool_call", "tool_response"), ("function_call", "observation")])
def test_calls_with_a_role_of_their_own_are_the_assistants(tmp_path, name, roles):
    calls = [{"role": roles[0], "content": json.dumps({"name": "add", "arguments": {"a": a}})} for a in (17, 18)]
    chat = [*ASKED, *calls, *[{"role": roles[1], "content": "R1"}] * 2, answer("A1")]
    called, last = scored(tmp_path, name, {"messages": chat, "tools": TOOLS})
    assert "17" in called and "18" in called and last.startswith("A1")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "smollm2"])
def test_an_unscored_answer_just_before_another_stays_unscored(tmp_path, name):
    chat = [*ASKED, answer("B1", loss=False), answer("A1"), *turns("Q2"), answer("B2", loss=False), answer("A2")]
    assert [re.findall(r"[AB]\d", part) for part in scored(tmp_path, name, {"messages": chat})] == [["A1"], ["A2"]]


@pytest.mark.parametrize("said", ["Use </think> to close it.", "Wrap it in <think> and </think> tags."])
def test_an_answer_may_speak_of_the_tags_of_reasoning(tmp_path, said):
    assert scored(tmp_path, "qwen3", {"messages": turns("Q1", said)}) == [f"<think>\n\n</think>\n\n{said}<|im_end|>"]


def test_calls_and_results_in_other_spellings_are_rendered_once():
    tokenizer, call = tokenizer_for("qwen3"), {"name": "add", "args": {"a": "V7"}}
    result = {"role": "tool", "content": "<tool_response>\nR1\n</tool_response>"}
    chat = [{"role": "system", "content": json.dumps(TOOLS)}, *ASKED, answer("", tool_calls=[], function_call=call)]
    row = {"messages": [*chat, result, {"role": "tool", "content": [1, 2]}, answer("A1")], "tools": TOOLS}
    _, rendered = ChatEncoder(Encoder(tokenizer, 257)).words(chat_of(row))
    assert [rendered.text.count(part) for part in ("V7", "Adds.", "<tool_response>", "[1, 2]")] == [1, 1, 2, 1]


def test_a_template_whose_markers_are_no_tokens_scores_each_answer():
    tokenizer = byte_tokenizer([], tokenizer_for("qwen3").chat_template)
    _, rendered = ChatEncoder(Encoder(tokenizer, 257)).words(chat_of({"messages": turns("Q1", "A1", "Q2", "A2")}))
    assert not rendered.lost and rendered.text[slice(*rendered.spans[0])] == "A1<|im_end|>"
