"""The `data` section."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from tiercel.spec.errors import Problem, problem
from tiercel.spec.section import Flag, NonNegative, Number, Positive, Section, Unsupported, rule

BYTE_END_OF_DOCUMENT = 256
BYTE_VOCABULARY = 257


class Source(Section):
    path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    weight: Positive | None = None

    @classmethod
    def expand(cls, raw: Any) -> Any:
        return {"path": str(raw)} if isinstance(raw, str | PurePath) else raw


def _listed(sources: Any) -> Any:
    if sources in ([], ()):
        raise ValueError("list at least one path")
    return [sources] if isinstance(sources, str | PurePath) else sources


Sources = Annotated[tuple[Source, ...], BeforeValidator(_listed)]


class DataSpec(Section):
    sources: Sources
    tokenizer: str | None = None
    eod_token_id: Annotated[NonNegative, Field(lt=2**16)] | None = None
    shuffle: Flag = True
    reset_at_documents: Flag = True
    validation_fraction: Annotated[Number, Field(lt=1)] | None = None
    validation: Sources | None = None

    unsupported: ClassVar = {
        "text_key": Unsupported("JSONL sources", ("text",)),
        "skip_samples": Unsupported("skipping of samples", ([], None)),
    }

    @property
    def end_of_document(self) -> int:
        return BYTE_END_OF_DOCUMENT if self.eod_token_id is None else self.eod_token_id

    @property
    def vocabulary(self) -> int:
        """The smallest vocabulary that holds every token of the data."""
        return max(BYTE_VOCABULARY, self.end_of_document + 1)

    @property
    def held_out_fraction(self) -> float:
        if self.validation_fraction is None:
            return 0.0 if self.validation else 0.01
        return self.validation_fraction

    @rule
    def _tokenizer_is_bytes(self) -> Iterator[Problem]:
        if self.tokenizer not in (None, "bytes"):
            yield Problem(("tokenizer",), "this release has only the byte tokenizer; use bytes", "unsupported")

    @rule
    def _all_sources_or_none_have_weights(self) -> Iterator[Problem]:
        if len({source.weight is None for source in self.sources}) > 1:
            yield problem("sources", "give every source a weight, or none to blend them by size")

    @rule
    def _validation_is_named_once(self) -> Iterator[Problem]:
        if not self.validation:
            return
        if self.validation_fraction:
            yield problem("validation", "set this or validation_fraction, not both")
        if any(source.weight for source in self.validation):
            yield problem("validation", "every validation token counts the same; remove the weights")
