"""From a document to a spec that can run here, or to all the reasons why not."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import ValidationError

from tiercel.errors import InputError, KeyPath, Problem, SpecError, problem
from tiercel.resolving.overlaps import held_out_split, shared_file
from tiercel.resolving.pretrained import with_init_from
from tiercel.resolving.sources import Missing, Roots, is_tokenized, list_source, require_inside, tokenizer_file
from tiercel.spec.changes import SHAPE
from tiercel.spec.data import BYTE_VOCABULARY, EDITION, Reading, is_hub_name
from tiercel.spec.fp8 import check_without_engine
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import ROLES, Listed, Role, data_by_phase, listed_sources
from tiercel.spec.moe import shape_of
from tiercel.spec.phases import overlaid
from tiercel.spec.precision import engine_is_installed
from tiercel.spec.section import apply_rules, problems_in
from tiercel.storage import File, locate

_LONGEST_TEMPLATE = 2**20  # bytes
_ALLOW_OVERLAP = "or set data.allow_overlap to train on it all the same"


class _FileRules:
    """In this order: the first two find the files that the others look at."""

    def __init__(self, roots: Roots | None, begun: JobSpec | None, *, needs_corpus: bool) -> None:
        self._roots, self._begun, self._needs_corpus = roots, begun and begun.data, needs_corpus
        self._kept_tokenizer = begun and begun.data.tokenizer
        self._begun_with = {
            (role, each.source.path, each.source.include)
            for role in ROLES
            for each in (listed_sources(begun, role) if begun else ())
        }
        self._templates = {data.chat_template for data in data_by_phase(begun)} if begun else ()
        self._tasks = {task for data in data_by_phase(begun) for task in data.tasks} if begun else ()
        self._files: dict[Role, list[tuple[Listed, list[File]]]] = {role: [] for role in ROLES}

    def sources_exist(self, spec: JobSpec) -> Iterator[Problem]:
        return self._find(spec, "sources")

    def validation_exists(self, spec: JobSpec) -> Iterator[Problem]:
        return self._find(spec, "validation")

    def _find(self, spec: JobSpec, role: Role) -> Iterator[Problem]:
        for listed in listed_sources(spec, role):
            source, _, _, path, places = listed
            edition = spec.data.edition or (self._begun and self._begun.edition) or EDITION
            reading = Reading(source.format, edition=edition, kind=source.kind, include=source.include)
            try:
                files = list_source(source.path, reading, self._roots).files
            except InputError as error:
                may_be_past = self._is_known(listed) and places[-1] < len(data_by_phase(spec)) - 1
                may_come = isinstance(error, Missing) and not self._needs_corpus
                if not (may_come or (may_be_past and _is_gone(source.path, reading))):
                    yield Problem(path, str(error), "source")
            else:
                self._files[role].append((listed, files))
                if source.text_key and (is_tokenized(files) or source.format == "text"):
                    yield Problem((*path, "text_key"), "only JSONL and Parquet have keys; remove it")

    def validation_is_apart(self, spec: JobSpec) -> Iterator[Problem]:
        """A run has one held-out set, so no phase may train on any phase's. What a run has begun with stands."""
        if spec.data.allow_overlap:
            return
        for validated, own_files in self._files["validation"]:
            is_known = self._is_known(validated)
            trained = [
                file
                for each, files in self._files["sources"]
                if not (is_known and self._is_known(each))
                for file in files
            ]
            if shared := shared_file(trained, own_files):
                original, twin = (file.place for file in shared)
                where = "is also in data.sources" if original == twin else f"is the same as {original} in data.sources"
                yield Problem(validated.path, f"{twin} {where}; narrow the source with its `include`, {_ALLOW_OVERLAP}")

    def no_test_split_is_trained_on(self, spec: JobSpec) -> Iterator[Problem]:
        for each, files in self._files["sources"]:
            if spec.data.allow_overlap or self._is_known(each):
                continue
            if splits := held_out_split(each.source.path, files):
                yield Problem(
                    each.path,
                    f"{each.source.path} has {splits[1]} beside {splits[0]}, and would train on both; say which files "
                    f"are meant with the source's `include`, as in `include: '*train*'`, {_ALLOW_OVERLAP}",
                )

    def _is_known(self, listed: Listed) -> bool:
        return (listed.role, listed.source.path, listed.source.include) in self._begun_with

    def tokenizer_exists(self, spec: JobSpec) -> Iterator[Problem]:
        if (name := spec.data.tokenizer) and name not in ("bytes", self._kept_tokenizer) and not is_hub_name(name):
            try:
                tokenizer_file(name, self._roots)
            except InputError as error:
                yield Problem(("data", "tokenizer"), str(error), "source")

    def templates_and_tasks_exist(self, spec: JobSpec) -> Iterator[Problem]:
        """A run has a copy of its templates, and a past phase's tasks are not needed."""
        for place, data in enumerate(data_by_phase(spec)):
            own = spec.phases[place].data if getattr(spec, "phases", ()) else {}
            named: list[tuple[KeyPath, str, bool]] = [
                (("tasks", index), task, task in self._tasks or not self._needs_corpus)
                for index, task in enumerate(data.tasks)
            ]
            if template := data.chat_template:
                named.append((("chat_template",), template, template in self._templates))
            for key, name, may_be_gone in named:
                try:
                    self._require_file(name, may_be_gone=may_be_gone, is_template=key == ("chat_template",))
                except (InputError, OSError) as error:
                    yield Problem((*("phases", place) * (key[0] in own), "data", *key), str(error), "source")

    def _require_file(self, name: str, *, may_be_gone: bool, is_template: bool) -> None:
        require_inside(file := locate(name), self._roots)
        if not (file.exists() or may_be_gone):
            raise InputError(f"{name} is not a file; name a {'Jinja' if is_template else 'JSONL'} file")
        if is_template and file.exists() and file.stat().size > _LONGEST_TEMPLATE:
            raise InputError(f"{name} has more than 1 MiB; name a Jinja file")

    def vocabulary_is_known(self, spec: JobSpec) -> Iterator[Problem]:
        kinds = {is_tokenized(files): each.source.path for role in ROLES for each, files in self._files[role]}
        tokenizer, size = spec.data.tokenizer, spec.model.vocab_size
        if len(kinds) > 1 and not (tokenizer or self._begun):
            yield problem(
                "data.tokenizer",
                f"{kinds[True]} is tokenized already, and the text of {kinds[False]} would be read as bytes; name the "
                "tokenizer that wrote the .bin files",
            )
        elif True in kinds and not (tokenizer or size or spec.model.preset):
            yield problem("model.vocab_size", "a .bin source does not tell its vocabulary; set this or data.tokenizer")
        if spec.model.init_from and not tokenizer and False in kinds:
            yield problem("data.tokenizer", "model.init_from has no tokenizer.json; name the one it was trained with")
        elif size and size < BYTE_VOCABULARY and (tokenizer == "bytes" or (not tokenizer and False in kinds)):
            yield problem("model.vocab_size", f"bytes need at least {BYTE_VOCABULARY}; raise it, or leave it null")


def _is_gone(path: str, reading: Reading) -> bool:
    """And not merely outside the data roots."""
    try:
        return not list_source(path, reading).files
    except InputError:
        return True


def _edition_is_the_runs_own(stored: JobSpec | None, roots: Roots | None, spec: JobSpec) -> Iterator[Problem]:
    """Refuse an earlier data edition from a user, unless the stored run or job that the spec continues has it."""
    if roots and not roots.is_for_a_request:  # a job may have been queued before an upgrade
        return
    own = stored.data.edition if stored else None
    if spec.data.edition not in (None, EDITION, own):
        yield problem(
            "data.edition",
            f"edition {spec.data.edition} reads data as an earlier release did, and is only for resuming or branching "
            "a run that began with it; remove the key",
        )


def _missing_engine(has_engine: bool | None, spec: JobSpec) -> Iterator[Problem]:
    by_phase = [overlaid(spec.precision, entry.precision) for entry in getattr(spec, "phases", ())]
    for precision in by_phase or [spec.precision]:
        if (
            precision.fp8
            and spec.workers.accelerator != "cpu"
            and not (engine_is_installed() if has_engine is None else has_engine)
        ):
            yield from check_without_engine(precision, "it is not installed (it is Tiercel's `gpu` extra)")


def _blocks_keep_their_shapes(spec: JobSpec) -> Iterator[Problem]:
    for place, entry in enumerate(spec.phases):
        if "block_options" in entry.model and not list(spec.model.check_installed(by_trial=True)):
            model = overlaid(spec.model, entry.model)
            found = list(model.check_installed(by_trial=True))
            if not found and shape_of(model, None) != shape_of(spec.model, None):
                found = [problem("model.block_options", f"{SHAPE.reason}; set this option only at the top level")]
            yield from (each._replace(path=("phases", place, *each.path)) for each in found)


def _optimizer_takes_each_phase(spec: JobSpec) -> Iterator[Problem]:
    for place, entry in enumerate(spec.phases):
        if "options" in entry.optimizer:
            found = overlaid(spec.optimizer, entry.optimizer).kind.check_installed(by_trial=True)
            yield from (each._replace(path=("phases", place, *each.path)) for each in found)


def validate_spec(
    document: Any,
    data_roots: Roots | None = None,
    *,
    has_engine: bool | None = None,
    begun: JobSpec | None = None,
    accepted: JobSpec | None = None,
    needs_corpus: bool = True,
) -> JobSpec:
    """Check the keys, the rules between them, and that the files and the plug-ins exist.

    `has_engine` is of the workers' machines. `begun` is the stored spec of the run that this one resumes or branches.
    `accepted` is the stored spec of the job that this one changes, where that job has no run folder yet.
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
    files = _FileRules(data_roots, begun, needs_corpus=needs_corpus)
    rules = (
        partial(_edition_is_the_runs_own, begun or accepted, data_roots),
        files.sources_exist,
        files.validation_exists,
        files.validation_is_apart,
        files.no_test_split_is_trained_on,
        files.tokenizer_exists,
        files.templates_and_tasks_exist,
        files.vocabulary_is_known,
        partial(_missing_engine, has_engine),
        lambda spec: spec.model.check_installed(by_trial=True),
        _blocks_keep_their_shapes,
        lambda spec: spec.optimizer.kind.check_installed(by_trial=True),
        _optimizer_takes_each_phase,
    )
    problems += apply_rules(rules, spec, salvaged=bool(problems))
    if problems:
        raise SpecError(problems)
    return spec
