"""Context ranks give one worker's losses and gradients."""

import json
import random
from functools import cache

import pytest
from torch.testing import assert_close

from tests.records import jsonl, source, sums
from tests.support import assert_same_run, column, corpus_of, document, run_job, run_plain_job, weights
from tiercel.errors import SpecError
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder

# With so large an eps, a step subtracts the gradient itself from the weights.
KEYS = (
    "optimizer={lr: 1e6, eps: 1e6, betas: [0, 0], weight_decay: 0, clip_grad: null, decay: constant}",
    "batch={seq_length: 24, micro_batch_size: 12, global_batch_size: 48}",
    "train={max_steps: 1, val_samples: 3}",
    "model.block_pattern=[recurrent, attention, global_attention]",
    "model.window_size=14",
)
_EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 16, z_loss_coeff: 0.01"
MODELS = {
    "dense": (),
    "pieces shorter than the taps": ("batch.seq_length=8", "model.window_size=3"),
    "a narrow window": ("batch.seq_length=120", "model.window_size=9", "model.recompute_granularity=full"),
    "dropless": (f"{_EXPERTS}, load_balancing: seq_aux_loss, aux_loss_coeff: 0.1}}",),
    # Documents that begin alike tie for an expert's last slot, and each rank's own rounding would decide between them.
    "capacity": (
        f"{_EXPERTS}, capacity_factor: 0.8, shared_expert_size: 8, aux_loss_coeff: 0.1}}",
        "data.reset_at_documents=false",
    ),
    "sinkhorn": (f"{_EXPERTS}, load_balancing: sinkhorn, router_topk: 3}}", "optimizer.name=muon", "optimizer.lr=1e-3"),
    "records": (),
    "experts on padded records": (f"{_EXPERTS}, load_balancing: seq_aux_loss, aux_loss_coeff: 0.1}}",),
}
CASES = [
    ("dense", "context: 3", 3, False),
    ("pieces shorter than the taps", "context: 4", 4, False),
    ("capacity", "context: 2, tensor: 2", 4, False),
    ("dense", "context: 2", 2, True),
    ("dense", "context: 4", 4, True),
    ("dense", "context: 2, tensor: 2, sequence: false", 4, True),
    ("dense", "context: 2, pipeline: 2", 4, True),
    ("a narrow window", "context: 2", 4, True),
    ("dropless", "context: 2, expert: 2", 2, True),
    ("capacity", "context: 3", 3, True),
    ("sinkhorn", "context: 4, expert: 2", 4, True),
    ("records", "context: 4", 4, True),
    ("experts on padded records", "context: 2, tensor: 2", 4, True),
    ("experts on padded records", "pipeline: 2, tensor: 2", 4, True),
]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    chance = random.Random(0)
    texts = ("".join(chance.choices("abcdef", k=chance.choice([1, 2, 3, 4, 5, 9, 60]))) for _ in range(400))
    return jsonl(tmp_path_factory.mktemp("documents") / "a.jsonl", [{"text": text} for text in texts])


@pytest.fixture(scope="module")
def train(tmp_path_factory, documents):
    records = source(jsonl(documents.with_name("b.jsonl"), sums(300)), "completion")

    @cache
    def run(model, *layout):
        run_dir = tmp_path_factory.mktemp("run")
        keys = (*KEYS, *MODELS[model], *[records] * model.endswith("records"), *layout)
        return (run_job if layout else run_plain_job)(run_dir, documents, *keys), weights(run_dir)

    return run


def test_documents_begin_on_and_beside_every_joint_and_some_span_them_all(documents):
    samples = corpus_of(validate_spec(document(documents, *KEYS)))[1].train
    starts = [set((samples[at]["position_ids"] == 0).nonzero()[0]) for at in range(48)]
    assert {joint + off for joint in (6, 8, 12, 16, 18) for off in (-1, 0, 1)} <= set().union(*starts)
    assert {0} in starts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout", "workers"), [pytest.param(*case[:3], marks=[pytest.mark.thorough] * case[3]) for case in CASES]
)
def test_context_ranks_give_one_workers_step(train, model, layout, workers):
    (records, after), (expected, alone) = (
        train(model, f"parallel={{{layout}}}", f"workers.count={workers}"),
        train(model),
    )
    assert_same_run(records, expected, 1e-4)
    assert column(records, "loss_tokens") == column(expected, "loss_tokens")
    assert records[0]["val_loss_by_source"] == pytest.approx(expected[0]["val_loss_by_source"], rel=1e-4)
    assert_close(after, alone, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
def test_a_long_phase_switches_it_on_and_a_resume_off_again(tmp_path, text):
    def phases(context):
        return f"phases=[{{until_step: 3}}, {{batch: {{seq_length: 64}}, parallel: {{context: {context}}}}}]"

    run_job(run := tmp_path / "run", text, phases(2), "workers.count=2", stop_at=6)
    assert [RunFolder(run).read_manifest().spec.at(step).parallel.context for step in (3, 4)] == [1, 2]
    assert_same_run(run_job(run, text, phases(1)), run_job(tmp_path / "alone", text, phases(1)), 1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parallel.context": 3, "workers.count": 3}, "3 does not divide batch.seq_length, which is 32"),
        ({"parallel": {"context": 32, "tensor": 2}, "workers.count": 64}, "/ parallel.tensor, which is 16"),
        ({"phases": [{"until_step": 2}, {"parallel": {"context": 2}}]}, "workers.count: 1 must be a multiple"),
        ({"phases": [{"parallel": {"tensor": 1}}]}, r"phases\[0\].parallel.tensor: .* only at the top level"),
        ({"parallel.interleave": 2}, "needs a pipeline"),
        ({"parallel": {"pipeline": 2, "interleave": 2}, "workers.count": 2}, "each model chunk needs a layer"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(text, keys, message):
    with pytest.raises(SpecError, match=message):
        validate_spec(document(text, *(f"{key}={json.dumps(value)}" for key, value in keys.items())))
