"""An export's README.md."""

from collections.abc import Iterator
from typing import Any

import yaml

from tiercel.inference.described import Described
from tiercel.runs.folder import RunFolder
from tiercel.spec.costs import count_parameters

# What the card may show of a spec, as it is meant to be published. Names, labels, paths and plug-ins' options stay out.
_PUBLIC_SECTIONS = {"seed", "model", "moe", "precision", "batch", "optimizer", "train"}
_PRIVATE_KEYS = {"model": {"init_from", "block_options"}, "optimizer": {"options"}}


def _facts(described: Described, run: RunFolder, step: int) -> Iterator[tuple[str, str]]:
    yield "Parameters", f"{count_parameters(described.model, described.moe):,}"
    if described.moe:
        yield "Active for a token", f"{count_parameters(described.model, described.moe, active=True):,}"
    yield "Steps", f"{step:,}"
    if not run.exists():
        return
    yield "Tokens seen", f"{run.read_manifest().spec.phase_schedule.after(step).tokens:,}"
    for key, title in (("loss", "Training loss"), ("val_loss", "Validation loss")):
        if record := run.events.last_metrics(key, step):
            yield title, f"{record[key]:.4f}, at step {record['step']:,}"


def _public_spec(described: Described, run: RunFolder) -> str:
    """Write the settings that are safe to publish as YAML. Phases are left out, as they may name data."""
    if run.exists():
        spec = run.read_manifest().spec.model_dump(mode="json", include=_PUBLIC_SECTIONS)
    else:
        sections = {"model": described.model, "moe": described.moe}
        spec = {key: each and each.model_dump(mode="json") for key, each in sections.items()}
    for section, private in _PRIVATE_KEYS.items():
        if section in spec:
            spec[section] = {key: value for key, value in spec[section].items() if key not in private}
    return yaml.safe_dump(spec, sort_keys=False, default_flow_style=None, width=120)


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
    parts = [
        f"---\nlibrary_name: {'transformers' if config else 'tiercel'}\npipeline_tag: text-generation\n---",
        "# A language model trained with Tiercel",
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in _facts(described, run, step))]),
        f"```python\n{usage}\n```",
        "## Settings at the start of training",
        f"```yaml\n{_public_spec(described, run)}```",
    ]
    return "\n\n".join(parts) + "\n"
