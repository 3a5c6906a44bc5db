"""A chat template: how messages become text, and which of that text is the assistant's."""

import atexit
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from tiercel.data.tokenizer import Tokenizer
from tiercel.errors import InputError
from tiercel.spec.data import TextRules

Chat = dict[str, Any]  # `messages`, and perhaps `tools`


class TemplateFailed(InputError):
    def __init__(self, reason: str, chat: int = 0) -> None:
        super().__init__(f"the chat template fails ({reason}); mend the chat, or name another in data.chat_template")
        self.chat = chat  # its place among those that were given


def named_tokens(tokenizer: Tokenizer, rules: TextRules, settings: Mapping[str, Any]) -> dict[str, str]:
    """`eos_token` and the like, as a template and an export know them. Each is a special token."""
    added = tokenizer.added_tokens()
    named = {key: value for key, value in settings.items() if key.endswith("_token") and value in added.values()}
    own = {"eos_token": rules.eod_token_id, "bos_token": rules.opening_token}
    return named | {key: added[token] for key, token in own.items() if token in added}


class ChatTemplate(NamedTuple):
    source: str
    variables: dict[str, str]
    special: list[str]  # the spellings of the tokenizer's added tokens

    @classmethod
    def among(cls, settings: Mapping[str, Any], tokenizer: Tokenizer, rules: TextRules) -> Self | None:
        """`settings` are the keys of a tokenizer_config.json."""
        if isinstance(source := settings.get("chat_template"), list):
            source = next((each.get("template") for each in source if each.get("name") == "default"), None)
        if not isinstance(source, str):
            return None
        special = [spelling for spelling in tokenizer.added_tokens().values() if spelling.strip()]
        return cls(source, named_tokens(tokenizer, rules, settings), sorted(special))

    def render(self, chats: Sequence[Chat]) -> list[tuple[str, list[tuple[int, int]]]]:
        """Each one's text, and the characters of the assistant's turns with their endings."""
        return self._ask("turns", chats)

    def prompt(self, chat: Chat) -> str:
        """Which leaves the assistant's next turn open."""
        return self._ask("prompt", [chat])[0]

    def closing(self) -> str:
        """What ends the assistant's turn."""
        return self._ask("closing", [{}])[0]

    def _ask(self, wanted: Literal["turns", "prompt", "closing"], chats: Sequence[Chat]) -> list[Any]:
        answers: list[Any] = []
        with _one_request_at_a_time:
            process = _renderer()
            assert process.stdin
            assert process.stdout
            try:
                print(json.dumps({**self._asdict(), "wanted": wanted, "chats": chats}), file=process.stdin, flush=True)
                while len(answers) < len(chats) and "answer" in (reply := json.loads(process.stdout.readline())):
                    answers.append(reply["answer"])
            except (ValueError, BrokenPipeError):
                from tiercel.data.rendering import MOST_SECONDS

                _retire(process)
                if process.returncode != -signal.SIGPROF:
                    raise InputError(f"the process that renders chats ended with status {process.returncode}") from None
                raise TemplateFailed(f"it takes more than {MOST_SECONDS} s", len(answers)) from None
            except BaseException:  # the rest of its replies would be taken for the next request's
                _retire(process)
                raise
        if len(answers) < len(chats):
            raise TemplateFailed(reply["error"], len(answers))
        return answers


_one_request_at_a_time = threading.Lock()


@cache
def _renderer() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("rendering.py"))]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(_retire, process)
    return process


def _retire(process: subprocess.Popen[str]) -> None:
    _renderer.cache_clear()
    if process.returncode is None:
        process.kill()
        process.communicate()
