"""A trained model together with how it reads text."""

from typing import NamedTuple

import torch

from tiercel.data.preparation import stored_tokenizer
from tiercel.data.tokenizer import Tokenizer, load_tokenizer
from tiercel.model.griffin import Griffin
from tiercel.model.loading import load_griffin
from tiercel.resolving.pretrained import read_pretrained
from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.stores import Place

_USUAL_SEQ_LENGTH = 2048


class Trained(NamedTuple):
    griffin: Griffin
    tokenizer: Tokenizer | None
    end_of_document: int | None
    seq_length: int
    reset_at_documents: bool = True

    @property
    def device(self) -> torch.device:
        return next(self.griffin.parameters()).device

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("this model came without a tokenizer; name one with --tokenizer")
        return self.tokenizer


def open_trained(folder: Place, step: int | None = None, tokenizer_name: str | None = None) -> Trained:
    """On a GPU, if there is one."""
    griffin, run = load_griffin(folder, step).to("cuda" if torch.cuda.is_available() else "cpu"), RunFolder(folder)
    if run.exists():
        spec = run.read_manifest().spec
        trained = Trained(
            griffin, stored_tokenizer(run), spec.data.eod_token_id, spec.batch.seq_length, spec.data.reset_at_documents
        )
    else:
        found = read_pretrained(folder)
        tokenizer = load_tokenizer(found.tokenizer) if found.tokenizer else None
        trained = Trained(griffin, tokenizer, found.eod_token_id, found.seq_length or _USUAL_SEQ_LENGTH)
    if tokenizer_name:
        trained = trained._replace(tokenizer=load_tokenizer(tokenizer_name), end_of_document=None)
    if trained.tokenizer and trained.tokenizer.vocabulary > (size := griffin.blueprint.model.vocabulary):
        raise InputError(f"the tokenizer has {trained.tokenizer.vocabulary} ids, and the model {size}; name its own")
    if trained.tokenizer and trained.end_of_document is None:
        trained = trained._replace(end_of_document=trained.tokenizer.end_of_document)
    return trained
