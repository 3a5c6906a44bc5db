"""A job's spec, tokenizer and data, and how they go on from those that its run has had."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tiercel.data.cache import Progress, Tokenizing
from tiercel.data.corpus import Itinerary
from tiercel.data.fingerprints import has_same_tokens
from tiercel.data.preparation import (
    find_tokenizer,
    prepare_data,
    prepare_source,
    records_left_out,
    source_warnings,
    stored_tokenizer,
    with_tokenizer,
)
from tiercel.data.settings import NO_SETTINGS, Settings, first_settings, with_templates
from tiercel.data.tokenizer import Tokenizer
from tiercel.data.validation import read_tasks
from tiercel.runs.branches import create_branch
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Manifest, Origin, PreparedData, PreparedSource, by_source
from tiercel.runs.retention import resumed_step
from tiercel.runs.writer import EventWriter
from tiercel.spec.errors import InputError, KeyPath, Problem, SpecError, problem
from tiercel.spec.history import join
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import ROLES, listed_sources
from tiercel.spec.resuming import resumed, with_moved_sources
from tiercel.stores import Located

_CHANGED = "has changed since the run began; restore it"


class Inputs(NamedTuple):
    spec: JobSpec
    tokenizer: Tokenizer | None
    data: PreparedData
    settings: Settings
    earlier: JobSpec | None = None  # that it goes on from
    step: int = 0  # after which it does
    warnings: Sequence[str] = ()

    def check_against(self, folder: RunFolder) -> None:
        """Once the lease is held. Another driver may have begun the run, or gone on with it, meanwhile."""
        stored, step = folder.read_manifest(), resumed_step(folder)
        spec = self.spec.resolve(gpus_available=False, previous=stored.spec)
        if not self.earlier:
            _as_known(resumed(stored.spec, spec, step), self.data, stored)
        elif step != self.step and step < spec.total_steps:
            earlier = with_moved_sources(stored.spec, spec, step)
            if all(join(each, spec, step) is not spec for each in (stored.spec, earlier)):
                raise InputError(f"another driver has taken {folder} on to step {step}; run the command again")

    def store(self, resolved: JobSpec, folder: RunFolder, events: EventWriter) -> Manifest:
        stored = folder.read_manifest() if folder.exists() else None
        fingerprint = self.tokenizer.fingerprint if self.tokenizer else None
        begun = stored or Manifest(resolved, self.data, fingerprint)
        manifest = begun._replace(spec=resolved.also_skipping(begun.rollbacks), data=self.data, settings=self.settings)
        if not stored and self.tokenizer and self.tokenizer.definition:
            folder.tokenizer_file.write(self.tokenizer.definition.encode())
        if not stored or stored.to_json() != manifest.to_json():
            folder.write_manifest(manifest, events, events.attempt)
            events.flush()
        if not stored:
            folder.mark()
        return manifest

    def branch_from(self, origin: Origin, folder: RunFolder) -> None:
        create_branch(RunFolder(origin.run_dir), origin.step, folder, self.spec, self.data)


def _earlier_run(folder: RunFolder, origin: Origin | None) -> RunFolder | None:
    """The one that a job in this folder resumes or branches."""
    return folder if folder.exists() else RunFolder(origin.run_dir) if origin else None


def begun_spec(run_dir: Located, origin: Origin | None = None) -> JobSpec | None:
    earlier = _earlier_run(RunFolder(run_dir), origin)
    return earlier.read_manifest().spec if earlier else None


class Continuation(NamedTuple):
    spec: JobSpec  # with the history
    stored: Manifest
    step: int
    tokenizer: Tokenizer | None


def continuation(spec: JobSpec, folder: RunFolder, origin: Origin | None, *, amend: bool) -> Continuation | None:
    """None for a new run. It reads no source."""
    if not (earlier := _earlier_run(folder, origin)):
        return None
    stored, tokenizer = earlier.read_manifest(), find_tokenizer(spec, earlier)
    spec = with_tokenizer(spec, tokenizer, stored.spec).also_skipping(stored.rollbacks)
    _check_tokenizer(spec, tokenizer, stored)
    spec = spec.resolve(gpus_available=False, previous=stored.spec)
    if origin and earlier is not folder:
        return Continuation(
            join(stored.spec, spec, step := earlier.checkpoint(origin.step).step), stored, step, tokenizer
        )
    if origin and (not stored.origin or stored.origin.step != origin.step):
        raise InputError(f"--from: {folder} holds another run; use a new run folder")
    step = resumed_step(folder)
    if amend:
        return Continuation(resumed(stored.spec, spec, step, amend=True), stored, step, tokenizer)
    stored = _after_moves(stored, spec, step)
    return Continuation(resumed(stored.spec, spec, step), stored, step, tokenizer)


def _after_moves(stored: Manifest, wanted: JobSpec, step: int) -> Manifest:
    moved = with_moved_sources(stored.spec, wanted, step)
    if len(listed_sources(moved, "sources")) != len(listed_sources(stored.spec, "sources")):
        return stored  # two sources have become one, which is no move
    return stored._replace(spec=moved)


def gather_inputs(
    spec: JobSpec, folder: RunFolder, origin: Origin | None, progress: Progress, tokenizing: Tokenizing, *, amend: bool
) -> Inputs:
    """Writes nothing to the folder. With `origin`, it is a branch or is to become one."""
    if goes_on := continuation(spec, folder, origin, amend=amend):  # before hours of tokenizing
        spec, stored, step, tokenizer = goes_on
        settings, past = with_templates(spec, stored.settings), past_sources(spec, stored, step)
        _check_tasks(spec, tokenizer, step)
        data = prepare_data(spec, tokenizer, progress, tokenizing, settings=settings, past=past)
        warnings = list(_changed_validation(spec, data, stored))
        inputs = Inputs(spec, tokenizer, _as_known(spec, data, stored), settings, stored.spec, step, warnings)
    else:
        spec = with_tokenizer(spec, tokenizer := find_tokenizer(spec))
        settings = first_settings(spec, tokenizer)
        _check_tasks(spec, tokenizer, 0)
        data = prepare_data(spec, tokenizer, progress, tokenizing, settings=settings)
        inputs = Inputs(spec, tokenizer, data, settings, warnings=source_warnings(spec))
    Itinerary(inputs.spec, inputs.data).check()
    return inputs._replace(warnings=[*inputs.warnings, *records_left_out(spec, data, inputs.step)])


def _check_tasks(spec: JobSpec, tokenizer: Tokenizer | None, step: int) -> None:
    """Now, and not days later when their phase begins."""
    to_come = (phase for phase in spec.course.phases if phase.last_step > step)
    for phase in {(phase.spec.data.tasks, phase.spec.batch.seq_length): phase for phase in to_come}.values():
        read_tasks(phase, tokenizer)


def past_sources(spec: JobSpec, stored: Manifest, step: int) -> dict[KeyPath, PreparedSource]:
    """Those that no step after that one reads, so they may be gone."""
    now = spec.course.at(step + 1).place
    return {
        each.path: known[each.key]
        for role in ROLES
        if (known := by_source(stored.spec, stored.data, role))
        for each in listed_sources(spec, role)
        if each.places[-1] < now and each.key in known
    }


def reopened(manifest: Manifest, folder: RunFolder, step: int) -> PreparedData:
    """With the sources of that step checked, also after a rewind into a phase that had been past."""
    spec, place, data = manifest.spec, manifest.spec.course.at(step).place, dict(manifest.data)
    for role in ROLES:
        data[role] = list(data[role])
        for index, each in enumerate(listed_sources(spec, role)):
            if place in each.places and not (before := data[role][index]).opened:
                now = prepare_source(spec, each, stored_tokenizer(folder), manifest.settings or NO_SETTINGS)
                if role == "sources" and not has_same_tokens(before, now):
                    raise SpecError([Problem(each.path, f"{each.source.path} {_CHANGED}")])
                data[role][index] = now._replace(same_as=before.content)
    return data


def _as_known(spec: JobSpec, data: PreparedData, stored: Manifest) -> PreparedData:
    """Refuses a source that has changed. One that has only been cut into other files stays the source that it was."""
    known, problems, earlier = by_source(stored.spec, stored.data, "sources"), [], {}
    for each, now in zip(listed_sources(spec, "sources"), data["sources"], strict=True):
        if not (before := known.get(each.key)):
            continue
        if not has_same_tokens(before, now):
            cure = "and add other text by another path, in a branch or with --amend"
            problems.append(Problem(each.path, f"{each.source.path} {_CHANGED}, {cure}"))
        elif before.content != now.content:
            earlier[now.content] = before.content
    if problems:
        raise SpecError(problems)
    return data | {"sources": [now._replace(same_as=earlier.get(now.content, now.same_as)) for now in data["sources"]]}


def _changed_validation(spec: JobSpec, data: PreparedData, stored: Manifest) -> Iterator[str]:
    known = by_source(stored.spec, stored.data, "validation")
    for key, now in by_source(spec, data, "validation").items():
        if key in known and not has_same_tokens(known[key], now):
            yield f"{key[0]} has changed, so val_loss from here on cannot be compared with the earlier ones."


def _check_tokenizer(spec: JobSpec, tokenizer: Tokenizer | None, stored: Manifest) -> None:
    if (tokenizer.fingerprint if tokenizer else None) == stored.tokenizer:
        return
    message = f"the tokenizer ({spec.data.tokenizer or 'null'}) of {spec.data.sources[0].path} {_CHANGED}"
    if stored.tokenizer is None:
        message = "the run began without one; leave it null, and give new text as `tiercel data prepare --output` does"
    raise SpecError([problem("data.tokenizer", f"{message}, or use a new run folder")])
