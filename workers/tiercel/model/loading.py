"""`tiercel.load`."""

import os
from pathlib import Path

from torch import nn

from tiercel.megatron.checkpoints import load_whole_weights
from tiercel.megatron.configs import model_config
from tiercel.megatron.groups import Groups
from tiercel.model import huggingface
from tiercel.model.griffin import Griffin
from tiercel.model.layers import Blueprint
from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.layout import ParallelSpec
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec


def whole_griffin(model: ModelSpec, moe: MoESpec | None = None) -> Griffin:
    """An unsharded fp32 model that needs no process group."""
    return Griffin(Blueprint(model, moe, model_config(model, moe, ParallelSpec()), Groups()))


def load(path: str | os.PathLike[str]) -> nn.Module:
    """The model in a run folder (its newest checkpoint) or a Hugging Face RecurrentGemma folder.

    It is in fp32, on the CPU and in evaluation mode. `model(input_ids, position_ids=None)` gives logits
    [batch, time, vocab_size]; position 0 opens a document.
    """
    folder = Path(path)
    run = RunFolder(folder)
    if run.exists():
        spec, steps = run.read_manifest().spec, run.checkpoint_steps()
        if not steps:
            raise InputError(f"{folder} has no checkpoint yet; wait for the run to save one")
        griffin = whole_griffin(spec.model, spec.moe)
        load_whole_weights(run.checkpoint(steps[-1]), {n: p.data for n, p in griffin.named_parameters()})
    elif (folder / "config.json").is_file():
        model = huggingface.read_model_spec(folder)
        griffin = whole_griffin(model)
        huggingface.read_weights(folder, model, dict(griffin.named_parameters()))
    else:
        raise InputError(f"{folder} is neither a run folder (run.json) nor a Hugging Face folder (config.json)")
    return griffin.eval()
