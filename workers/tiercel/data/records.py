"""Records for fine-tuning, as tokens. A token that does not count in the loss is stored as `~id`, which is negative."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercel.data.chat import Chat, ChatTemplate, TemplateFailed
from tiercel.data.readers import Chunk
from tiercel.data.tokenizer import Located, Tokenizer

RECORD_TYPE = np.dtype("<i4")
Record = NDArray[np.int32]


def unmarked(tokens: NDArray[Any]) -> NDArray[Any]:
    return np.where(tokens < 0, ~tokens, tokens)


def _marked(ids: NDArray[Any], counts: NDArray[np.bool_]) -> Record:
    counts[:1] = False  # nothing comes before it
    return np.where(counts, ids, ~ids).astype(RECORD_TYPE)


def _within(found: Located, spans: Sequence[Sequence[int]]) -> NDArray[np.bool_]:
    """A token that lies across the edge of a span is in it."""
    counts = np.zeros(len(found.ids), bool)
    for start, stop in spans:
        counts |= (found.stops > start) & (found.starts < stop)
    return counts


def completions(chunk: Chunk, tokenizer: Tokenizer, beginning: int | None, end: int) -> list[Record]:
    read = list(chunk.objects("the keys 'prompt' and 'completion'"))
    pairs = [[chunk.text_in(record, key, line) for key in ("prompt", "completion")] for line, record in read]
    records = []
    for (line, _), (prompt, _), found in zip(read, pairs, tokenizer.locate(list(map("".join, pairs))), strict=True):
        opening = np.array([] if beginning is None or found.ids[:1].tolist() == [beginning] else [beginning], int)
        counts = np.concatenate([np.zeros(len(opening), bool), found.stops > len(prompt), [True]])
        if not len(found.ids):
            raise chunk.fault(line, "the prompt and the completion are both empty; remove the record")
        records.append(_marked(np.concatenate([opening, found.ids, [end]]), counts))
    return records


def _chat(chunk: Chunk, line: int, record: dict[str, Any]) -> Chat:
    messages, shape = record.get("messages"), "write each as {'role': ..., 'content': ...}"
    if not isinstance(messages, list):
        keys = ", ".join(map(repr, record))[:200]
        raise chunk.fault(line, f"expected a list under 'messages', and the keys are {keys}; {shape} in that list")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise chunk.fault(line, f"message {number} has no role; {shape}")
        if message.get("content") is not None or not message.get("tool_calls"):
            chunk.text_in(message, "content", line)
    if "assistant" not in (roles := dict.fromkeys(message["role"] for message in messages)):
        found = f", only {', '.join(map(repr, roles))[:200]}" * bool(roles)
        raise chunk.fault(line, f"no message has the role 'assistant'{found}; rename the role, or remove the record")
    tools = record.get("tools")
    if not (tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools))):
        raise chunk.fault(line, "'tools' is not a list of objects; write it as one, without quotes, or remove it")
    return {"messages": messages, "tools": tools}


def chats(chunk: Chunk, tokenizer: Tokenizer, template: ChatTemplate) -> list[Record]:
    """The template alone adds special tokens, as in transformers."""
    read = list(chunk.objects("the key 'messages'"))
    try:
        rendered = template.render([_chat(chunk, line, record) for line, record in read])
    except TemplateFailed as error:
        raise chunk.fault(read[error.chat][0], str(error)) from None
    texts = [
        chunk.text_in({"messages": text}, "messages", line) for (line, _), (text, _) in zip(read, rendered, strict=True)
    ]
    records = []
    for (line, _), (_, turns), found in zip(read, rendered, tokenizer.locate(texts, is_chat=True), strict=True):
        records.append(_marked(found.ids, _within(found, turns)))
        if not (records[-1] >= 0).any():
            raise chunk.fault(line, "the chat template shows none of the assistant's words; mend one of the two")
    return records
