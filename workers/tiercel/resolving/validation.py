"""From a document to a spec that can run here, or to all the reasons why not."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import ValidationError

from tiercel.resolving.pretrained import with_init_from
from tiercel.resolving.sources import Roots, is_tokenized, list_source, require_inside, tokenizer_file
from tiercel.spec.data import BYTE_VOCABULARY, Reading, is_hub_name
from tiercel.spec.errors import InputError, Problem, SpecError, problem
from tiercel.spec.fp8 import check_without_engine
from tiercel.spec.job import JobSpec
from tiercel.spec.precision import engine_is_installed
from tiercel.spec.section import apply_rules, problems_in
from tiercel.stores import File, locate

_LONGEST_TEMPLATE = 2**20  # bytes


class _FileRules:
    """In this order: the first two find the files that the others look at."""

    def __init__(self, roots: Roots | None, begun: JobSpec | None) -> None:
        self._roots, self._begun = roots, begun and begun.data
        self._kept_tokenizer = begun and begun.data.tokenizer
        self._files: dict[tuple[str, int], list[File]] = {}

    def sources_exist(self, spec: JobSpec) -> Iterator[Problem]:
        return self._find(spec, "sources")

    def validation_exists(self, spec: JobSpec) -> Iterator[Problem]:
        return self._find(spec, "validation")

    def _find(self, spec: JobSpec, key: str) -> Iterator[Problem]:
        for index, source in enumerate(getattr(spec.data, key) or ()):
            edition = spec.data.edition or (self._begun and self._begun.edition)
            reading = Reading(source.format, is_first_edition=edition == 1)
            try:
                self._files[key, index] = files = list_source(source.path, reading, self._roots).files
            except InputError as error:
                yield Problem(("data", key, index), str(error), "source")
            else:
                if source.text_key and (is_tokenized(files) or source.format == "text"):
                    yield Problem(("data", key, index, "text_key"), "only JSONL and Parquet have keys; remove it")

    def validation_is_apart(self, spec: JobSpec) -> Iterator[Problem]:
        """The same source in both lists is deliberate. A training folder that holds the validation file is not."""
        lists = {
            key: [[str(file.place) for file in files] for (at, _), files in self._files.items() if at == key]
            for key in ("sources", "validation")
        }
        trained = {file for files in lists["sources"] if files not in lists["validation"] for file in files}
        if leaked := trained.intersection(file for files in lists["validation"] for file in files):
            yield problem("data.validation", f"{min(leaked)} is also in data.sources; move it, or narrow the source")

    def tokenizer_exists(self, spec: JobSpec) -> Iterator[Problem]:
        if (name := spec.data.tokenizer) and name not in ("bytes", self._kept_tokenizer) and not is_hub_name(name):
            try:
                tokenizer_file(name, self._roots)
            except InputError as error:
                yield Problem(("data", "tokenizer"), str(error), "source")

    def chat_template_exists(self, spec: JobSpec) -> Iterator[Problem]:
        if (name := spec.data.chat_template) and name != (self._begun and self._begun.chat_template):
            try:
                require_inside(file := locate(name), self._roots)
                if not file.exists() or file.stat().size > _LONGEST_TEMPLATE:
                    raise InputError(f"{name} is not a file of at most 1 MiB; name a Jinja file")
            except (InputError, OSError) as error:
                yield Problem(("data", "chat_template"), str(error), "source")

    def vocabulary_is_known(self, spec: JobSpec) -> Iterator[Problem]:
        kinds = {is_tokenized(files) for files in self._files.values()}
        tokenizer, size = spec.data.tokenizer, spec.model.vocab_size
        if True in kinds and not (tokenizer or size):
            yield problem("model.vocab_size", "a .bin source does not tell its vocabulary; set this or data.tokenizer")
        if spec.model.init_from and not tokenizer and False in kinds:
            yield problem("data.tokenizer", "model.init_from has no tokenizer.json; name the one it was trained with")
        elif size and size < BYTE_VOCABULARY and (tokenizer == "bytes" or (not tokenizer and False in kinds)):
            yield problem("model.vocab_size", f"bytes need at least {BYTE_VOCABULARY}; raise it, or leave it null")


def _missing_engine(has_engine: bool | None, spec: JobSpec) -> Iterator[Problem]:
    if (
        spec.precision.fp8
        and spec.workers.accelerator != "cpu"
        and not (engine_is_installed() if has_engine is None else has_engine)
    ):
        yield from check_without_engine(spec.precision, "it is not installed (it is Tiercel's `gpu` extra)")


def validate_spec(
    document: Any, data_roots: Roots | None = None, *, has_engine: bool | None = None, begun: JobSpec | None = None
) -> JobSpec:
    """Check the keys, the rules between them, and that the files and the plug-ins exist.

    `has_engine` is of the workers' machines. `begun` is the stored spec of the run that this one resumes or branches.
    """
    problems: list[Problem] = []
    try:
        document = with_init_from(document, data_roots, begun)
    except SpecError as error:
        problems, document = error.problems, {**document, "model": None}
    try:
        spec = JobSpec.model_validate(document)
    except ValidationError as error:
        found = problems_in(error)
        spec = JobSpec.salvage(document, (each.path for each in found))
        problems += [each for each in found if not (problems and each.path[:1] == ("model",))]
    files = _FileRules(data_roots, begun)
    rules = (
        files.sources_exist,
        files.validation_exists,
        files.validation_is_apart,
        files.tokenizer_exists,
        files.chat_template_exists,
        files.vocabulary_is_known,
        partial(_missing_engine, has_engine),
        lambda spec: spec.model.check_installed(by_trial=True),
        lambda spec: spec.optimizer.kind.check_installed(by_trial=True),
    )
    problems += apply_rules(rules, spec, salvaged=bool(problems))
    if problems:
        raise SpecError(problems)
    return spec
