"""The commands that use a trained model."""

import json
import sys
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tiercel.spec.errors import InputError
from tiercel.stores import locate
from tiercel_service.cli.common import AsJson, CommandFailed, one_line, print_rows, printable
from tiercel_service.cli.data import FormatOption, listed

if TYPE_CHECKING:
    from tiercel.inference.described import Described
    from tiercel.model.griffin import Griffin

_Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A run folder, an export, a Trainer's checkpoint or a Hugging Face folder."),
]
_Step = Annotated[int | None, typer.Option(min=1, help="Which of a run's checkpoints; by default the newest.")]
_Tokenizer = Annotated[str | None, typer.Option(help="For a model that came without one.")]


def _anchored(tokenizer: str | None) -> str | None:
    from tiercel.resolving.paths import anchor_name

    return tokenizer and anchor_name(tokenizer, Path.cwd())


def _open(model: str, step: int | None, tokenizer: str | None) -> tuple["Griffin", "Described"]:
    """On a GPU, if there is one."""
    import torch

    from tiercel.inference.described import describe
    from tiercel.model.loading import load_griffin

    described = describe(folder := locate(model), _anchored(tokenizer), step)
    return load_griffin(folder, step).to("cuda" if torch.cuda.is_available() else "cpu"), described


def export(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR", help="Or a checkpoint of your own Trainer.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder, or its URL.")],
    step: _Step = None,
    check: Annotated[bool, typer.Option(help="Compare with transformers, which holds the whole model.")] = True,
    dtype: Annotated[Literal["float32", "bfloat16"], typer.Option(help="Of the weights.")] = "float32",
    tokenizer: _Tokenizer = None,
    modelling_file: Annotated[bool, typer.Option("--modelling-file", help="Even if RecurrentGemma fits.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder: safetensors, the tokenizer and a model card."""
    from tiercel.inference import export as exporting
    from tiercel.runs.failures import RunFailed
    from tiercel.runs.folder import RunFolder

    options = {"check": check, "modelling_file": modelling_file}
    try:
        done = exporting.export(
            RunFolder(run_dir), locate(out), step, dtype=dtype, tokenizer=_anchored(tokenizer), **options
        )
    except InputError:
        raise
    except RunFailed as error:
        raise CommandFailed(str(error)) from None
    if not done.loads_in_transformers:
        form = "in Tiercel's own format"
    elif done.obstacles or modelling_file:
        form = "with a modelling file for trust_remote_code"
    else:
        form = "as a Hugging Face RecurrentGemma folder"
    if done.obstacles:
        form += f", because Hugging Face's RecurrentGemma cannot express {', '.join(done.obstacles)}"
    if done.difference is not None:
        form += f" (transformers' logits differ by {done.difference:.0e})"
    elif done.loads_in_transformers:
        form += " (not checked against transformers)"
    print(one_line(f"exported step {done.step} to {out} {form}"))


def evaluate(
    model: _Model,
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Anything that `data.sources` takes.")],
    step: _Step = None,
    seq_length: Annotated[int | None, typer.Option(min=1, help="By default the one it was trained with.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="From the start of each source.")] = None,
    text_key: Annotated[str, typer.Option(help="The JSON key or Parquet column.")] = "text",
    text_format: FormatOption = None,
    tokenizer: _Tokenizer = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss and perplexity on each source."""
    from tiercel.inference import evaluation
    from tiercel.spec.data import Reading
    from tiercel_service.cli.progress import byte_progress

    reading = Reading(text_format, text_key)
    for source in sources:  # before a large model is loaded
        listed(source, reading)
    griffin, described = _open(model, step, tokenizer)
    described = described._replace(seq_length=seq_length or described.seq_length)
    found = [evaluation.evaluate(griffin, described, source, reading, max_tokens, byte_progress) for source in sources]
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
    from tiercel.data.encoding import prompt_tokens
    from tiercel.inference import generation

    griffin, described = _open(model, step, tokenizer)
    reader, rules, ends = described.require_tokenizer(), described.rules, described.end_tokens
    tokens = prompt_tokens(prompt.encode(errors="replace").decode(), reader, rules)
    if not (tokens or ends):
        raise InputError(
            "this tokenizer has no token that ends a document, so there is none to begin with; give --prompt"
        )
    vocabulary = max(reader.vocabulary, (rules.eod_token_id or 0) + 1)
    sampled = generation.generate(
        griffin, tokens or ends[:1], temperature=temperature, vocabulary=vocabulary, top_k=top_k, seed=seed
    )
    tokens += takewhile(lambda token: token not in ends, islice(sampled, max_tokens))
    text = reader.decode(tokens[rules.opening_token is not None :])
    print(printable(text) if sys.stdout.isatty() else text)
