"""From a document to a spec that can run here, or to all the reasons why not."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tiercel.spec.errors import InputError, Problem, SpecError
from tiercel.spec.fp8 import check_without_engine
from tiercel.spec.job import JobSpec
from tiercel.spec.precision import engine_is_installed
from tiercel.spec.section import apply_rules, problems_in
from tiercel.spec.sources import source_files


def _unreadable_sources(key: str, roots: Sequence[Path] | None, spec: JobSpec) -> Iterator[Problem]:
    for index, source in enumerate(getattr(spec.data, key) or ()):
        try:
            source_files(source.path, roots)
        except InputError as error:
            yield Problem(("data", key, index), str(error), "source")


def _missing_engine(spec: JobSpec) -> Iterator[Problem]:
    if spec.precision.fp8 and spec.workers.accelerator != "cpu" and not engine_is_installed():
        yield from check_without_engine(spec.precision, "it is not installed (it is Tiercel's `gpu` extra)")


def validate_spec(document: Any, data_roots: Sequence[Path] | None = None) -> JobSpec:
    """Check the keys, the rules between them and the data files."""
    problems: list[Problem] = []
    try:
        spec = JobSpec.model_validate(document)
    except ValidationError as error:
        problems = problems_in(error)
        spec = JobSpec.salvage(document, (found.path for found in problems))
    file_rules = [partial(_unreadable_sources, key, data_roots) for key in ("sources", "validation")]
    problems += apply_rules([*file_rules, _missing_engine], spec, salvaged=bool(problems))
    if problems:
        raise SpecError(problems)
    return spec
