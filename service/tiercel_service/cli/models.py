"""The commands that use a trained model."""

import json
import sys
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiercel.spec.errors import InputError
from tiercel.stores import locate
from tiercel_service.cli.common import AsJson, CommandFailed, print_rows, printable

if TYPE_CHECKING:
    from tiercel.inference.trained import Trained

_Model = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, an export or a Hugging Face folder.")]
_Step = Annotated[int | None, typer.Option(min=1, help="Which of a run's checkpoints; by default the newest.")]
_Tokenizer = Annotated[str | None, typer.Option(help="For a model that came without one.")]


def _open(model: str, step: int | None, tokenizer: str | None) -> "Trained":
    from tiercel.inference.trained import open_trained
    from tiercel.resolving.paths import anchor_name

    return open_trained(locate(model), step, tokenizer and anchor_name(tokenizer, Path.cwd()))


def export(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder, or its URL.")],
    step: _Step = None,
    check: Annotated[bool, typer.Option(help="Compare with transformers, which holds the whole model.")] = True,
) -> None:
    """Write a checkpoint as safetensors with its tokenizer: a Hugging Face folder, where that can express it."""
    from tiercel.inference import export as exporting
    from tiercel.runs.failures import RunFailed
    from tiercel.runs.folder import RunFolder

    try:
        done = exporting.export(RunFolder(run_dir), locate(out), step, check=check)
    except InputError:
        raise
    except RunFailed as error:
        raise CommandFailed(str(error)) from None
    if lacks := ", ".join(done.obstacles):
        form = f"in Tiercel's own format, because Hugging Face's RecurrentGemma cannot express {lacks}"
    elif done.difference is None:
        form = "as a Hugging Face RecurrentGemma folder (not checked against transformers)"
    else:
        form = f"as a Hugging Face RecurrentGemma folder (transformers' logits differ by {done.difference:.0e})"
    print(f"exported step {done.step} to {out} {form}")


def evaluate(
    model: _Model,
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Anything that `data.sources` takes.")],
    step: _Step = None,
    seq_length: Annotated[int | None, typer.Option(min=1, help="By default the one it was trained with.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="From the start of each source.")] = None,
    text_key: Annotated[str, typer.Option(help="The JSON key or Parquet column.")] = "text",
    tokenizer: _Tokenizer = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss and perplexity on each source."""
    from tiercel.inference import evaluation
    from tiercel.resolving.sources import source_files
    from tiercel_service.cli.progress import byte_progress

    for source in sources:  # before a large model is loaded
        source_files(source)
    trained = _open(model, step, tokenizer)
    trained = trained._replace(seq_length=seq_length or trained.seq_length)
    found = [evaluation.evaluate(trained, source, text_key, max_tokens, byte_progress) for source in sources]
    if as_json:
        print(json.dumps([result._asdict() for result in found]))
    else:
        rows = [
            [result.source, f"{result.tokens:,}", f"{result.loss:.4f}", f"{result.perplexity:.2f}"] for result in found
        ]
        print_rows([["SOURCE", "TOKENS", "LOSS", "PERPLEXITY"], *rows])


def generate(
    model: _Model,
    prompt: Annotated[str, typer.Option(help="The beginning of a document.")] = "",
    max_tokens: Annotated[int, typer.Option(min=1, help="It also stops where the document ends.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(min=1, help="Choose among only so many tokens.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63)] = 0,
    step: _Step = None,
    tokenizer: _Tokenizer = None,
) -> None:
    """Print a prompt and how the model goes on."""
    from tiercel.inference import generation

    trained = _open(model, step, tokenizer)
    reader, end = trained.require_tokenizer(), trained.end_of_document
    tokens = reader.encode([prompt.encode(errors="replace").decode()])[0].tolist()
    if not tokens and end is None:
        raise InputError(
            "this tokenizer has no token that ends a document, so there is none to begin with; give --prompt"
        )
    settings = {"vocabulary": max(reader.vocabulary, (end or 0) + 1), "top_k": top_k, "seed": seed}
    sampled = generation.generate(trained.griffin, tokens or [end], temperature=temperature, **settings)  # type: ignore[arg-type]
    text = reader.decode(tokens + list(takewhile(lambda token: token != end, islice(sampled, max_tokens))))
    print(printable(text) if sys.stdout.isatty() else text)
