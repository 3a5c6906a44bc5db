"""What the benchmarks of learning share: their command line, and jobs on one thread that resume from a folder."""

import argparse
import math
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from tiercel.data.tokenizer_training import TextSource, save_tokenizer, train_tokenizer
from tiercel.driver.driver import train
from tiercel.driver.inputs import begun_spec
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.resolving.sources import source_files
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin
from tiercel.spec.data import Reading
from tiercel.storage import locate


class Bench(NamedTuple):
    """Where the runs stay, and the text that they train and validate on."""

    folder: Path
    text: Path
    held_out: Path

    @property
    def data(self) -> dict:
        return {"sources": [str(self.text)], "validation": [str(self.held_out)]}

    def tokenizer(self, vocabulary: int) -> str:
        """Train a BPE of that size on the text, unless an earlier call has. Give its folder."""
        folder = self.folder / f"bpe-{vocabulary}"
        if not folder.exists():
            source = TextSource("text", source_files(str(self.text), Reading()), Reading())
            save_tokenizer(train_tokenizer([source], vocabulary)[0], locate(folder))
        return str(folder)

    def run(self, name: str, document: dict, origin: Origin | None = None) -> RunFolder:
        """Train a job to its end, unless an earlier call has."""
        run_dir = self.folder / name
        document = {"data": self.data, "workers": {"accelerator": "cpu"}, **document}
        spec = validate_spec(document, begun=begun_spec(run_dir, origin))
        if train(spec, run_dir, nullcontext(LocalLauncher(inline=True)), origin=origin).by_signal:
            raise SystemExit(f"{name} has saved and stopped; the same command goes on")
        return RunFolder(run_dir)


def final(run: RunFolder, key: str = "val_loss") -> float:
    return run.events.true_curve()[-1][key] or math.inf


def command_line(description: str | None, *parts: str) -> tuple[Bench, list[str]]:
    """Parse `FOLDER TRAIN VALIDATION [PART...]`. Without a part, all are run."""
    parser = argparse.ArgumentParser(description=description)
    for argument in Bench._fields:
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    if parts:
        parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    given = vars(parser.parse_args())
    chosen = given.pop("parts", None) or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose among {', '.join(parts)}")
    return Bench(**given), chosen
