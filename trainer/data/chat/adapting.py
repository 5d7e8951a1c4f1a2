"""Puts a chat's parts where its template reads them."""

import re
from dataclasses import replace

from trainer.data.chat.forms import REASONING, Chat, Turn, reasoning_of
from trainer.data.chat.omissions import parts_of
from trainer.data.chat.template import CLOSES, OPENS, RESULT_TAGS, THINKING, Template, inline

SHIELD = "Zq7xsx7qZ"  # Inside a tag, it hides that from the template. It is taken out of the rendered text.
# Generated text often lacks the tag that its prompt opened. Its reasoning still ends with a line.
INLINE_REASONING = re.compile(rf"(?s)\s*{OPENS}.*?{CLOSES}|(?:(?!{OPENS}|{CLOSES}).)*(?:\n{CLOSES}|{CLOSES}\n)")


def adapted(chat: Chat, template: Template) -> Chat:
    chat = _with_tools_once(_with_system_in_place(chat, template), template)
    chat = replace(chat, messages=[*chat.messages[:-1], _with_quoted_tags_hidden(chat.messages[-1])])
    if parts_of(chat.messages[-1])[0] and any(chat.options.get(key) is False for each in THINKING for key in each):
        chat = replace(chat, lost=chat.lost or "its last answer has reasoning, which its chat_template_kwargs turn off")
    return _with_reasoning_in_place(chat, template)


def _with_quoted_tags_hidden(turn: Turn) -> Turn:
    """An answer may speak of the reasoning's tags, and templates would cut it at them."""
    found = INLINE_REASONING.match(content := turn["content"])
    start = found.end() if found else 0
    return turn | {"content": content[:start] + content[start:].replace(CLOSES, CLOSES[0] + SHIELD + CLOSES[1:])}


def _with_tools_once(chat: Chat, template: Template) -> Chat:
    """Hermes' data lists its tools in the system's message, and has its results in tags, as templates would write."""
    options, first = chat.options, chat.messages[0]
    names = [re.escape(str(tool.get("function", tool).get("name"))) for tool in options.get("tools") or ()]
    if first["role"] == "system" and all(
        re.search(rf"""name["']:\s*["']{name}["']""", first["content"]) for name in names
    ):
        options = {key: value for key, value in options.items() if key != "tools"}

    def unwrapped(turn: Turn) -> Turn:
        text = turn["content"].strip()
        if not (turn["role"] == "tool" and text.startswith(RESULT_TAGS[0]) and template.wraps_results):
            return turn
        return turn | {"content": text.removeprefix(RESULT_TAGS[0]).removesuffix(RESULT_TAGS[1]).strip()}

    return replace(chat, messages=list(map(unwrapped, chat.messages)), options=options)


def _with_system_in_place(chat: Chat, template: Template) -> Chat:
    """Under a template that refuses the role, the system's message opens the first question."""
    if [turn["role"] for turn in chat.messages[:2]] != ["system", "user"] or template.takes_system:
        return chat
    system, user, *rest = chat.messages
    first = user | {"content": "\n\n".join(filter(None, (system["content"], user["content"])))}
    return replace(chat, messages=[first, *rest], scored=[at - 1 for at in chat.scored])


def _with_reasoning_in_place(chat: Chat, template: Template) -> Chat:
    """Gives the answers to the last question their reasoning in the form that the template reads."""
    messages, last = list(chat.messages), chat.messages[-1]
    reasoning, answer = parts_of(last)
    has_any = reasoning or CLOSES in last["content"] or any(map(reasoning_of, messages))
    if not has_any or not (form := template.reasoning):
        return chat
    for at in reversed(range(len(messages) - 1)):
        if messages[at]["role"] == "user":
            break
        if form.key in REASONING and (thought := reasoning_of(messages[at])):
            messages[at] = {form.key: thought} | messages[at]
    if reasoning_of(last) or (CLOSES in form.closing and form.key != "content"):
        messages[-1] = {key: value for key, value in last.items() if key not in REASONING} | {"content": answer}
        if form.key == "content":
            messages[-1]["content"] = inline(reasoning, answer)
        elif reasoning:
            messages[-1][form.key or REASONING[0]] = reasoning
    elif CLOSES not in form.closing:
        reasoning = ""  # It is in another model's tags, and stays a part of the answer.
    return replace(chat, messages=messages, options=(form.options if reasoning else {}) | chat.options)
