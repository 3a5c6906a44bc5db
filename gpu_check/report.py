"""report.json, which is whole and current at every moment, and the same news on the terminal."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpu_check.entries import Checked, Entry, Measured, Planned, Skipped

Status = Literal["not reached", "running", "passed", "skipped", "failed", "crashed", "out of time", "interrupted"]
_LAST_LINES, _LINE_CHARACTERS = 12, 300
_SAME_JOB_IN_BF16 = {"dense_fp8": "dense", "moe": "moe_bf16"}
_LOG_BYTES = 2**18  # for each part


@dataclass
class _Section:
    status: Status = "not reached"
    reason: str | None = None
    seconds: float | None = None
    failed: dict[str, str] = field(default_factory=dict)
    not_reached: list[str] = field(default_factory=list)
    passed: dict[str, str] = field(default_factory=dict)
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)
    last_output: list[str] = field(default_factory=list)


class Report:
    def __init__(self, out: Path, names: Sequence[str], left_out: Sequence[str]) -> None:
        self.path, self._log = out / "report.json", out / "log.txt"
        self._sections, self._left_out = {name: _Section() for name in names}, list(left_out)
        self._last_lines = {name: deque[str](maxlen=_LAST_LINES) for name in names}
        self._logged = dict.fromkeys(names, 0)
        self._verdict = "unfinished"
        self._log.write_text("")
        self._write()

    def start(self, name: str, pid: int, seconds: float) -> None:
        self._sections[name].status = "running"
        _say(name, f"started as process {pid}, with {seconds:.0f} s")
        self._write()

    def add(self, name: str, entries: Sequence[Entry]) -> None:
        section = self._sections[name]
        for entry in entries:
            match entry:
                case Planned(labels):
                    section.not_reached += labels
                case Skipped(reason):
                    section.status, section.reason = "skipped", reason
                case Checked(label, passed, detail):
                    (section.passed if passed else section.failed)[label] = detail
                    _say(name, f"{'ok' if passed else 'FAILED':<8}{label}: {detail}")
                case Measured(label, figures):
                    section.figures[label] = figures
                    _say(name, f"{'':<8}{label}: {_in_brief(figures)}")
            if isinstance(entry, Checked | Measured) and entry.label in section.not_reached:
                section.not_reached.remove(entry.label)
        if entries:
            self._write()

    def log(self, name: str, lines: Sequence[str]) -> None:
        self._last_lines[name].extend(line[:_LINE_CHARACTERS] for line in lines)
        if lines and (room := _LOG_BYTES - self._logged[name]) > 0:
            with self._log.open("a", encoding="utf-8") as log:
                text = "".join(f"{name}: {line}\n" for line in lines)
                self._logged[name] += log.write(text if len(text) < room else f"{text[:room]} [the rest is left out]\n")

    def end(self, name: str, seconds: float, mishap: tuple[Status, str] | None) -> None:
        section = self._sections[name]
        section.seconds = round(seconds, 1)
        if mishap:
            section.status, section.reason = mishap
            section.last_output = list(self._last_lines[name])
        elif section.status != "skipped":
            is_sound = (section.passed or section.figures) and not (section.failed or section.not_reached)
            section.status = "passed" if is_sound else "failed"
        _say(name, _outcome(section))
        self._write()

    def conclude(self, *, on_gpu: bool) -> bool:
        """Whether all that was asked for went well."""
        went_well = all(section.status in ("passed", "skipped") for section in self._sections.values())
        self._verdict = "failed" if not went_well else "passed" if on_gpu else "rehearsed on the CPU"
        self._write()
        print()
        for name, section in self._sections.items():
            _say(name, _outcome(section))
        print()
        for name in self._sections:
            if speed := self.figures(name, "speed"):
                _say(name, _in_brief(speed | self.figures(name, "profile")))
        for fp8, bf16 in _SAME_JOB_IN_BF16.items():
            rates = [self.figures(name, "speed").get("tokens_per_second") for name in (fp8, bf16)]
            if all(rates):
                _say(fp8, f"FP8 is {rates[0] / rates[1]:.2f} times as fast as bf16")
        print(f"The verdict is: {self._verdict}. The report is {self.path}", flush=True)
        return went_well

    def figures(self, name: str, label: str) -> dict[str, Any]:
        return self._sections[name].figures.get(label, {}) if name in self._sections else {}

    def _write(self) -> None:
        parts = {
            name: {key: value for key, value in asdict(section).items() if value}
            for name, section in self._sections.items()
        }
        report = {"verdict": self._verdict, "not_asked_for": self._left_out, "parts": parts}
        (draft := self.path.with_suffix(".partial")).write_text(json.dumps(report, indent=2) + "\n")
        draft.replace(self.path)


def _say(name: str, text: str) -> None:
    print(f"{name:<14}{text}", flush=True)


def _in_brief(figures: dict[str, Any]) -> str:
    return "; ".join(f"{key} {value}" for key, value in figures.items() if not isinstance(value, list | dict | None))


def _outcome(section: _Section) -> str:
    counts = {"passed": section.passed, "failed": section.failed, "not reached": section.not_reached}
    details = [section.reason, *(f"{len(labels)} {what}" for what, labels in counts.items() if labels)]
    took = "" if section.seconds is None else f" after {section.seconds:.0f} s"
    return "; ".join(filter(None, [f"{section.status}{took}", *details]))
