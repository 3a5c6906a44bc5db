"""Errors that the user can cure. Commands print them without a traceback and exit with 2."""

from collections.abc import Iterable
from typing import NamedTuple

KeyPath = tuple[str | int, ...]


class InputError(ValueError):
    """Bad input. The message names the key or file, and the cure."""


class Problem(NamedTuple):
    path: KeyPath
    message: str
    kind: str = "value_error"

    def __str__(self) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return f"{key.removeprefix('.') or 'spec'}: {self.message}"


def problem(key: str, message: str) -> Problem:
    return Problem(tuple(key.split(".")), message)


class SpecError(InputError):
    """Everything that is wrong with a spec."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def lines(self) -> list[str]:
        if len(self.problems) == 1:
            return [str(self.problems[0])]
        return [f"the spec has {len(self.problems)} problems:", *(f"  {found}" for found in self.problems)]

    def __str__(self) -> str:
        return "\n".join(self.lines())
