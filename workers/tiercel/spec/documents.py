"""A spec as people write it: YAML or JSON text, and `--set` overrides."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from tiercel.errors import InputError
from tiercel.spec.characters import explain_character
from tiercel.spec.spelling import Spelt, read_by_key
from tiercel.spec.syntax import Slip, comment_in_json, json_slip, stray_character, yaml_slip

MAX_VALUES = 100_000  # after YAML aliases are expanded
MAX_DEPTH = 32
_SURROGATE = re.compile("[\ud800-\udfff]")
MAX_YAML_CHARACTERS = 2**18  # its parser is slow; JSON may be longer


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token_class: Any) -> None:
        """The scanner's time grows with the square of the depth."""
        if self.flow_level >= MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)

    def construct_document(self, node: yaml.Node) -> Any:
        _check_tree(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        return Spelt(value, node.value) if isinstance(value, int | float) else value


# YAML 1.1 reads 1e-3 as text, and 2025-01-31 as a date, which no key takes.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _check_tree(root: yaml.Node) -> None:
    pending, seen = [root], 0
    while pending:
        node = pending.pop()
        if (seen := seen + 1) + len(pending) > MAX_VALUES:
            raise yaml.YAMLError(f"it expands to more than {MAX_VALUES} values")
        if isinstance(node, yaml.MappingNode):
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            _refuse_duplicates([key.value for key in keys], {key.value: key.start_mark.line + 1 for key in keys})
            pending.extend(part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)


def _refuse_duplicates(keys: Iterable[str], last_lines: Mapping[str, int] | None = None) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            place = f", again at line {last_lines[key]}" if last_lines else ""
            raise yaml.YAMLError(f"the key {key!r} appears twice{place}; keep one")


_JSON_NUMBERS: dict[str, Any] = {
    "parse_int": lambda text: Spelt(int(text), text),
    "parse_float": lambda text: Spelt(float(text), text),
}


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_duplicates(key for key, _ in pairs)
    return dict(pairs)


def _refusal(name: str, slip: Slip) -> InputError:
    return InputError(f"{name}, line {slip.line}: {slip.message}" if slip.line else f"{name}: {slip.message}")


def _load_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def _load(text: str) -> Any | Slip:
    try:  # YAML refuses JSON that is indented with tabs
        return json.loads(text, object_pairs_hook=_json_object, **_JSON_NUMBERS)
    except json.JSONDecodeError as error:
        as_json = json_slip(error)
    if len(text) > MAX_YAML_CHARACTERS:
        too_long = f"it is not valid JSON, and YAML may have at most {MAX_YAML_CHARACTERS:,} characters"
        return as_json or Slip(None, too_long)
    try:
        return comment_in_json(text) or _load_yaml(text)
    except yaml.MarkedYAMLError as error:
        return as_json or yaml_slip(text, error, _load_yaml)
    except yaml.reader.ReaderError as error:
        return Slip(text.count("\n", 0, error.position) + 1, explain_character(text[error.position]))


def _parse_value(text: str, name: str, key: str = "") -> Any:
    try:
        value = read_by_key(_load(text), key)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{name}: {error}") from None
    except RecursionError:
        raise InputError(f"{name}: nested more than {MAX_DEPTH} deep") from None
    if isinstance(value, Slip):
        raise _refusal(name, value)
    return value


def parse_document(text: str, name: str) -> dict[str, Any]:
    document = _parse_value(text, name)
    _check_values(document, name)
    if slip := stray_character(text, document):
        raise _refusal(name, slip)
    if not isinstance(document, dict):
        raise InputError(f"{name}: expected a mapping of keys, such as model, batch, data and train")
    return document


def _check_values(document: Any, name: str) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        inside = (
            [*value, *value.values()] if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list)
        )
        level = [part for parts in inside for part in parts]
        if any(isinstance(value, str) and _SURROGATE.search(value) for value in level):
            raise InputError(f"{name}: a text has half of a surrogate pair; write the character itself")
    if level:
        raise InputError(f"{name}: nested more than {MAX_DEPTH} deep")


def apply_override(document: dict[str, Any], override: str) -> None:
    """Apply one `a.b=value`; the value is YAML."""
    merge_overrides(document, parse_overrides([override]), replace=True)


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Each `a.b=value` by its dotted key."""
    parsed = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"--set {override}: write it as key=value, for example optimizer.lr=1e-3")
        parsed[key.strip()] = _override_value(key.strip(), value)
    return parsed


def parse_choices(key: str, text: str) -> list[Any]:
    """Values for one key, with commas between them."""
    return _parse_value(f"[{text}]", f"--grid {key}", key)


def _override_value(key: str, text: str) -> Any:
    name = f"--set {key}"
    if not text.strip(" ") and _needs_a_value(key):
        raise InputError(f"{name}: there is nothing after =; write a value, or null for the default")
    value = _parse_value(text, name, key)
    if slip := stray_character(key + text, {key: value}):
        raise InputError(f"{name}: {slip.message}")
    return value


def _needs_a_value(key: str) -> bool:
    """An unset shell variable must not bring back a default unnoticed."""
    from tiercel.spec.job import JobSpec  # slow to import, and seldom needed

    return JobSpec.null_is_absence(key) and not key.startswith("precision.")  # which has always taken it


def merge_overrides(document: dict[str, Any], overrides: Mapping[str, Any], *, replace: bool = False) -> None:
    """Keys may be dotted. A mapping changes only the keys that it has, unless it is to `replace` the whole."""
    for key, value in overrides.items():
        *parents, last = str(key).split(".", MAX_DEPTH)
        section = document
        for parent in parents:
            section = _subsection(section, parent, key)
        if isinstance(value, dict) and not replace and last != "labels":
            merge_overrides(_subsection(section, last, key), value)
        else:
            section[last] = value


def _subsection(section: dict[str, Any], name: str, key: str) -> dict[str, Any]:
    child = section.get(name)
    if name == "precision" and not isinstance(child, dict | None):
        child = {"mode": child}
    if not isinstance(child, dict | None):
        raise InputError(f"cannot override {key}: {name} has no keys; set it as a whole")
    section[name] = dict(child or {})
    return section[name]
