"""The line of a spec's text that a problem is about."""

import re
from collections.abc import Sequence

import yaml

from tiercel.errors import KeyPath, Problem
from tiercel.spec.documents import MAX_YAML_CHARACTERS


def _line(node: yaml.Node | None, path: KeyPath) -> int | None:
    """Of the deepest part of the path that is written down."""
    line = None
    for part in path:
        if isinstance(node, yaml.MappingNode):
            written, node = next(((key, value) for key, value in node.value if key.value == str(part)), (None, None))
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            written = node = node.value[part]
        else:
            break
        line = written.start_mark.line + 1 if written else line
    return line


def lines_of(problems: Sequence[Problem], text: str) -> list[int | None]:
    """A problem without a key is one of syntax, and names its line itself."""
    root = None
    if any(problem.path for problem in problems) and len(text) <= MAX_YAML_CHARACTERS:
        try:
            root = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)  # JSON may be indented with tabs
        except yaml.YAMLError:
            return [None] * len(problems)
    named = (re.match(r"the request body(?:,|: the key .* at) line (\d+)", problem.message) for problem in problems)
    return [int(found[1]) if found else _line(root, each.path) for found, each in zip(named, problems, strict=True)]
