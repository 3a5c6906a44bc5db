"""Tokenizes SFT records. A token that the loss mask leaves out is stored as `~id`, which is negative."""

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
    """Give the plain token ids, without the loss mask that their signs hold."""
    return np.where(tokens < 0, ~tokens, tokens)


def _marked(ids: NDArray[Any], loss_mask: NDArray[np.bool_]) -> Record:
    """Fold a loss mask into the signs of the token ids."""
    loss_mask[:1] = False  # the first token is never a label
    return np.where(loss_mask, ids, ~ids).astype(RECORD_TYPE)


def _within(found: Located, spans: Sequence[Sequence[int]]) -> NDArray[np.bool_]:
    """Mark the tokens that lie inside the character spans. One that lies across the edge of a span is in it."""
    loss_mask = np.zeros(len(found.ids), bool)
    for start, stop in spans:
        loss_mask |= (found.stops > start) & (found.starts < stop)
    return loss_mask


def completions(chunk: Chunk, tokenizer: Tokenizer, bos: int | None, eos: int) -> list[Record]:
    """Tokenize prompt and completion records. The loss mask keeps the completion and the EOS after it."""
    read = list(chunk.objects("the keys 'prompt' and 'completion'"))
    pairs = [[chunk.text_in(record, key, line) for key in ("prompt", "completion")] for line, record in read]
    lines = [line for line, _ in read]
    located = tokenizer.locate([prompt + completion for prompt, completion in pairs])
    records = []
    for line, (prompt, _), found in zip(lines, pairs, located, strict=True):
        needs_bos = bos is not None and found.ids[:1].tolist() != [bos]
        opening = np.array([bos] if needs_bos else [], int)
        loss_mask = np.concatenate([np.zeros(len(opening), bool), found.stops > len(prompt), [True]])
        if not len(found.ids):
            raise chunk.fault(line, "the prompt and the completion are both empty; remove the record")
        records.append(_marked(np.concatenate([opening, found.ids, [eos]]), loss_mask))
    return records


def _chat(chunk: Chunk, line: int, record: dict[str, Any]) -> Chat:
    """Check a chat record, and give its messages and tools."""
    messages = record.get("messages")
    shape = "write each as {'role': ..., 'content': ...}"
    if not isinstance(messages, list):
        keys = ", ".join(map(repr, record))[:200]
        raise chunk.fault(line, f"expected a list under 'messages', and the keys are {keys}; {shape} in that list")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise chunk.fault(line, f"message {number} has no role; {shape}")
        if message.get("content") is not None or not message.get("tool_calls"):
            chunk.text_in(message, "content", line)
    roles = dict.fromkeys(message["role"] for message in messages)
    if "assistant" not in roles:
        found = f", only {', '.join(map(repr, roles))[:200]}" if roles else ""
        raise chunk.fault(line, f"no message has the role 'assistant'{found}; rename the role, or remove the record")
    tools = record.get("tools")
    if not (tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools))):
        raise chunk.fault(line, "'tools' is not a list of objects; write it as one, without quotes, or remove it")
    return {"messages": messages, "tools": tools}


def chats(chunk: Chunk, tokenizer: Tokenizer, template: ChatTemplate) -> list[Record]:
    """Render and tokenize chat records. The loss mask keeps the assistant's turns.

    The template alone adds special tokens, as in transformers.
    """
    read = list(chunk.objects("the key 'messages'"))
    lines = [line for line, _ in read]
    try:
        rendered = template.render([_chat(chunk, line, record) for line, record in read])
    except TemplateFailed as error:
        raise chunk.fault(lines[error.chat], str(error)) from None
    texts = []
    for line, (text, _) in zip(lines, rendered, strict=True):
        texts.append(chunk.text_in({"messages": text}, "messages", line))  # which refuses lone surrogates
    records = []
    for line, (_, turns), found in zip(lines, rendered, tokenizer.locate(texts, is_chat=True), strict=True):
        records.append(_marked(found.ids, _within(found, turns)))
        if not (records[-1] >= 0).any():
            raise chunk.fault(line, "the chat template shows none of the assistant's words; fix one of the two")
    return records
