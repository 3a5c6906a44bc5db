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

# A pack is named by its end, so that a listing from any cursor on shows all that a reader needs.
PIECE = re.compile(r"(?:(?P<end>\d{16})-from-)?(?P<start>\d{16})\.jsonl(?P<sealed>\.gz)?")
ORDER, VERDICT = "order.json", "verdict.json"
LIMIT = re.compile(r"limit-(?P<turn>\d+)-to-(?P<workers>\d+)")
LOG = re.compile(r"attempt-(?P<driver>\d+)\.log(?:\.(?P<part>\d+))?")
TENSORBOARD_PART = re.compile(r"events\.out\.tfevents\.\d+\.from-(\d{16})")

OLD_EVENTS, OLD_LOCK, OLD_SCRATCH = "events.jsonl", ".lock", ".attempt"
OLD_MESSAGES = ("submitted.json", "handover.json", "worker-limit")


def manifest(attempt: int, digest: str) -> str:
    return f"{attempt:06}-{digest[:12]}.json"


def segment(start: int) -> str:
    return f"{start:016}.jsonl"


def pack(start: int, end: int, *, sealed: bool) -> str:
    return f"{end:016}-from-{segment(start)}{'.gz' * sealed}"


def summary(start: int, end: int) -> str:
    return f"{end:016}-from-{start:016}.json"


def driver(number: int) -> str:
    return f"{number:06}"


def limit(turn: int, workers: int) -> str:
    return f"limit-{turn}-to-{workers}"


def log(driver: int, part: int) -> str:
    return f"attempt-{driver}.log" + f".{part:04}" * bool(part)


def profile(step: int, rank: int) -> str:
    return f"step-{step:08}-rank-{rank}.json.gz"


def tensorboard_part(time: float, cursor: int) -> str:
    return f"events.out.tfevents.{int(time)}.from-{cursor:016}"
