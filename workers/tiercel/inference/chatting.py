"""The assistant's next turn, by the model's own template."""

from collections.abc import Callable, Iterator
from itertools import islice, takewhile

from tiercel.data.chat import Chat
from tiercel.inference.described import Described


def reply(described: Described, chat: Chat, go_on: Callable[[list[int]], Iterator[int]], max_tokens: int) -> str:
    """`go_on` samples the tokens after a prompt. A template without special tokens ends a turn with plain text."""
    tokenizer, template = described.require_tokenizer(), described.chat_template()
    (prompt,), closing = tokenizer.locate([template.prompt(chat)], is_chat=True), template.closing()
    ends, said = described.end_tokens_in_chats(), list[int]()
    for token in takewhile(lambda token: token not in ends, islice(go_on(prompt.ids.tolist()), max_tokens)):
        said.append(token)
        if closing and closing in (text := tokenizer.decode(said)):
            return text.partition(closing)[0]
    return tokenizer.decode(said)
