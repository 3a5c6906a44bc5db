"""Generates the assistant's next turn, with the model's own chat template."""

from collections.abc import Callable, Iterator
from itertools import islice

from tiercel.data.chat import Chat
from tiercel.inference.described import Described


def reply(described: Described, chat: Chat, sample: Callable[[list[int]], Iterator[int]], max_tokens: int) -> str:
    """Generate the assistant's reply to a chat. `sample` yields the tokens that follow a prompt."""
    tokenizer = described.require_tokenizer()
    template = described.chat_template()
    (prompt,) = tokenizer.locate([template.prompt(chat)], is_chat=True)
    closing = template.closing()
    stop_tokens = described.end_tokens_in_chats()
    generated: list[int] = []
    for token in islice(sample(prompt.ids.tolist()), max_tokens):
        if token in stop_tokens:
            break
        generated.append(token)
        # A template without special tokens ends a turn with plain text.
        if closing and closing in (text := tokenizer.decode(generated)):
            return text[: text.index(closing)]
    return tokenizer.decode(generated)
