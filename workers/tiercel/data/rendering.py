"""The process in which chat templates run.

A template is untrusted code: Jinja's sandbox keeps it from files and objects, and the kernel limits its time and
memory. Only the standard library and Jinja may be imported here.

Each line of input is a request, and each chat in it gets one line of output.
"""

import json
import re
import resource
import signal
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 5  # of CPU time, for one chat
MAX_BYTES = 2**30  # of the process's address space
MAX_CHARACTERS = 2**22  # of one rendered chat
_OPENS, _CLOSES, _PLACEHOLDER = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode keeps these out of texts, for uses like this
_TODAY = datetime(2025, 1, 1)  # a job's tokens must not depend on the day

Message = dict[str, Any]
Span = tuple[int, int]


class _Generation(Extension):
    """transformers' `{% generation %}`, with which a template marks what the assistant says."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's declaration

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [nodes.Output([nodes.TemplateData(_OPENS)]), *body, nodes.Output([nodes.TemplateData(_CLOSES)])]


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    """Compile a template with the filters and globals that transformers provides, except the random ones."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    del jinja.filters["random"], jinja.globals["lipsum"]
    return jinja.from_string(source)


def _render(source: str, variables: dict[str, Any]) -> str:
    pieces, size = [], 0
    for piece in _compiled(source).generate(variables):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_CHARACTERS:
            _refuse(f"it writes more than {MAX_CHARACTERS:,} characters")
    return "".join(pieces)


def _generation_spans(text: str) -> Iterator[Span]:
    """Yield the spans that `{% generation %}` has marked, as positions in the text without its marks."""
    for before, found in enumerate(re.finditer(f"{_OPENS}(.*?){_CLOSES}", text, re.DOTALL)):
        yield found.start() - 2 * before, found.end() - 2 * before - 2


def _without_marks(text: str) -> str:
    return text.replace(_OPENS, "").replace(_CLOSES, "")


def _closing(render: Callable[[list[Message]], str], special: str) -> str:
    """Give what follows the assistant's words, up to and including the first special token."""
    probe = render([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PLACEHOLDER}])
    _, _, after = _without_marks(probe).partition(_PLACEHOLDER)
    found = re.search(special, after)
    return after[: found.end()] if found else after


def _common_prefix_length(text: str, other: str) -> int:
    return bisect_left(range(1, len(other) + 1), True, key=lambda length: not text.startswith(other[:length]))


def _turns(render: Callable[[list[Message]], str], messages: list[Message], text: str, special: str) -> Iterator[Span]:
    """Yield the span of each assistant turn, found as the text that changes when that message is replaced.

    Unlike rendering each prefix of the chat, this also works where a template rewrites the earlier turns.
    """
    ending = re.compile(rf"\s*(?:{special})")
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        replaced = [*messages[:index], {"role": "assistant", "content": _PLACEHOLDER}, *messages[index + 1 :]]
        head, is_shown, tail = render(replaced).partition(_PLACEHOLDER)
        if is_shown:
            start = _common_prefix_length(text, head)
            stop = len(text) - _common_prefix_length(text[start:][::-1], tail[::-1])
            if end := ending.match(text, stop):
                stop = end.end()
            else:
                closing = _closing(render, special)
                if text.startswith(closing, stop):
                    stop += len(closing)
            yield start, stop


def _answer(request: dict[str, Any], chat: dict[str, Any]) -> Any:
    # "(?!)" matches nothing.
    special = "|".join(map(re.escape, sorted(request["special"], key=len, reverse=True))) or "(?!)"
    variables = {"tools": chat.get("tools"), "documents": None, **request["variables"]}

    def render(messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        return _render(
            request["source"], variables | {"messages": messages, "add_generation_prompt": add_generation_prompt}
        )

    if request["wanted"] == "closing":
        return _closing(render, special)
    if request["wanted"] == "prompt":
        return _without_marks(render(chat["messages"], add_generation_prompt=True))
    if re.search(f"[{_OPENS}-{_PLACEHOLDER}]", json.dumps(chat, ensure_ascii=False)):
        _refuse("the chat has one of the noncharacters U+FDD0 to U+FDD2")
    text = render(chat["messages"])
    return _without_marks(text), list(_generation_spans(text)) or list(_turns(render, chat["messages"], text, special))


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for request in map(json.loads, sys.stdin):
        for chat in request["chats"]:
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # whose signal ends the process
            try:
                reply = {"answer": _answer(request, chat)}
            except MemoryError:
                reply = {"error": f"it takes more than {MAX_BYTES // 2**30} GiB"}
            except Exception as error:  # a template can raise any
                line = getattr(error, "lineno", None)
                where = f"its line {line}: " if line else ""
                reply = {"error": f"{where}{str(error)[:300]}"}
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(reply), flush=True)
            if "error" in reply:
                break


if __name__ == "__main__":
    _serve()
