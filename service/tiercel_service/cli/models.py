"""The commands that use a trained model."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tiercel.errors import InputError
from tiercel.storage import locate
from tiercel_service.cli.common import AsJson, CommandFailed, one_line, print_rows, printable, run_folder_of, warn
from tiercel_service.cli.data import FormatOption, listed

if TYPE_CHECKING:
    from tiercel.inference.described import Described
    from tiercel.inference.evaluation import Accuracy, Evaluation
    from tiercel.model.griffin import Griffin

_Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A job, a run folder, an export, a Trainer's checkpoint or a Hugging Face folder."
    ),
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
    run_dir: Annotated[
        str, typer.Argument(metavar="RUN_DIR", help="Or a job's id, or a checkpoint of your own Trainer.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new folder, or its URL.")],
    step: _Step = None,
    check: Annotated[bool, typer.Option(help="Compare with transformers, which holds the whole model.")] = True,
    dtype: Annotated[Literal["float32", "bfloat16"], typer.Option(help="Of the weights.")] = "float32",
    tokenizer: _Tokenizer = None,
    modelling_file: Annotated[bool, typer.Option("--modelling-file", help="Even if RecurrentGemma fits.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder: safetensors, the tokenizer and a model card."""
    from tiercel.errors import RunFailed
    from tiercel.inference import export as exporting
    from tiercel.runs.folder import RunFolder

    options = {"check": check, "modelling_file": modelling_file}
    try:
        done = exporting.export(
            RunFolder(run_folder_of(run_dir)), locate(out), step, dtype=dtype, tokenizer=_anchored(tokenizer), **options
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
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SOURCE...]", help="Anything that `data.sources` takes. By default a run's own."),
    ] = None,
    tasks: Annotated[list[str] | None, typer.Option("--task", help="A file of multiple-choice questions.")] = None,
    step: _Step = None,
    seq_length: Annotated[int | None, typer.Option(min=1, help="By default the one it was trained with.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="From the start of each source.")] = None,
    kind: Annotated[Literal["text", "chat", "completion"], typer.Option(help="Of the sources.")] = "text",
    text_key: Annotated[str, typer.Option(help="The JSON key or Parquet column.")] = "text",
    text_format: FormatOption = None,
    tokenizer: _Tokenizer = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss, perplexity and bits per byte on each source, and its accuracy on each task.

    With neither, a run repeats its own validation, and the first row is its val_loss.
    """
    from tiercel.inference import evaluation
    from tiercel.runs.folder import RunFolder
    from tiercel.spec.data import Reading
    from tiercel_service.cli.progress import byte_progress

    reading = Reading(text_format, text_key, kind=kind)
    if not sources and reading != Reading():
        raise InputError("--kind, --text-key and --format describe a source; name one")
    if kind != "text" and (text_key != "text" or text_format == "text"):
        raise InputError(f"{kind} records are JSONL or Parquet with fixed keys; leave out --text-key and --format")
    for source in sources or ():  # before a large model is loaded
        listed(source, reading)
    model = run_folder_of(model)
    griffin, described = _open(model, step, tokenizer)
    described = described._replace(seq_length=seq_length or described.seq_length)
    texts, data = [(source, reading) for source in sources or ()], described.data
    losses = []
    if data and not (texts or tasks):
        tasks = list(data.tasks)
        if seq_length or max_tokens:  # that is another measure, for which only whole sources will do
            texts = [(each.path, data.reading(each)) for each in data.validation or ()]
        else:
            losses = evaluation.evaluate_held_out(griffin, described, RunFolder(model), step, byte_progress)
    if not (texts or tasks or losses):
        if data and (seq_length or max_tokens):
            raise InputError(
                "a run's val_loss has its own length; leave out --seq-length and --max-tokens, or name a source"
            )
        raise InputError(f"{model} has no held-out set or data.tasks of its own; name a source, or a --task")
    scores = [evaluation.score_task(griffin, described, task, byte_progress) for task in tasks or ()]
    losses += [evaluation.evaluate(griffin, described, *text, max_tokens, byte_progress) for text in texts]
    for each in (each for each in losses if each.too_long):
        warn(f"{each.too_long:,} records of {each.source} are too long for --seq-length, and are left out.")
    if as_json:
        print(json.dumps([*(each._asdict() for each in losses), *(each._asdict() for each in scores)]))
    else:
        _print_results(losses, scores)


def _print_results(losses: list["Evaluation"], scores: list["Accuracy"]) -> None:
    if losses:
        rows = [
            [source, f"{tokens:,}", f"{loss:.4f}", f"{perplexity:.2f}", bits and f"{bits:.4f}"]
            for source, tokens, loss, perplexity, bits, _ in losses
        ]
        print_rows([["SOURCE", "TOKENS", "LOSS", "PERPLEXITY", "BITS PER BYTE"], *rows])
    if scores:
        rows = [[task, f"{questions:,}", f"{accuracy:.2%}"] for task, questions, accuracy in scores]
        print_rows([["TASK", "QUESTIONS", "ACCURACY"], *rows])


def generate(
    model: _Model,
    prompt: Annotated[str, typer.Option(help="The beginning of a document, or with --chat a message.")] = "",
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, or else each line of input.")] = False,
    system: Annotated[str | None, typer.Option(help="A chat's system message.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="It also stops where the document or turn ends.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(min=1, help="Choose among only so many tokens.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63)] = 0,
    step: _Step = None,
    tokenizer: _Tokenizer = None,
) -> None:
    """Print a prompt and how the model goes on, or chat with it."""
    from tiercel.data.encoding import prompt_tokens
    from tiercel.inference import generation

    if system is not None and not chat:
        raise InputError("--system belongs to a chat; add --chat")
    griffin, described = _open(run_folder_of(model), step, tokenizer)
    reader, rules, ends = described.require_tokenizer(), described.rules, described.end_tokens
    vocabulary = max(reader.vocabulary, (rules.eod_token_id or 0) + 1)
    go_on = partial(
        generation.generate, griffin, temperature=temperature, vocabulary=vocabulary, top_k=top_k, seed=seed
    )
    if chat:
        _chat(described, go_on, max_tokens, prompt, system)
        return
    (tokens,) = prompt_tokens([_valid(prompt)], reader, rules)
    if not (tokens or ends):
        raise InputError(
            "this tokenizer has no token that ends a document, so there is none to begin with; give --prompt"
        )
    tokens += takewhile(lambda token: token not in ends, islice(go_on(tokens[:] or ends[:1]), max_tokens))
    _say(reader.decode(tokens[rules.opening_token is not None :]))


def _chat(
    described: "Described",
    go_on: Callable[[list[int]], Iterator[int]],
    max_tokens: int,
    prompt: str,
    system: str | None,
) -> None:
    from tiercel.inference.chatting import reply

    described.chat_template()  # before anything is typed
    messages = [] if system is None else [{"role": "system", "content": _valid(system)}]
    for line in [prompt] if prompt else filter(None, map(str.strip, sys.stdin)):
        messages.append({"role": "user", "content": _valid(line)})
        _say(answer := reply(described, {"messages": messages}, go_on, max_tokens))
        messages.append({"role": "assistant", "content": answer})


def _valid(typed: str) -> str:
    return typed.encode(errors="replace").decode()


def _say(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, flush=True)
