"""Tokenizes text, with working memory that does not grow with a document's length."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np

PIECE_CHARS = 2**17  # A tokenizer takes about 200 bytes for each character.
CONTEXT_CHARS, TRIED_CUTS = 1024, 64


class Encoder:
    def __init__(self, tokenizer: Any, eos: int | None) -> None:
        self.tokenizer, self.eos = tokenizer, eos
        self.recurring = lru_cache(256)(self.plain)  # Many rows share some short texts.
        self.opening, self._closing = list[int](), list[int]()
        if tokenizer is not None:  # Rows of token ids need none.
            bare, whole = self.plain("a"), tokenizer("a")["input_ids"]
            at = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
            self.opening, self._closing = whole[:at], whole[at + len(bare) :]

    def _encode(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def plain(self, text: str) -> list[int]:
        return list(self._encode(text)["input_ids"])

    def ids(self, text: str) -> np.ndarray:
        """Tokenizes text of any length, and adds no special token."""
        pieces = (self.plain(text[start:stop])[known:] for start, stop, known in self._pieces(text))
        return np.concatenate([np.array(piece, "<u4") for piece in pieces])

    def located(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and each token's span of characters. It needs a fast tokenizer."""
        ids, places = [], []
        for start, stop, known in self._pieces(text):
            found = self._encode(text[start:stop], return_offsets_mapping=True)
            ids.append(np.array(found["input_ids"][known:], "<u4"))
            places.append(np.fromiter(chain(*found["offset_mapping"][known:]), np.int32) + start)
        return np.concatenate(ids), np.concatenate(places).reshape(-1, 2)

    def document(self, text: str) -> np.ndarray:
        """Tokenizes a document so that it has the tokenizer's special tokens once, and ends in end-of-text."""
        ids = self.opened(self.ids(text))
        if self._closing and ids[-len(self._closing) :].tolist() != self._closing:
            ids = np.append(ids, np.array(self._closing, "<u4"))
        return self.ended(ids)

    def opened(self, ids: np.ndarray) -> np.ndarray:
        has_it = ids[: len(self.opening)].tolist() == self.opening
        return ids if has_it else np.append(np.array(self.opening, "<u4"), ids)

    def ended(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.eos is None or self.eos in ids[-1:] else np.append(ids, np.uint32(self.eos))

    def _pieces(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yields each piece's start and stop, and how many of its tokens only repeat the last piece as context."""
        cut = start = known = 0
        while len(text) - cut > 2 * PIECE_CHARS:
            cut, context = self._cut(text, cut + PIECE_CHARS)
            yield start, cut, known
            start, known = cut - CONTEXT_CHARS, context
        yield start, len(text), known

    def _cut(self, text: str, near: int) -> tuple[int, int]:
        """Finds a place before which the tokens do not depend on what follows, and counts its context's tokens."""
        places = range(near, near + PIECE_CHARS // 2)
        between_words = (at for at in places if text[at] == " " and text[at - 1].isalnum())
        for at in chain(islice(between_words, TRIED_CUTS), places[:TRIED_CUTS]):
            context = self.plain(text[at - CONTEXT_CHARS : at])
            if self.plain(text[at - CONTEXT_CHARS : at + CONTEXT_CHARS])[: len(context)] == context:
                return at, len(context)
        return self._cut(text, places.stop) if places.stop + PIECE_CHARS < len(text) else (len(text), len(text))
