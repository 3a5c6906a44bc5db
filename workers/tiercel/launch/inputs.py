"""A job's spec, tokenizer and data, and whether they are still those that its run began with."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tiercel.data.cache import Progress, Tokenizing
from tiercel.data.corpus import Corpus
from tiercel.data.fingerprints import has_same_tokens
from tiercel.data.preparation import find_tokenizer, prepare_data, settings_to_keep, with_tokenizer
from tiercel.data.tokenizer import Tokenizer
from tiercel.runs.branches import create_branch
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Manifest, Origin, PreparedData
from tiercel.runs.writer import EventWriter
from tiercel.spec.branching import branch_spec
from tiercel.spec.errors import InputError, Problem, SpecError, problem
from tiercel.spec.job import JobSpec
from tiercel.spec.resuming import forbidden_changes
from tiercel.stores import Located

_CHANGED = "has changed since the run began; restore it, or use a new run folder"


class Inputs(NamedTuple):
    spec: JobSpec
    tokenizer: Tokenizer | None
    data: PreparedData
    settings: dict[str, Any] | None  # of a new run

    def check_against(self, stored: Manifest) -> None:
        _check_settings(self.spec, stored)
        if problems := list(self._changed_data(stored, "sources", "validation")):
            raise SpecError(problems)

    def _changed_data(self, stored: Manifest, *keys: str) -> Iterator[Problem]:
        for key in keys:
            for index, (before, now) in enumerate(zip(stored.data[key], self.data[key], strict=False)):
                if not has_same_tokens(before, now):
                    yield Problem(("data", key, index), f"{getattr(self.spec.data, key)[index].path} {_CHANGED}")

    def store(self, resolved: JobSpec, folder: RunFolder, events: EventWriter) -> Manifest:
        stored = folder.read_manifest() if folder.exists() else None
        fingerprint = self.tokenizer.fingerprint if self.tokenizer else None
        begun = stored or Manifest(resolved, self.data, fingerprint, settings=self.settings)
        manifest = begun._replace(spec=resolved.also_skipping(begun.rollbacks), data=self.data)
        if not stored and self.tokenizer and self.tokenizer.definition:
            folder.tokenizer_file.write(self.tokenizer.definition.encode())
        if not stored or stored.to_json() != manifest.to_json():
            folder.write_manifest(manifest, events, events.attempt)
            events.flush()
        if not stored:
            folder.mark()
        return manifest

    def branch_from(self, origin: Origin, folder: RunFolder) -> None:
        parent = RunFolder(origin.run_dir)
        stored = parent.read_manifest()
        if problems := list(self._changed_data(stored, "sources")):
            raise SpecError(problems)
        spec = self.spec.resolve(gpus_available=False, previous=stored.spec)
        create_branch(parent, origin.step, folder, spec)


def _earlier_run(folder: RunFolder, origin: Origin | None) -> RunFolder | None:
    """The one that a job in this folder resumes or branches."""
    return folder if folder.exists() else RunFolder(origin.run_dir) if origin else None


def begun_spec(run_dir: Located, origin: Origin | None = None) -> JobSpec | None:
    earlier = _earlier_run(RunFolder(run_dir), origin)
    return earlier.read_manifest().spec if earlier else None


def gather_inputs(
    spec: JobSpec, folder: RunFolder, origin: Origin | None, progress: Progress, tokenizing: Tokenizing
) -> Inputs:
    """Writes nothing to the folder. With `origin`, it is a branch or is to become one."""
    earlier = _earlier_run(folder, origin)
    tokenizer = find_tokenizer(spec, earlier)
    spec = with_tokenizer(spec, tokenizer, earlier.read_manifest().spec if earlier else None)
    settings = None if earlier else settings_to_keep(spec, tokenizer)
    if earlier:  # before hours of tokenizing
        stored = earlier.read_manifest()
        _check_tokenizer(spec, tokenizer, stored)
        if earlier is folder and origin and (not stored.origin or stored.origin.step != origin.step):
            raise InputError(f"--from: {folder} holds another run; use a new run folder")
        spec, origin = spec.also_skipping(stored.rollbacks), origin or stored.origin
        if origin:
            spec = branch_spec(stored.spec, spec, origin.step)
        if earlier is folder:
            _check_settings(spec, stored)
    data = prepare_data(spec, tokenizer, progress, tokenizing)
    Corpus(spec, data)  # refuses too little data
    return Inputs(spec, tokenizer, data, settings)


def _check_tokenizer(spec: JobSpec, tokenizer: Tokenizer | None, stored: Manifest) -> None:
    if (tokenizer.fingerprint if tokenizer else None) != stored.tokenizer:
        name = spec.data.tokenizer or "null"
        raise SpecError(
            [problem("data.tokenizer", f"the tokenizer ({name}) of {spec.data.sources[0].path} {_CHANGED}")]
        )


def _check_settings(spec: JobSpec, stored: Manifest) -> None:
    if problems := list(forbidden_changes(stored.spec, spec.resolve(gpus_available=False, previous=stored.spec))):
        raise SpecError(problems)
