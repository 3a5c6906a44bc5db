"""A checkpoint as safetensors. One file's weights are in memory at a time, and never the optimizer's state."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from tiercel.checkpoints.format import Checkpoint
from tiercel.checkpoints.manager import open_checkpoint
from tiercel.checkpoints.tensors import CheckpointReader
from tiercel.errors import InputError, RunFailed
from tiercel.inference import configs, tokenizer_files
from tiercel.inference.card import model_card
from tiercel.inference.described import Described, describe
from tiercel.model.loading import load_griffin
from tiercel.model.weights import kind_of_tensor, tensor_name
from tiercel.resolving.pretrained import (
    EXPORT_FILE,
    EXPORT_FORMAT,
    GENERATION_FILE,
    INDEX_FILE,
    description,
    read_pretrained,
)
from tiercel.runs.folder import RunFolder
from tiercel.spec.model import ModelSpec
from tiercel.storage import OnDisk, Place, locate
from tiercel.storage.retry import use_long_retries

DType = Literal["float32", "bfloat16"]

_FILE_BYTES = 2**32
_CHECKED_TOKENS, _CHECK_TOLERANCE = 64, 1e-3  # of the largest logit


class Exported(NamedTuple):
    step: int
    obstacles: list[str]  # to transformers' own RecurrentGemma
    loads_in_transformers: bool
    difference: float | None  # from transformers' logits, where that was checked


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


def _write_weights(
    stored: CheckpointReader, model: ModelSpec, folder: Path, dtype: DType, *, is_huggingface: bool
) -> Iterator[Path]:
    """Write the safetensors files, and yield each. A router's bias stays in fp32, as bf16 would round its steps."""
    outlines = {
        name: each.to(getattr(torch, dtype)) if each.is_floating_point() and not name.endswith("router.bias") else each
        for name, each in stored.weight_outlines().items()
    }
    files, weight_map = list(_in_files(outlines)), {}
    for number, file in enumerate(files, 1):
        stored.fill_weights(tensors := {name: torch.empty_like(each, device="cpu") for name, each in file.items()})
        if is_huggingface:
            tensors = dict(_for_transformers(name, tensor, model) for name, tensor in tensors.items())
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        weight_map.update(dict.fromkeys(tensors, name))
        yield folder / name
    if len(files) > 1:
        total = sum(outline.nbytes for outline in outlines.values())
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_descriptions(described: Described, folder: Path, step: int, config: dict[str, Any] | None) -> None:
    tokenizer, special = described.tokenizer, tokenizer_files.special_ids(described)
    own: dict[str, Any] = {"format": EXPORT_FORMAT, "step": step, "seq_length": described.seq_length}
    own |= {"tokenizer": "bytes" if tokenizer and not tokenizer.definition else None, **described.rules.rules}
    is_own = not config or "auto_map" in config
    _write_json(folder / EXPORT_FILE, own | (description(described.model, described.moe) if is_own else {}))
    if tokenizer:
        (folder / "tokenizer.json").write_text(tokenizer_files.definition(described), encoding="utf-8")
        _write_json(folder / "tokenizer_config.json", tokenizer_files.tokenizer_config(described))
    if config:
        _write_json(folder / "config.json", config | special)
        _write_json(folder / GENERATION_FILE, described.generation | special)
    if config and is_own:
        shutil.copyfile(Path(__file__).with_name(name := f"{configs.MODELLING_MODULE}.py"), folder / name)


@torch.no_grad()
def _difference_from_transformers(folder: Path, vocabulary: int, *, is_own: bool) -> float:
    import transformers

    transformers.logging.disable_progress_bar()
    tokens = torch.randint(vocabulary, (1, _CHECKED_TOKENS), generator=torch.Generator().manual_seed(0))
    ours, reader = load_griffin(locate(folder))(tokens), transformers.RecurrentGemmaForCausalLM
    if is_own:  # the installed file, and not the folder's copy
        reader = import_module(f"tiercel.inference.{configs.MODELLING_MODULE}").GriffinForCausalLM
    theirs = reader.from_pretrained(folder, dtype=torch.float32)(tokens, use_cache=False).logits
    difference = (ours - theirs).abs().max().item()
    if not difference <= _CHECK_TOLERANCE * ours.abs().max():
        raise RunFailed(
            f"transformers {transformers.__version__} differs by {difference:.1e} in the logits; --no-check skips this"
        )
    return difference


def _is_taken(out: Place) -> bool:
    return out.exists() or bool(out.files())


@contextmanager
def _uploader(out: Place) -> Iterator[Callable[[Path], None]]:
    """Give a function that moves a file into `out`. After an error they are removed, so that the name is free again."""
    uploaded: list[Place] = []

    def upload(file: Path) -> None:
        uploaded.append(out / file.name)
        uploaded[-1].take(file)

    try:
        yield upload
    except BaseException:
        with suppress(OSError):
            for place in uploaded:
                place.delete()
        raise


def _publish(draft: Path, out: Place, upload: Callable[[Path], None]) -> None:
    """In a bucket, the files that make it a model come last."""
    if isinstance(out, OnDisk):
        draft.rename(out.path)
        return
    for file in sorted(draft.iterdir(), key=lambda file: (file.name == "config.json", file.name == EXPORT_FILE)):
        upload(file)


@contextmanager
def _opened_checkpoint(run: RunFolder, step: int | None) -> Iterator[tuple[CheckpointReader, int]]:
    if run.exists():
        with run.reading_checkpoint(step) as checkpoint:
            yield open_checkpoint(checkpoint), checkpoint.step
        return
    if read_pretrained(run.place).weights != "checkpoint":
        raise InputError(f"{run} is exported already; name a run folder, or a Trainer's checkpoint")
    if step:
        raise InputError(f"{run} is one checkpoint, so it has no steps to choose from")
    yield (stored := open_checkpoint(Checkpoint.at(run.place))), stored.step


def export(
    run: RunFolder,
    out: Place,
    step: int | None = None,
    *,
    check: bool = True,
    dtype: DType = "float32",
    tokenizer: str | None = None,
    modelling_file: bool = False,
) -> Exported:
    """`run` may also be a Trainer's checkpoint. `out` is a model only once it is whole."""
    with _opened_checkpoint(run, step) as (stored, step):
        described = describe(run.place, tokenizer, step)
        if _is_taken(out):
            raise InputError(f"{out} already exists; name a new or empty folder")
        return _export(stored, step, described, run, out, check=check, dtype=dtype, modelling_file=modelling_file)


def _export(
    stored: CheckpointReader,
    step: int,
    described: Described,
    run: RunFolder,
    out: Place,
    *,
    check: bool,
    dtype: DType,
    modelling_file: bool,
) -> Exported:
    model, difference = described.model, None
    obstacles = configs.obstacles(model, described.moe)
    is_own = modelling_file or bool(obstacles)
    config = configs.own_config(model, described.moe) if is_own else configs.recurrent_gemma_config(model)
    if modelling_file and not config:
        raise InputError("the modelling file has no installed blocks; leave out --modelling-file")
    use_long_retries()  # both stores have answered
    is_checked = check and bool(config) and bool(find_spec("transformers"))
    try:
        with out.scratch() as scratch, _uploader(out) as upload:
            (draft := Path(scratch, "draft")).mkdir()
            _write_descriptions(described, draft, step, config and config | {"dtype": dtype})
            (draft / "README.md").write_text(model_card(described, run, step, config), encoding="utf-8")
            for file in _write_weights(stored, model, draft, dtype, is_huggingface=not is_own):
                if out.is_remote and not is_checked:  # so that the local disk holds one file at a time
                    upload(file)
            if is_checked:
                difference = _difference_from_transformers(draft, model.vocabulary, is_own=is_own)
            _publish(draft, out, upload)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another folder") from None
    return Exported(step, obstacles, bool(config), difference)
