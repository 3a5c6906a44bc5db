"""An export's README.md."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from tiercel.inference.described import Described
from tiercel.runs.folder import RunFolder
from tiercel.spec.costs import count_parameters


def _facts(described: Described, run: RunFolder, step: int) -> Iterator[tuple[str, str]]:
    yield "Parameters", f"{count_parameters(described.model, described.moe):,}"
    if described.moe:
        yield "Active for a token", f"{count_parameters(described.model, described.moe, active=True):,}"
    yield "Steps", f"{step:,}"
    if not run.exists():
        return
    yield "Tokens seen", f"{run.read_manifest().spec.course.after(step).tokens:,}"
    for key, title in (("loss", "Training loss"), ("val_loss", "Validation loss")):
        if record := run.events.last_metrics(key, step):
            yield title, f"{record[key]:.4f}, at step {record['step']:,}"


def _fenced(document: dict[str, Any]) -> str:
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def model_card(described: Described, run: RunFolder, step: int, config: dict[str, Any] | None) -> str:
    if config:
        trust = ", trust_remote_code=True" * ("auto_map" in config)
        usage = (
            "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
            f"model = AutoModelForCausalLM.from_pretrained(FOLDER{trust})\n"
            f"tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})"
        )
    else:
        usage = "import tiercel  # with the packages of its blocks\n\nmodel = tiercel.load(FOLDER)"
    sections = {"model": described.model, "moe": described.moe}
    spec = {key: each and each.model_dump(mode="json") for key, each in sections.items()}
    parts = [
        f"---\nlibrary_name: {'transformers' if config else 'tiercel'}\npipeline_tag: text-generation\n---",
        "# A language model trained with Tiercel",
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in _facts(described, run, step))]),
        f"```python\n{usage}\n```",
        "## Spec",
        _fenced(run.read_manifest().spec.model_dump(mode="json") if run.exists() else spec),
    ]
    return "\n\n".join(parts) + "\n"
