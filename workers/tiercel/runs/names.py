"""Every name in a run folder. docs/storage.md says what each holds."""

import re

MARKER = "run.json"
TOKENIZER = "tokenizer.json"
MANIFESTS = "manifests"
FIRST_MANIFEST = "000000-migrated.json"
EVENTS = "events"
SUMMARIES = "summaries"
CHECKPOINTS = "checkpoints"
HELD_OUT = "held-out"
DRIVERS = "drivers"
LOGS = "logs"
PROFILES = "profiles"
TENSORBOARD = "tensorboard"
TRACKERS = "trackers"

# A segment or a compacted file. The latter's name begins with its end, so that a listing from any cursor on shows all
# that a reader needs.
EVENT_FILE = re.compile(r"(?:(?P<end>\d{16})-from-)?(?P<start>\d{16})\.jsonl(?P<sealed>\.gz)?")
ORDER = "order.json"
VERDICT = "verdict.json"
LIMIT = re.compile(r"limit-(?P<turn>\d+)-to-(?P<workers>\d+)")
LOG = re.compile(r"attempt-(?P<driver>\d+)\.log(?:\.(?P<part>\d+))?")
TENSORBOARD_PART = re.compile(r"events\.out\.tfevents\.\d+\.from-(\d{16})")


def manifest(attempt: int, digest: str) -> str:
    """Name a manifest by the attempt that wrote it and the digest of its content."""
    return f"{attempt:06}-{digest[:12]}.json"


def segment(start: int) -> str:
    """Name the segment of the event log that begins at that byte."""
    return f"{start:016}.jsonl"


def compacted(start: int, end: int, *, sealed: bool) -> str:
    """Name the compacted file that holds that byte range of the event log."""
    name = f"{end:016}-from-{segment(start)}"
    return f"{name}.gz" if sealed else name


def summary(start: int, end: int) -> str:
    """Name the summary of the sealed file with that byte range."""
    return f"{end:016}-from-{start:016}.json"


def driver(number: int) -> str:
    """Name the folder of a driver's order, verdict and worker limits."""
    return f"{number:06}"


def limit(turn: int, workers: int) -> str:
    """Name the empty file that limits a job's workers. The one with the highest `turn` applies."""
    return f"limit-{turn}-to-{workers}"


def log(driver: int, part: int) -> str:
    """Name one part of a driver's output."""
    name = f"attempt-{driver}.log"
    return f"{name}.{part:04}" if part else name


def profile(step: int, rank: int) -> str:
    """Name one rank's profiler trace of a step."""
    return f"step-{step:08}-rank-{rank}.json.gz"


def tensorboard_part(time: float, cursor: int) -> str:
    """Name the TensorBoard file that begins at that cursor of the event log."""
    return f"events.out.tfevents.{int(time)}.from-{cursor:016}"
