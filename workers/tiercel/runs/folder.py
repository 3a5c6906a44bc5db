"""A run folder: the truth about a run. docs/architecture.md describes its files."""

import json
import re
import secrets
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tiercel.runs.events import EventLog
from tiercel.runs.files import exclusive_use, write_atomically
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec

RUN_FORMAT = 1


class PreparedSource(NamedTuple):
    indexes: list[str]  # the .idx of each of its token files
    fingerprint: str
    tokens: int
    cached: bool


PreparedData = dict[str, list[PreparedSource]]  # under the key that lists them: sources or validation


class Origin(NamedTuple):
    """Where a branch began."""

    run_dir: str
    step: int


class Manifest(NamedTuple):
    spec: JobSpec  # resolved
    data: PreparedData
    tokenizer: str | None  # its fingerprint
    origin: Origin | None = None
    rollbacks: tuple[tuple[int, int], ...] = ()  # those of the spec's skipped ranges that spikes put there


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def events(self) -> EventLog:
        return EventLog(self.path / "events.jsonl")

    @property
    def _manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def tokenizer_file(self) -> Path:
        """The run's own copy, unless it uses bytes or none."""
        return self.path / "tokenizer.json"

    def exists(self) -> bool:
        return self._manifest.is_file()

    def read_manifest(self) -> Manifest:
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no run.json")
        try:
            stored = json.loads(self._manifest.read_bytes())
            if stored["format"] <= RUN_FORMAT:
                data = {key: [PreparedSource(**source) for source in found] for key, found in stored["data"].items()}
                origin, rollbacks = (
                    stored["origin"] and Origin(**stored["origin"]),
                    tuple(map(tuple, stored["rollbacks"])),
                )
                return Manifest(JobSpec.model_validate(stored["spec"]), data, stored["tokenizer"], origin, rollbacks)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._manifest} is damaged ({error}); restore it from a backup") from None
        raise InputError(
            f"{self.path} has format {stored['format']}, and this release reads up to {RUN_FORMAT}; upgrade Tiercel"
        )

    def write_manifest(self, manifest: Manifest) -> None:
        spec = manifest.spec.model_dump(mode="json")
        data = {key: [source._asdict() for source in found] for key, found in manifest.data.items()}
        stored = {"format": RUN_FORMAT, "spec": spec, "data": data, "tokenizer": manifest.tokenizer}
        stored.update(origin=manifest.origin and manifest.origin._asdict(), rollbacks=manifest.rollbacks)
        write_atomically(self._manifest, json.dumps(stored, indent=2) + "\n")

    def lock(self, wait_s: float = 0) -> AbstractContextManager[None]:
        busy = f"another process is training in {self.path}; stop it, or use another run folder"
        return exclusive_use(self.path, busy, wait_s)

    @property
    def scratch(self) -> Path:
        """Holds the scratch folder of the one attempt that may write."""
        return self.path / ".attempt"

    def revoke_attempts(self) -> None:
        """Renaming is atomic, so from here on no earlier attempt can add or remove a checkpoint."""
        if self.scratch.exists():
            self.scratch.rename(self.path / f".revoked-{secrets.token_hex(4)}")
        for revoked in self.path.glob(".revoked-*"):
            shutil.rmtree(revoked, ignore_errors=True)

    @property
    def _worker_limit(self) -> Path:
        return self.path / "worker-limit"

    def limit_workers(self, count: int) -> None:
        """How a service shares its cluster between an elastic job and others."""
        if self.worker_limit() != count:
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._worker_limit, str(count))

    def worker_limit(self) -> int | None:
        with suppress(OSError, ValueError):
            return int(self._worker_limit.read_text())
        return None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first. A checkpoint gets its name only once it is whole."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.path.glob("checkpoints/*"))
        return sorted(int(name[1]) for name in names if name)

    def prune_checkpoints(self, keep: int, *, through: Path) -> None:
        """Remove all but the newest `keep`, by way of an attempt's scratch folder."""
        for step in self.checkpoint_steps()[:-keep]:
            shutil.rmtree(self.checkpoint(step).rename(through / f"removed-{step}"))

    def discard_checkpoints(self, first_step: int) -> None:
        """That one and all later ones, while no attempt runs."""
        for step in (step for step in self.checkpoint_steps() if step >= first_step):
            shutil.rmtree(self.checkpoint(step).rename(self.path / f".revoked-step-{step}"))

    def set_aside(self, step: int) -> None:
        """Keep a damaged checkpoint for its owner to look at, under a name that nothing reads."""
        aside = self.checkpoint(step).with_suffix(".damaged")
        shutil.rmtree(aside, ignore_errors=True)
        self.checkpoint(step).rename(aside)
