"""How text becomes tokens, for training, `evaluate`, `generate` and exports alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tiercel.data import records
from tiercel.data.chat import ChatTemplate
from tiercel.data.readers import CHUNK_CHARACTERS, Chunk, pieces_of
from tiercel.data.token_files import type_for
from tiercel.data.tokenizer import Tokenizer
from tiercel.errors import InputError, SpecError, problem
from tiercel.spec.data import Reading, TextRules
from tiercel.storage import Place

RulesT = TypeVar("RulesT", bound=TextRules)

_LONGEST_AT_ONCE = 16 * CHUNK_CHARACTERS  # a tokenizer takes about a hundred bytes for each character of a text


def settled(rules: RulesT, tokenizer: Tokenizer, *, of_a_model: bool) -> RulesT:
    """With what they leave to the tokenizer filled in. Only a trained model's own may ask for a beginning token."""
    end, beginning, adds = rules.eod_token_id, rules.bos_token_id, rules.add_bos
    if adds == "auto":
        adds = beginning is not None or (of_a_model and tokenizer.adds_beginning())
    if adds and beginning is None and (beginning := tokenizer.beginning()) is None:
        raise SpecError([problem("data.add_bos", "the tokenizer names no beginning token; set data.bos_token_id")])
    end = tokenizer.end_of_document if end is None else end
    return rules.model_copy(update={"eod_token_id": end, "add_bos": adds, "bos_token_id": beginning})


def tokenizer_for_rules(rules: TextRules, tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer.with_special_tokens_as_text() if rules.special_tokens == "text" else tokenizer


class Encoded(NamedTuple):
    file: Place
    tokens: NDArray[Any]
    ends: NDArray[np.int64]  # of its texts, but for one that goes on


@dataclass(frozen=True)
class Encoding:
    """Everything that decides which tokens a source's files become."""

    tokenizer: Tokenizer
    end_of_document: int
    beginning: int | None
    reading: Reading
    template: ChatTemplate | None = None  # of chats

    @classmethod
    def of(
        cls, tokenizer: Tokenizer | None, rules: TextRules, reading: Reading, template: ChatTemplate | None = None
    ) -> Self:
        """`rules` are settled."""
        if tokenizer is None or rules.eod_token_id is None:
            raise InputError("the tokenizer names no token that ends a document; set data.eod_token_id")
        if reading.kind == "chat" and not template:
            raise InputError("the tokenizer came without a chat template; name a Jinja file in data.chat_template")
        return cls(tokenizer_for_rules(rules, tokenizer), rules.eod_token_id, rules.opening_token, reading, template)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.reading.kind != "text":
            return records.RECORD_TYPE
        return type_for(max(self.tokenizer.vocabulary, self.end_of_document + 1, (self.beginning or 0) + 1))

    @property
    def identity(self) -> tuple[object, ...]:
        tokenizer, reading = self.tokenizer, self.reading
        known = tokenizer.fingerprint, self.end_of_document, reading.text_key
        ignores = bool(tokenizer.definition) and not tokenizer.reads_special_tokens
        newer = self.beginning, ignores, reading.format, reading.is_first_edition
        if reading.kind != "text":
            return *known, *newer, reading.kind, self.template
        return known if newer == (None, False, None, True) else (*known, *newer)

    def encode(self, chunk: Chunk) -> Encoded:
        if self.reading.kind == "text":
            return self._encode_text(chunk)
        if self.template:
            found = records.chats(chunk, self.tokenizer, self.template)
        else:
            found = records.completions(chunk, self.tokenizer, self.beginning, self.end_of_document)
        ends = np.cumsum(list(map(len, found)), dtype=np.int64)
        return Encoded(chunk.file, np.concatenate([np.empty(0, self.dtype), *found]), ends)

    def _encode_text(self, chunk: Chunk) -> Encoded:
        documents = [list(self._in_parts(text)) for text in chunk.documents(self.reading.text_key)]
        parts, found, lengths = [part for document in documents for part in document], [], [0]
        is_long = len(parts) > len(documents)
        for batch in ([part] for part in parts) if is_long else [parts]:
            tokens, counts = self.tokenizer.encode(batch)
            found.append(tokens.astype(self.dtype))
            lengths += counts
        lasts = np.cumsum([] if chunk.is_open else list(map(len, documents)), dtype=np.int64)
        return Encoded(chunk.file, np.concatenate(found), np.cumsum(lengths, dtype=np.int64)[lasts])

    def _in_parts(self, text: str) -> Iterator[str]:
        if len(text) <= _LONGEST_AT_ONCE or self.reading.is_first_edition:
            yield text
        else:
            blocks = (text[at : at + CHUNK_CHARACTERS] for at in range(0, len(text), CHUNK_CHARACTERS))
            yield from (piece for piece, _ in pieces_of(blocks, self.tokenizer))


class Framer:
    """Opens and closes the documents of a stream of chunks. An empty one is left out. Records are whole already."""

    def __init__(self, encoding: Encoding) -> None:
        self._end, self._beginning, self._is_at_start = encoding.end_of_document, encoding.beginning, True
        tokenizer, is_first_edition = encoding.tokenizer, encoding.reading.is_first_edition
        self._is_spelt = tokenizer.reads_special_tokens and self._end in tokenizer.added_tokens()
        self._is_spelt &= not is_first_edition
        self._is_text = encoding.reading.kind == "text"

    def frame(self, encoded: Encoded) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The tokens, and where documents end among them."""
        if not self._is_text:
            return encoded.tokens, encoded.ends
        tokens = np.insert(encoded.tokens, encoded.ends, self._end)
        closes = encoded.tokens == self._end if self._is_spelt else np.zeros(len(encoded.tokens), bool)
        closes = np.insert(closes, encoded.ends, True)
        opens = np.concatenate([[self._is_at_start], closes])
        self._is_at_start, opens = opens[-1], opens[:-1]
        if (is_empty := opens & closes).any():
            tokens, opens, closes = tokens[~is_empty], opens[~is_empty], closes[~is_empty]
        if self._beginning is not None:  # a document that spells it out gets no second one
            starts = np.flatnonzero(opens & (tokens != self._beginning))
            tokens, closes = np.insert(tokens, starts, self._beginning), np.insert(closes, starts, False)
        return tokens, np.flatnonzero(closes) + 1


def prompt_tokens(prompts: Sequence[str], tokenizer: Tokenizer, rules: TextRules) -> list[list[int]]:
    """As documents that begin so would have them."""
    (tokens, lengths), opening = tokenizer_for_rules(rules, tokenizer).encode(prompts), rules.opening_token
    each = (part.tolist() for part in np.split(tokens, np.cumsum(lengths[:-1], dtype=int)))
    return [own if opening is None or own[:1] == [opening] else [opening, *own] for own in each]
