"""A job's spec, tokenizer and data, and whether they are still those that its run began with."""

from collections.abc import Iterator
from typing import NamedTuple

from tiercel.data.cache import Progress
from tiercel.data.corpus import Corpus
from tiercel.data.preparation import find_tokenizer, prepare_data, with_tokenizer
from tiercel.data.tokenizer import Tokenizer
from tiercel.runs.files import write_atomically
from tiercel.runs.folder import Manifest, PreparedData, RunFolder
from tiercel.spec.errors import Problem, SpecError, problem
from tiercel.spec.job import JobSpec
from tiercel.spec.resuming import forbidden_changes

_CHANGED = "has changed since the run began; restore it, or use a new run folder"


class Inputs(NamedTuple):
    spec: JobSpec
    tokenizer: Tokenizer | None
    data: PreparedData

    def check_against(self, stored: Manifest) -> None:
        _check_settings(self.spec, self.tokenizer, stored)
        if problems := list(self._changed_data(stored)):
            raise SpecError(problems)

    def _changed_data(self, stored: Manifest) -> Iterator[Problem]:
        for key, found in self.data.items():
            for index, (before, now) in enumerate(zip(stored.data[key], found, strict=True)):
                if before.fingerprint != now.fingerprint:
                    yield Problem(("data", key, index), f"{getattr(self.spec.data, key)[index].path} {_CHANGED}")

    def store(self, resolved: JobSpec, folder: RunFolder) -> None:
        if self.tokenizer and self.tokenizer.definition and not folder.exists():
            write_atomically(folder.tokenizer_file, self.tokenizer.definition)
        folder.write_manifest(Manifest(resolved, self.data, self.tokenizer.fingerprint if self.tokenizer else None))


def gather_inputs(spec: JobSpec, folder: RunFolder, progress: Progress) -> Inputs:
    """Writes nothing to the folder."""
    tokenizer = find_tokenizer(spec, folder if folder.exists() else None)
    spec = with_tokenizer(spec, tokenizer)
    if folder.exists():  # before hours of tokenizing
        _check_settings(spec, tokenizer, folder.read_manifest())
    data = prepare_data(spec, tokenizer, progress)
    Corpus(spec, data)  # refuses too little data
    return Inputs(spec, tokenizer, data)


def _check_settings(spec: JobSpec, tokenizer: Tokenizer | None, stored: Manifest) -> None:
    if (tokenizer.fingerprint if tokenizer else None) != stored.tokenizer:
        name = spec.data.tokenizer or "null"
        raise SpecError(
            [problem("data.tokenizer", f"the tokenizer ({name}) of {spec.data.sources[0].path} {_CHANGED}")]
        )
    if problems := list(forbidden_changes(stored.spec, spec.resolve(gpus_available=False, previous=stored.spec))):
        raise SpecError(problems)
