"""The `data` section, and the samples that it skips."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field

from tiercel.errors import Problem, problem
from tiercel.spec.section import Flag, NonNegative, Number, PathText, Positive, Section, Text, rule

BYTE_END_OF_DOCUMENT = 256
BYTE_VOCABULARY = 257


def is_hub_name(name: str) -> bool:
    """A local path is absolute by the time that it is in a spec, unless it plainly is one."""
    return name != "bytes" and not name.endswith(".json") and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


class Skips:
    """Ranges [from, to) of the sample order that a job passes over."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._consumed_before: list[int] = []  # each range
        self._skipped = [0]  # in all, once that many ranges are passed
        end = 0
        for first, stop in sorted(ranges):
            if stop > (start := max(first, end)):
                self._consumed_before.append(start - self._skipped[-1])
                self._skipped.append(self._skipped[-1] + stop - start)
                end = stop

    def position(self, consumed: int) -> int:
        """Where in the unskipped order the sample is that follows `consumed` others."""
        return consumed + self._skipped[bisect_right(self._consumed_before, consumed)]

    def within(self, consumed: int) -> dict[int, int]:
        """How many are skipped in all, at each of the first `consumed` samples where that number rises."""
        return {
            before: total
            for before, total in zip(self._consumed_before, self._skipped[1:], strict=True)
            if before < consumed
        }


TextFormat = Literal["text", "jsonl", "parquet"]
SourceKind = Literal["text", "chat", "completion"]
TokenId = Annotated[NonNegative, Field(lt=2**24)]
EDITION = 3


class Reading(NamedTuple):
    """How one source's files are found and read."""

    format: TextFormat | None = None
    text_key: str = "text"
    edition: int = EDITION
    kind: SourceKind = "text"
    template: str | None = None  # of chats: `data.chat_template`
    include: tuple[str, ...] | None = None

    @property
    def is_first_edition(self) -> bool:
        """The first release had no records, so a run of its edition reads those as the second does."""
        return self.edition == 1 and self.kind == "text"


def _listed(sources: Any) -> Any:
    if sources in ([], ()):
        raise ValueError("list at least one path")
    return [sources] if isinstance(sources, str | PurePath) else sources


Globs = Annotated[tuple[Annotated[Text, Field(min_length=1)], ...], Field(max_length=64), BeforeValidator(_listed)]


class Source(Section):
    path: PathText
    weight: Positive | None = None
    name: Annotated[Text, Field(min_length=1)] | None = None
    format: TextFormat | None = None
    text_key: Annotated[Text, Field(min_length=1)] | None = None
    kind: SourceKind = "text"
    include: Globs | None = None

    @classmethod
    def expand(cls, raw: Any) -> Any:
        return {"path": str(raw)} if isinstance(raw, str | PurePath) else raw

    @rule
    def _records_have_their_own_keys(self) -> Iterator[Problem]:
        if self.kind != "text" and self.text_key:
            yield problem("text_key", f"the keys of a {self.kind} record are fixed; remove it")
        if self.kind != "text" and self.format == "text":
            yield problem("format", f"{self.kind} records are in jsonl or parquet; use one of those")


def source_names(sources: Sequence[Source]) -> list[str]:
    """As metrics have them."""
    taken, names = {source.name for source in sources}, []
    for source in sources:
        name, copies = (last_part := PurePath(source.path).name or source.path), 1
        while not source.name and name in taken:
            name = f"{last_part}-{(copies := copies + 1)}"
        names.append(source.name or name)
        taken.add(names[-1])
    return names


def task_name(path: str) -> str:
    return PurePath(re.sub(r"(?i)\.(gz|zst|bz2|xz)$", "", path)).stem


Sources = Annotated[tuple[Source, ...], Field(max_length=1000), BeforeValidator(_listed)]
Tasks = Annotated[tuple[PathText, ...], Field(max_length=100), BeforeValidator(lambda raw: raw and _listed(raw))]


class TextRules(Section):
    """With a tokenizer, how text becomes a model's input. Exports carry these keys, and `init_from` reads them."""

    eod_token_id: TokenId | None = None
    """Ends each document of text. Null: the tokenizer's. Elsewhere: `--append-eod`."""
    add_bos: Flag | Literal["auto"] = "auto"
    """Open each document of text with a token. `auto`: where `init_from`'s tokenizer adds one."""
    bos_token_id: TokenId | None = None
    """That token. Null: the tokenizer's."""
    special_tokens: Literal["tokens", "text"] = "tokens"
    """`tokens`: a spelt-out one is that token, and the end token ends the document. `text`: it is ordinary text."""
    reset_at_documents: Flag = True
    """Nothing crosses a document's start. Elsewhere: `--reset-position-ids` and `--reset-attention-mask`."""

    @property
    def rules(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in TextRules.model_fields}

    @property
    def opening_token(self) -> int | None:
        return self.bos_token_id if self.add_bos is True else None

    @rule
    def _a_beginning_token_is_used(self) -> Iterator[Problem]:
        if self.bos_token_id is not None and self.add_bos is False:
            yield problem("bos_token_id", "has no effect under add_bos: false; remove it")


class DataSpec(TextRules):
    sources: Sources
    """Each a path, or `{path, include, weight, name, format, text_key, kind}`.
    Elsewhere: `--data-path`, NeMo `data_prefix`."""
    tokenizer: PathText | None = None
    """`bytes`, a hub name or a tokenizer.json. Null: `init_from`'s, else bytes for text.
    Elsewhere: `--tokenizer-model`."""
    chat_template: PathText | None = None
    """A Jinja file, for [chats](tuning.md#chat-templates) and exports. Null: the tokenizer's."""
    text_key: Annotated[Text, Field(min_length=1)] = "text"
    """The JSON key or Parquet column. Elsewhere: `--json-keys`."""
    shuffle: Flag = True
    """False: file order, or for records the order of their packed samples."""
    validation_fraction: Annotated[Number, Field(lt=1)] | None = None
    """Held out, spread over each source. Null: 0.01, unless there is `validation`. Elsewhere: `--split`."""
    validation: Sources | None = None
    """Separate sources to validate on. Elsewhere: `--valid-data-path`."""
    allow_overlap: Flag = False
    """Train although [held-out text is in a training source](data.md#overlap)."""
    tasks: Tasks = ()
    """Files of [multiple-choice questions](evaluation.md#tasks), scored at each validation."""
    skip_samples: Annotated[tuple[tuple[NonNegative, NonNegative], ...], Field(max_length=10_000)] = ()
    """Ranges `[from, to)` of the order to pass over. Elsewhere: `--iterations-to-skip`, in samples."""
    edition: Literal[1, 2, 3] | None = None
    """Leave this out. Tiercel records in it [how the run reads its data](data.md#editions)."""

    def reading(self, source: Source) -> Reading:
        return Reading(
            source.format,
            source.text_key or self.text_key if source.kind == "text" else "text",
            self.edition or EDITION,
            source.kind,
            self.chat_template if source.kind == "chat" else None,
            source.include,
        )

    @property
    def spreads_held_out(self) -> bool:
        """Runs of the first two editions hold out each source's end, and validate on the first samples of it."""
        return (self.edition or EDITION) > 2

    @property
    def resets(self) -> bool:
        """Whether any sample may hold several texts that are kept apart. Records always are."""
        has_records = any(source.kind != "text" for source in (*self.sources, *(self.validation or ())))
        return self.reset_at_documents or has_records or bool(self.tasks)

    def as_in(self, begun: "DataSpec") -> Self:
        """What this leaves open is as the run that it resumes or branches settled it."""
        left_open = {"edition": None, "eod_token_id": None, "add_bos": "auto"}
        left_open |= {} if self.add_bos is False else {"bos_token_id": None}
        return self.model_copy(update={k: getattr(begun, k) for k, v in left_open.items() if getattr(self, k) == v})

    @property
    def held_out_fraction(self) -> float:
        if self.validation_fraction is None:
            return 0.0 if self.validation else 0.01
        return self.validation_fraction

    @rule
    def _skips_are_ranges(self) -> Iterator[Problem]:
        for index, (first, stop) in enumerate(self.skip_samples):
            if first >= stop:
                yield Problem(
                    ("skip_samples", index), f"[{first}, {stop}) is empty; write [from, to) with from below to"
                )

    @rule
    def _all_sources_or_none_have_weights(self) -> Iterator[Problem]:
        if len({source.weight is None for source in self.sources}) > 1:
            yield problem("sources", "give every source a weight, or none to blend them by size")

    @rule
    def _metrics_have_distinct_names(self) -> Iterator[Problem]:
        names = {
            key: [each.name for each in getattr(self, key) or () if each.name] for key in ("sources", "validation")
        }
        for key, own in (names | {"tasks": list(map(task_name, self.tasks))}).items():
            if twice := [name for name in own if own.count(name) > 1]:
                yield problem(key, f"two are called {twice[0]!r}, and metrics go by name; rename one")

    @rule
    def _chats_have_special_tokens(self) -> Iterator[Problem]:
        if self.special_tokens == "text" and any(s.kind == "chat" for s in (*self.sources, *(self.validation or ()))):
            cure = "set it to tokens, in a new run whose model.init_from may be an export of this one"
            yield problem("special_tokens", f"a chat template spells its special tokens out; {cure}")

    @rule
    def _validation_is_named_once(self) -> Iterator[Problem]:
        if not self.validation:
            return
        if self.validation_fraction:
            yield problem("validation", "set this or validation_fraction, not both")
        if any(source.weight for source in self.validation):
            yield problem("validation", "every validation token counts the same; remove the weights")
