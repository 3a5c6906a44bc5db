import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import default_collate

from tests.support import assert_same_run, column, corpus_of, curve, document, results, run_job, weights
from tiercel import JobSpec, load
from tiercel.distributed.placement import boxes
from tiercel.driver.launchers import local
from tiercel.kernels import onednn
from tiercel.model.initialization import initialize
from tiercel.model.loading import whole_griffin
from tiercel.optimizers import ownership
from tiercel.optimizers.muon import Muon
from tiercel.optimizers.ownership import Chunk, Matrix, RankChunks, assign
from tiercel.runs.folder import RunFolder

MUON = ("optimizer.name=muon", "model.block_pattern=[recurrent, attention, global_attention]")
EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 16, layer_freq: 2, shared_expert_size: 8, load_balancing: bias}"
PROJECTIONS = ("linear_x", "linear_y", "output", "query", "key", "value", "gate", "up", "down")


def plain_muon(weight, gradient, momentum, lr, decay, beta=0.95, steps=5):
    """Update one matrix in fp64, and give its new weight and momentum."""
    momentum = beta * momentum + gradient.double()
    x = gradient + beta * momentum
    x = x / x.norm().clamp(min=1e-7)
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    for _ in range(steps):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return weight - lr * (0.2 * max(weight.shape) ** 0.5 * (x.T if is_tall else x) + decay * weight), momentum


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (1, 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_update_is_torchs(shape, dtype):
    """torch iterates in bf16, which bounds the agreement."""
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([ours], 0.1, 0.9, 5, dtype),
        torch.optim.Muon([theirs], 0.1, 0.0, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


@pytest.mark.parametrize("shape", [(256, 300), (300, 256), (256, 768), (800, 256), (3, 8, 12), (3, 8, 30)])
@pytest.mark.parametrize("through_onednn", [False, True])
def test_the_update_is_the_plain_one(monkeypatch, shape, through_onednn):
    monkeypatch.setattr(onednn, "_IS_FASTER", through_onednn)
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    Muon([weight], 0.1, 0.95, 5, torch.float32).step()
    plain = [plain_muon(0 * each, each, 0, 0.1, 0)[0] for each in weight.grad.view(-1, *shape[-2:])]
    assert_close(weight.data, torch.stack(plain).view(shape).float(), atol=2e-6, rtol=0)


@pytest.mark.slow
def test_a_job_makes_the_plain_updates_by_role(tmp_path, text):
    keys = (*MUON, "moe={num_experts: 2, layer_freq: 3, load_balancing: none}", "train.max_steps=3")
    keys += ("optimizer.options={momentum: 0.8, steps: 4}", "optimizer.clip_grad=0.5")
    records = run_job(tmp_path, text, *keys)
    spec, corpus = corpus_of(JobSpec.parse(document(text, *keys)))
    model = whole_griffin(spec.model, spec.moe)
    initialize(model, spec.seed)
    named = dict(model.named_parameters())
    matrices = [w for name, w in named.items() if name.endswith(tuple(f".{part}.weight" for part in PROJECTIONS))]
    decayed = [w for name, w in named.items() if name.endswith(("convolution.weight", "router.weight"))]
    groups = [{"params": decayed}, {"params": list(set(named.values()) - {*matrices, *decayed}), "weight_decay": 0}]
    adamw, momenta = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1), {}
    for record in records:
        samples = range(record["consumed_samples"] - record["global_batch_size"], record["consumed_samples"])
        model.zero_grad()
        model(**default_collate([corpus.train[at] for at in samples])).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in adamw.param_groups:
            group["lr"] = record["lr"]
        adamw.step()
        for weight in matrices:
            for index, (matrix, gradient) in enumerate(
                zip(*(t.view(-1, *t.shape[-2:]) for t in (weight.data, weight.grad)), strict=True)
            ):
                before = momenta.get((weight, index), 0)
                matrix[:], momenta[weight, index] = plain_muon(matrix, gradient, before, record["lr"], 0.1, 0.8, 4)
    assert_close(weights(tmp_path), named, atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, text):
    run_dir = tmp_path_factory.mktemp("muon")
    run_job(run_dir, text, *MUON, EXPERTS)
    return run_dir


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "workers.count=4 parallel.tensor=2 parallel.expert=2",
        *(
            pytest.param(layout, marks=pytest.mark.thorough)
            for layout in (
                "workers.count=3",
                "workers.count=2 parallel.distributed_optimizer=false",
                "workers.count=2 parallel.tensor=2 moe.tp_extend_ep=true",
                "workers.count=4 parallel.pipeline=2 model.recompute_granularity=full",
                "workers.count=4 parallel.pipeline=2 parallel.tensor=2",
                "workers.count=4 parallel.expert=2",
            )
        ),
    ],
)
def test_every_layout_gives_one_workers_run_and_biases(tmp_path, text, alone, layout):
    run_job(tmp_path, text, *MUON, EXPERTS, *layout.split(), stop_at=6)
    index = RunFolder(tmp_path).checkpoint(6).read_index()["tensors"]
    savers = {box[0] for name, tensor in index.items() if ".momentum." in name for box in tensor["boxes"]}
    assert len(savers) == curve(tmp_path)[0]["workers"]
    assert_same_run(run_job(tmp_path, text, *MUON, EXPERTS), curve(alone), 1e-4)
    assert_close(weights(tmp_path), weights(alone), atol=2e-4, rtol=0)
    ours, theirs = (dict(load(run).named_buffers()) for run in (tmp_path, alone))
    assert_close(ours, theirs, atol=0, rtol=0)
    assert [bool(bias.any()) for bias in ours.values()] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "workers"),
    [
        ("bf16", 2),
        ("{mode: 16, fp16_initial_loss_scale: 1048576}", 1),
        pytest.param("{mode: bf16, fp8: hybrid}", 2, marks=pytest.mark.thorough),
        pytest.param("32", 3, marks=pytest.mark.thorough),
    ],
)
def test_a_resume_is_bit_for_bit(tmp_path, text, alone, precision, workers):
    keys = (*MUON, EXPERTS, f"precision={precision}", f"workers.count={workers}")
    run_job(tmp_path / "resumed", text, *keys, stop_at=7)
    records = run_job(tmp_path / "resumed", text, *keys)
    assert results(records) == results(run_job(tmp_path / "straight", text, *keys))
    assert not any(column(records, "skipped"))
    assert records[-1]["loss"] == pytest.approx(curve(alone)[-1]["loss"], rel=0.02)
    nudges = torch.cat([*load(tmp_path / "resumed").buffers()]) * 1000
    assert_close(nudges, nudges.round(), atol=1e-4, rtol=0)
    assert 0 < nudges.abs().max().round() <= 10


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=30), st.integers(1, 6))
def test_each_element_reaches_one_owner_and_the_work_is_even(shapes, ranks):
    """The ranks divide all elements, end to end, as Megatron's distributed optimizer does."""
    matrices = {Matrix(str(n), shape, (0, 0), shape, True, shape[0] * shape[1]) for n, shape in enumerate(shapes)}
    share = -(-sum(matrix.cost for matrix in matrices) // ranks)
    held = [RankChunks(0, [], matrices) for _ in range(ranks)]
    start = 0
    for matrix in sorted(matrices):
        for rank, own in enumerate(held):
            first, end = max(0, rank * share - start), min(matrix.cost, (rank + 1) * share - start)
            own.chunks.extend(Chunk(matrix.name, *box, False) for box in boxes(matrix.shape, first, end))
        start += matrix.cost
    assignments = assign(held)
    moved = {each.matrix: sum(transfer.elements for transfer in each.transfers) for each in assignments}
    assert moved == {matrix: matrix.cost for matrix in matrices}
    work = [sum(each.matrix.cost for each in assignments if each.owner == rank) for rank in range(ranks)]
    assert max(work) <= share + max(matrix.cost for matrix in matrices)


def _in_small_rounds(*arguments):
    ownership._ELEMENTS_PER_ROUND = 2000
    local._child(*arguments)


@pytest.mark.slow
@pytest.mark.thorough
def test_many_rounds_make_the_same_update(tmp_path, text, alone, monkeypatch):
    monkeypatch.setattr(local, "_child", _in_small_rounds)
    assert_same_run(run_job(tmp_path, text, *MUON, EXPERTS, "workers.count=2", "parallel.tensor=2"), curve(alone), 1e-4)
