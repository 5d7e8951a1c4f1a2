"""A small tokenizer and chats for it, and data as a run opens it."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from trainer.data.corpus import DataOptions, open_data
from trainer.data.reading.folders import TRAINING, FileRules
from trainer.data.reading.sources import find_sources
from trainer.data.tokenizing import Reading

BYTES = ByT5Tokenizer()
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]


def byte_tokenizer(special=ROLES, template=TEMPLATE, adds_bos=False, **named):
    """A token for each byte, and for each of `special`."""
    alphabet = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(alphabet, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *special])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    named = {"bos_token": "<s>", "eos_token": "</s>", **named}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)


def opened(name, cache, tokenizer=BYTES, vocabulary=384, seq_len=10, held_out=0, splits=TRAINING, **options):
    names = name if isinstance(name, list) else [name]
    reading = Reading(**{name: options.pop(name) for name in Reading.__annotations__ if name in options})
    sources = [
        source for each in names for source in find_sources(str(each), FileRules(splits, bool(reading.unusable)))
    ]
    options = DataOptions(
        vocabulary, seq_len, cache, tokenizer, **{"eos": tokenizer.eos_token_id, **options}, reading=reading
    )
    found = open_data(str(names[0]), sources, options, held_out)
    return found if held_out else found[0]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turns(*said):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]


def random_chats(rng, count):
    def words():
        return " ".join(rng.choice(["a", "no", "yes"]) for _ in range(rng.randint(1, 3)))

    return [turns(*(words() for _ in range(rng.choice([2, 2, 4])))) for _ in range(count)]


def by_hand(tokenizer, chat):
    """A chat's ids under TEMPLATE, and its labels."""
    ids, labels = [], []
    for turn in chat:
        said = turn["role"] == "assistant"
        for text, scored in ((f"<|{turn['role']}|>", False), (turn["content"] + "<|end|>", said), ("\n", False)):
            ids += (found := tokenizer(text, add_special_tokens=False)["input_ids"])
            labels += found if scored else [-100] * len(found)
    return ids, labels
