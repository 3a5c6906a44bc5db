"""A checkpoint as safetensors. One file's weights are in memory at a time, and never the optimizer's state."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from tiercel.checkpoints.reading import Stored, open_checkpoint
from tiercel.data.preparation import stored_tokenizer
from tiercel.data.tokenizer import byte_tokenizer_json
from tiercel.model.loading import load_griffin
from tiercel.model.weights import kind_of_tensor, tensor_name
from tiercel.resolving.pretrained import EXPORT_FILE, EXPORT_FORMAT, FIXED_CONFIG, INDEX_FILE
from tiercel.runs.failures import RunFailed
from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.stores import OnDisk, Place, locate

_FILE_BYTES = 2**32
_CHECKED_TOKENS, _CHECK_TOLERANCE = 64, 1e-3  # of the largest logit
_OF_TRAINING = {"preset", "init_from", "activations_checkpoint_recurrent", "recompute_granularity", "tp_extend_ep"}


class Exported(NamedTuple):
    step: int
    obstacles: list[str]  # to a Hugging Face folder; with none, it is one
    difference: float | None  # from transformers' logits, where that was checked


def _obstacles(spec: JobSpec) -> list[str]:
    model = spec.model
    lacks = {
        "experts": spec.moe,
        **{what: True for kind in model.kinds for what in kind.export_obstacles()},
        "logits without a soft cap": not model.logits_soft_cap,
        "unscaled embeddings": not model.scale_embeddings,
        "an MLP without a gate": not model.gated_linear_unit,
        "norms that are not zero-centred": not model.layernorm_zero_centered_gamma,
        "a model without attention": not model.attends,
    }
    return [what for what, is_needed in lacks.items() if is_needed]


def _config(spec: JobSpec) -> dict[str, Any]:
    model = spec.model
    return {
        **FIXED_CONFIG,
        "architectures": ["RecurrentGemmaForCausalLM"],
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "intermediate_size": 2 * model.mlp_width,
        "lru_width": model.lru_width,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_query_groups,
        "attention_window_size": model.window_size + 1,
        "block_types": model.blocks if model.num_layers > 100 else model.block_pattern,  # it repeats them 100 times
        "vocab_size": model.vocabulary,
        "logits_soft_cap": model.logits_soft_cap,
        "partial_rotary_factor": 0.5,
        "rope_theta": model.rotary_base,
        "pad_token_id": None,  # its default would freeze token 0's row
        "bos_token_id": spec.data.eod_token_id,
        "eos_token_id": spec.data.eod_token_id,
        "dtype": "float32",
    }


def _keys(section: ModelSpec | MoESpec) -> dict[str, Any]:
    """A model that uses none of the newer keys stays readable by the first release."""
    unused = {key for key in ("block_options", "shared_expert_size") if not getattr(section, key, None)}
    return section.model_dump(exclude=_OF_TRAINING | unused)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _in_files(outlines: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    file: dict[str, Tensor] = {}
    for name, outline in outlines.items():
        if file and sum(each.nbytes for each in (*file.values(), outline)) > _FILE_BYTES:
            yield file
            file = {}
        file[name] = outline
    yield file


def _for_transformers(name: str, tensor: Tensor, model: ModelSpec) -> tuple[str, Tensor]:
    if kind := kind_of_tensor(name, model):
        tensor = tensor.view(kind.exported_shape(name, tuple(tensor.shape)))
    return tensor_name(name, model), tensor


def _write_weights(stored: Stored, spec: JobSpec, folder: Path, *, is_huggingface: bool) -> None:
    outlines = stored.weight_outlines()
    files, weight_map = list(_in_files(outlines)), {}
    for number, file in enumerate(files, 1):
        stored.fill_weights(tensors := {name: torch.empty_like(each, device="cpu") for name, each in file.items()})
        if is_huggingface:
            tensors = dict(_for_transformers(name, tensor, spec.model) for name, tensor in tensors.items())
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        weight_map.update(dict.fromkeys(tensors, name))
    if len(files) > 1:
        total = sum(outline.nbytes for outline in outlines.values())
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_tokenizer(run: RunFolder, end_of_document: int | None, folder: Path) -> None:
    if tokenizer := stored_tokenizer(run):
        (folder / "tokenizer.json").write_text(tokenizer.definition or byte_tokenizer_json(), encoding="utf-8")
        end = {"eos_token": tokenizer.token(end_of_document)} if end_of_document is not None else {}
        _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **end})


@torch.no_grad()
def _difference_from_transformers(folder: Path, vocabulary: int) -> float:
    import transformers

    transformers.logging.disable_progress_bar()
    tokens = torch.randint(vocabulary, (1, _CHECKED_TOKENS), generator=torch.Generator().manual_seed(0))
    ours = load_griffin(locate(folder))(tokens)
    theirs = transformers.RecurrentGemmaForCausalLM.from_pretrained(folder)(tokens, use_cache=False).logits
    difference = (ours - theirs).abs().max().item()
    if not difference <= _CHECK_TOLERANCE * ours.abs().max():
        raise RunFailed(
            f"transformers {transformers.__version__} differs by {difference:.1e} in the logits; --no-check skips this"
        )
    return difference


def _is_taken(out: Place) -> bool:
    return out.exists() or bool(out.files())


def _publish(draft: Path, out: Place) -> None:
    """In a bucket, the files that make it a model come last."""
    if isinstance(out, OnDisk):
        draft.rename(out.path)
        return
    for file in sorted(draft.iterdir(), key=lambda file: (file.name == "config.json", file.name == EXPORT_FILE)):
        (out / file.name).take(file)


def export(run: RunFolder, out: Place, step: int | None = None, *, check: bool = True) -> Exported:
    """`out` is a model only once it is whole."""
    spec, checkpoint = run.read_manifest().spec, run.checkpoint(step)
    if _is_taken(out):
        raise InputError(f"{out} already exists; name a new or empty folder")
    stored, step = open_checkpoint(checkpoint), checkpoint.step
    obstacles, difference = _obstacles(spec), None
    described: dict[str, Any] = {"format": EXPORT_FORMAT, "step": step, "seq_length": spec.batch.seq_length}
    described |= {
        "eod_token_id": spec.data.eod_token_id,
        "tokenizer": "bytes" if spec.data.tokenizer == "bytes" else None,
    }
    try:
        with out.scratch() as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            if obstacles:
                described |= {"model": _keys(spec.model), "moe": spec.moe and _keys(spec.moe)}
            else:
                _write_json(draft / "config.json", _config(spec))
            _write_json(draft / EXPORT_FILE, described)
            _write_tokenizer(run, spec.data.eod_token_id, draft)
            _write_weights(stored, spec, draft, is_huggingface=not obstacles)
            if check and not obstacles and find_spec("transformers"):
                difference = _difference_from_transformers(draft, spec.model.vocabulary)
            _publish(draft, out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another folder") from None
    return Exported(step, obstacles, difference)
