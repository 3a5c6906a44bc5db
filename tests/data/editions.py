"""Specs of earlier data editions, which only a stored run or job can have."""

from contextlib import nullcontext

from tests.support import curve, document
from tiercel.data.preparation import find_tokenizer, prepare_data, with_tokenizer
from tiercel.driver.driver import train
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.resolving.pretrained import with_init_from
from tiercel.spec.job import JobSpec


def stored_spec(edition, source, *overrides):
    """Build a spec as it is read back from a run folder or the database."""
    spec = JobSpec.parse(with_init_from(document(source, *overrides, f"data.edition={edition}")))
    return JobSpec.restore(spec.model_dump(mode="json"))


def run_stored_job(edition, run_dir, source, *overrides):
    """Train with local workers, and return the true curve."""
    train(stored_spec(edition, source, *overrides), run_dir, nullcontext(LocalLauncher(inline=True)))
    return curve(run_dir)


def stored_documents(edition, source, *overrides):
    """Give the tokens of each document of a source."""
    spec = stored_spec(edition, source, *overrides)
    tokenizer = find_tokenizer(spec)
    (prepared,) = prepare_data(with_tokenizer(spec, tokenizer), tokenizer)["sources"]
    return [
        file.read(file.document_start(number), file.document_start(number + 1)).tolist()
        for file in prepared.opened
        for number in range(file.documents)
    ]
