"""The time that `/readyz` and a cancel take while the service is flooded and its store is silent."""

from tests.sealed_network import seal_network

if not seal_network():
    raise SystemExit("Ray runs only in a sealed network, which needs root or user namespaces")

import tempfile
import time
from pathlib import Path
from statistics import median

from tests.service.stress import EXPORTS, STREAMS, stressed_service

REQUESTS, PAUSE_S = 30, 0.5


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text")).mkdir()
        (text / "fox.txt").write_text("the quick brown fox jumps over the lazy dog. " * 10_000)
        seconds: dict[str, list[float]] = {"/readyz": [], "Cancel": []}
        with stressed_service(Path(scratch, "home"), text, waiting=REQUESTS) as scene:
            with scene.flood():
                http = scene.service.http
                for job in scene.queued:
                    replies = http.get("/readyz"), http.post(f"/jobs/{job['id']}/cancel")
                    for times, reply in zip(seconds.values(), replies, strict=True):
                        times.append(reply.raise_for_status().elapsed.total_seconds())
                    time.sleep(PAUSE_S)
            scene.service.client.cancel(scene.training["id"])
    print(f"From the moment when {STREAMS:,} streams and {EXPORTS} exports have been asked for:")
    print("| | First | Median | Longest |\n|---|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {times[0] * 1e3:.0f} ms | {median(times) * 1e3:.0f} ms | {max(times) * 1e3:.0f} ms |")


if __name__ == "__main__":
    main()
