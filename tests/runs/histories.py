"""Runs of any length without training them, written by the real writer."""

from tests.support import document
from tiercel.checkpoints.format import commit
from tiercel.runs.capacity import advised_factors
from tiercel.runs.manifest import Manifest
from tiercel.spec.job import JobSpec

SPEC = JobSpec.parse(document("text", "moe.num_experts=4", "train.max_steps=100000"))
KEEPS_ONE = JobSpec.parse(document("text", "train.keep_checkpoints=1"))
FACTORS, LAYERS = advised_factors(SPEC.moe), len(SPEC.moe.layers(SPEC.model))


def begin(folder, events):
    folder.write_manifest(Manifest(SPEC, {"sources": [], "validation": []}, None), events, 0)
    events.flush()
    folder.mark()


def take_step(events, step, rng):
    overflow = [[rng.randrange(9) for _ in range(LAYERS)] for _ in FACTORS]
    events.append("routing", step=step, micro_batches=2, factors=FACTORS, overflow=overflow)
    events.append("metrics", step=step, loss=rng.random())


def save(folder, events, step):
    events.flush()
    commit(folder.checkpoint_folder(step), events.attempt, [{"files": {}, "tensors": {}, "state": {}}])
    events.append("checkpoint", step=step)
