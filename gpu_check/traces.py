"""Where the time of a profiled step went."""

import gzip
import json
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_MOST_NAMES, _NAME_CHARACTERS = 15, 110


def _host_time(events: list[dict[str, Any]]) -> float:
    """Give the microseconds that the host needs for the step, however fast the device is.

    That is the span of its operators, less its waits: its syncs, and what a launch takes beyond the median, which it
    does when the device's queue is full. The profiler's own cost is included.
    """
    operators = [event for event in events if event.get("cat") == "cpu_op"]
    calls = [event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver")]
    launches = [call["dur"] for call in calls if "Launch" in call["name"]]
    usual = median(launches) if launches else 0
    waits = sum(max(0, duration - usual) for duration in launches)
    waits += sum(call["dur"] for call in calls if "Synchronize" in call["name"] or "Memcpy" in call["name"])
    return max(event["ts"] + event["dur"] for event in operators) - min(event["ts"] for event in operators) - waits


def summarize(trace: Path, *, on_gpu: bool) -> dict[str, Any]:
    """Of the GPU's kernels, or in a rehearsal of torch's operators, each of which includes those that it calls."""
    with gzip.open(trace) as file:
        everything = json.loads(file.read().decode(errors="replace"), strict=False)["traceEvents"]
    events = [event for event in everything if event.get("cat") in (_ON_THE_GPU if on_gpu else ("cpu_op",))]
    if not events:
        raise RuntimeError(f"{trace.name} holds no kernel; torch's profiler cannot trace this device")
    microseconds, calls, busy, reached = Counter[str](), Counter[str](), 0.0, 0.0
    for event in sorted(events, key=lambda event: event["ts"]):
        microseconds[event["name"]] += event["dur"]
        calls[event["name"]] += 1
        busy += max(0.0, event["ts"] + event["dur"] - max(reached, event["ts"]))
        reached = max(reached, event["ts"] + event["dur"])
    return {
        "trace": trace.name,
        "step_ms": round((reached - min(event["ts"] for event in events)) / 1e3, 1),
        "busy_ms": round(busy / 1e3, 1),
        "host_ms": round(_host_time(everything) / 1e3, 1),
        "calls": len(events),
        "longest": [
            f"{total / 1e3:.1f} ms in {calls[name]} calls: {name[:_NAME_CHARACTERS]}"
            for name, total in microseconds.most_common(_MOST_NAMES)
        ],
    }
