"""Exports a checkpoint as safetensors, with one file's weights in memory at a time and never the optimizer's state."""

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
from tiercel.inference import export_metadata as metadata
from tiercel.inference.model_info import ModelInfo, describe
from tiercel.model.loading import load_griffin
from tiercel.model.weights import kind_of_tensor, tensor_name
from tiercel.resolving.pretrained import EXPORT_FILE, INDEX_FILE, read_pretrained
from tiercel.resolving.targets import Format
from tiercel.runs.folder import RunFolder
from tiercel.spec.model import ModelSpec
from tiercel.storage import OnDisk, Place, locate
from tiercel.storage.retry import use_long_retries

DType = Literal["float32", "bfloat16"]

_FILE_BYTES = 2**32
_CHECKED_TOKENS = 64
_CHECK_TOLERANCE = 1e-3  # of the largest logit
_FORMAT_WORDS = {
    "qwen3_5": "as transformers' qwen3_5",
    "modelling-file": "with a modelling file for trust_remote_code",
    "recurrent_gemma": "as a Hugging Face RecurrentGemma folder",
    "gguf": "as GGUF",
    "tiercel": "in Tiercel's own format",
}


class Exported(NamedTuple):
    """What an export has written, and how it compares with transformers."""

    step: int
    obstacles: list[str]  # features that transformers' own RecurrentGemma lacks
    loads_in_transformers: bool
    difference: float | None  # from transformers' logits, where that was checked
    format: Format | Literal["tiercel"]  # never `auto`; `tiercel` is for `tiercel.load` and `init_from` only

    def summary(self) -> str:
        """Say how the model was written and checked, in words that follow "exported step N to OUT"."""
        words = _FORMAT_WORDS[self.format]
        if self.difference is not None:
            return f"{words} (transformers' logits differ by {self.difference:.0e})"
        return f"{words} (not checked against transformers)" if self.loads_in_transformers else words


def _split_into_files(outlines: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Group meta tensors into files of at most `_FILE_BYTES`. A larger tensor has a file of its own."""
    file: dict[str, Tensor] = {}
    for name, outline in outlines.items():
        if file and sum(each.nbytes for each in (*file.values(), outline)) > _FILE_BYTES:
            yield file
            file = {}
        file[name] = outline
    yield file


def _for_transformers(name: str, tensor: Tensor, model: ModelSpec) -> tuple[str, Tensor]:
    """Give a tensor the name and shape that RecurrentGemma expects."""
    if kind := kind_of_tensor(name, model):
        tensor = tensor.view(kind.exported_shape(name, tuple(tensor.shape)))
    return tensor_name(name, model), tensor


def _write_weights(
    stored: CheckpointReader, model: ModelSpec, folder: Path, dtype: DType, *, is_recurrent_gemma: bool
) -> Iterator[Path]:
    """Write the safetensors files, and yield each. A router's bias stays in fp32, as bf16 would round its steps."""
    outlines = {
        name: each.to(getattr(torch, dtype)) if each.is_floating_point() and not name.endswith("router.bias") else each
        for name, each in stored.weight_outlines().items()
    }
    files = list(_split_into_files(outlines))
    weight_map = {}
    for number, file in enumerate(files, 1):
        tensors = {name: torch.empty_like(each, device="cpu") for name, each in file.items()}
        stored.fill_weights(tensors)
        if is_recurrent_gemma:
            tensors = dict(_for_transformers(name, tensor, model) for name, tensor in tensors.items())
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # the library makes it private
        weight_map.update(dict.fromkeys(tensors, name))
        yield folder / name
    if len(files) > 1:
        total = sum(outline.nbytes for outline in outlines.values())
        metadata.write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


@torch.no_grad()
def _difference_from_transformers(folder: Path, vocabulary: int, *, is_recurrent_gemma: bool) -> float:
    """Load an export in Tiercel and in transformers, and give the largest difference in the logits. Raise if large."""
    import transformers

    transformers.logging.disable_progress_bar()
    tokens = torch.randint(vocabulary, (1, _CHECKED_TOKENS), generator=torch.Generator().manual_seed(0))
    ours = load_griffin(locate(folder))(tokens)
    model_class = transformers.RecurrentGemmaForCausalLM
    if not is_recurrent_gemma:  # the installed file, and not the folder's copy
        model_class = import_module(f"tiercel.inference.{metadata.MODELLING_MODULE}").GriffinForCausalLM
    theirs = model_class.from_pretrained(folder, dtype=torch.float32)(tokens, use_cache=False).logits
    difference = (ours - theirs).abs().max().item()
    if not difference <= _CHECK_TOLERANCE * ours.abs().max():  # NaN fails too
        raise RunFailed(
            f"transformers {transformers.__version__} differs by {difference:.1e} in the logits; --no-check skips this"
        )
    return difference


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
    """Move the draft to `out`. In a bucket, the files that mark a folder as a model are uploaded last."""
    if isinstance(out, OnDisk):
        draft.rename(out.path)
        return
    for file in sorted(draft.iterdir(), key=lambda file: (file.name == "config.json", file.name == EXPORT_FILE)):
        upload(file)


@contextmanager
def _opened_checkpoint(run: RunFolder, step: int | None) -> Iterator[tuple[CheckpointReader, int]]:
    """Open a run's checkpoint or a Trainer's, and give it with its step."""
    if run.exists():
        with run.reading_checkpoint(step) as checkpoint:
            yield open_checkpoint(checkpoint), checkpoint.step
        return
    if read_pretrained(run.place).weights != "checkpoint":
        raise InputError(f"{run} is exported already; name a run folder, or a Trainer's checkpoint")
    if step:
        raise InputError(f"{run} is one checkpoint, so it has no steps to choose from")
    stored = open_checkpoint(Checkpoint.at(run.place))
    yield stored, stored.step


def export(
    run: RunFolder,
    out: Place,
    step: int | None = None,
    *,
    check: bool = True,
    dtype: DType = "float32",
    tokenizer: str | None = None,
    format: Format = "auto",  # noqa: A002 - as the command's option
    modelling_file: bool = False,
) -> Exported:
    """Export a run's checkpoint, or a Trainer's, to a new folder. `out` loads as a model only once it is complete.

    The format is transformers' RecurrentGemma where that can express the model, unless `modelling_file` is set.
    With `check`, the logits are compared with transformers', if it is installed and can load the export.
    """
    modelling_file = modelling_file or format == "modelling-file"
    with _opened_checkpoint(run, step) as (stored, step):
        described = describe(run.place, tokenizer, step)
        if out.exists() or out.files():
            raise InputError(f"{out} already exists; name a new or empty folder")
        return _export(stored, step, described, run, out, check=check, dtype=dtype, modelling_file=modelling_file)


def _export(
    stored: CheckpointReader,
    step: int,
    described: ModelInfo,
    run: RunFolder,
    out: Place,
    *,
    check: bool,
    dtype: DType,
    modelling_file: bool,
) -> Exported:
    model = described.model
    obstacles = metadata.obstacles(model, described.moe)
    is_recurrent_gemma = not (modelling_file or obstacles)
    config: dict[str, Any] | None
    if is_recurrent_gemma:
        config = metadata.recurrent_gemma_config(model)
    else:
        config = metadata.modelling_file_config(model, described.moe)
    if modelling_file and not config:
        raise InputError("the modelling file has no installed blocks; leave out --modelling-file")
    if config:
        config["dtype"] = dtype
    use_long_retries()  # both stores have answered
    is_checked = check and bool(config) and bool(find_spec("transformers"))
    difference = None
    try:
        with out.scratch() as scratch, _uploader(out) as upload:
            draft = Path(scratch, "draft")
            draft.mkdir()
            metadata.write_metadata(described, run, step, config, draft)
            for file in _write_weights(stored, model, draft, dtype, is_recurrent_gemma=is_recurrent_gemma):
                if out.is_remote and not is_checked:  # so that the local disk holds one file at a time
                    upload(file)
            if is_checked:
                difference = _difference_from_transformers(
                    draft, model.vocabulary, is_recurrent_gemma=is_recurrent_gemma
                )
            _publish(draft, out, upload)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another folder") from None
    if is_recurrent_gemma:
        return Exported(step, obstacles, True, difference, "recurrent_gemma")
    return Exported(step, obstacles, bool(config), difference, "modelling-file" if config else "tiercel")
