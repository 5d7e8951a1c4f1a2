"""What is scored under real chat templates. TRL ships each with a twin that marks its answers."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.corpora import byte_tokenizer, opened, turns, write_lines
from tests.trainer.test_chats import every_example
from trainer import InputError

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]*?[|\uff5c]>|<\w+_of_\w+>|<\w+\|>|<\|\w+>|\[/?[A-Z_]+\]")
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
WITHOUT_TOOLS = ["cohere2", "gemma3", "lfm2", "llama3", "mistral", "olmo3_think", "phi4", "smollm2"]
DROP_REASONING = ["deepseekv3", "qwen3", "qwen3_5_think", "qwen3_thinking_2507"]  # Their twins keep it.


def scored(folder, name, chat):
    """Each run of scored tokens, as text."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer(sorted(set(SPECIAL.findall(template))), template)
    corpus = opened(write_lines(folder / "chat.jsonl", [CHATS[chat]]), folder / "cache", tokenizer, seq_len=4096)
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
    assert last == (expected[1][expected[1].index("A2") :] if name == "deepseekv3" else expected[1])
    for chat in ("plain", "reasoning", "tools"):
        assert scored(tmp_path, f"{name}_training", chat) == marked(name, chat), chat


@pytest.mark.parametrize("name", ["llama3", "phi4", "smollm2"])
def test_a_template_that_would_drop_a_tool_call_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="leaves out the call of 'add'"):
        scored(tmp_path, name, "tools")
