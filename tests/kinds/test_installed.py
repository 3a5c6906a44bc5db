"""Installed blocks and optimizers get what the built-in ones have."""

import re
import shutil
import sys

import psutil
import pytest
import torch
from torch.testing import assert_close

from tests.service.running import RunningService
from tests.support import (
    ROOT,
    assert_same_run,
    assert_undisturbed,
    column,
    curve,
    document,
    results,
    run_job,
    tiercel,
    weights,
    worker,
)
from tiercel import JobSpec, load
from tiercel.errors import InputError, RunFailed, SpecError
from tiercel.inference.export import export
from tiercel.inference.generation import Decoder
from tiercel.plan.plan import make_plan
from tiercel.resolving.paths import read_document
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin
from tiercel.storage import locate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("installed")]

ODD = (
    "model.block_pattern=[awkward, min_gru, attention]",
    "optimizer.name=hoarder",
    "moe={num_experts: 2, layer_freq: 3}",
)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, text, site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        run_job(run_dir := tmp_path_factory.mktemp("odd"), text, *ODD, "train.keep_checkpoints=9")
    return run_dir


def test_a_resume_refuses_a_plug_in_that_has_changed_and_a_branch_takes_it(tmp_path, text, site, monkeypatch):
    run_job(tmp_path / "run", text, *ODD, stop_at=2)
    monkeypatch.setattr(sys.modules["odd_kinds"].__spec__, "origin", shutil.copy(site / "odd_kinds.py", tmp_path))
    run_job(tmp_path / "run", text, *ODD, stop_at=3)  # it has only moved
    with (tmp_path / "odd_kinds.py").open("a") as code:
        code.write("SCALE = 2\n")
    with pytest.raises(SpecError, match=r"the optimizer hoarder of .* has changed since the run began"):
        run_job(tmp_path / "run", text, *ODD)
    run_job(tmp_path / "branch", text, *ODD, origin=Origin(str(tmp_path / "run"), 3), stop_at=4)
    assert len(run_job(tmp_path / "branch", text, *ODD, stop_at=5)) == 5


def test_a_resume_is_bit_for_bit(tmp_path, text, alone):
    run_job(tmp_path, text, *ODD, stop_at=5)
    run_job(tmp_path, text, *ODD, "model.activations_checkpoint_recurrent=true")
    assert_undisturbed(tmp_path, alone)
    assert curve(alone)[-1]["loss"] < curve(alone)[0]["loss"]


@pytest.mark.parametrize(
    "layouts",
    [
        ("workers.count=2", "workers.count=2 parallel.tensor=2"),
        pytest.param(
            (
                "workers.count=4 parallel.pipeline=2 parallel.expert=2 model.recompute_granularity=full",
                "workers.count=2 parallel.distributed_optimizer=false",
                "workers.count=4 parallel.tensor=2 parallel.pipeline=2",
            ),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_run_goes_on_through_other_layouts(tmp_path, text, alone, layouts):
    for number, layout in enumerate(layouts, 1):
        records = run_job(tmp_path, text, *ODD, *layout.split(), stop_at=3 * number if layout != layouts[-1] else None)
    assert_same_run(records, curve(alone), 1e-4)
    assert_close(weights(tmp_path), weights(alone), atol=2e-4, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("{mode: 16, fp8: hybrid}", marks=pytest.mark.thorough)])
def test_half_precision_resumes_bit_for_bit(tmp_path, text, precision):
    keys = (*ODD, f"precision={precision}", "train.max_steps=4")
    run_job(tmp_path / "resumed", text, *keys, stop_at=2)
    assert results(run_job(tmp_path / "resumed", text, *keys)) == results(run_job(tmp_path / "straight", text, *keys))


@pytest.mark.thorough
def test_a_compiled_job_leaves_them_as_they_are(tmp_path, text, alone):
    assert_same_run(run_job(tmp_path, text, *ODD, "train.compile=true"), curve(alone), 1e-4)


def test_an_installed_adamw_is_the_built_in_one(tmp_path, text):
    options = "optimizer={name: torch_adamw, lr: 3e-3, options: {betas: [0.9, 0.95], weight_decay: 0}}"
    assert_same_run(run_job(tmp_path / "theirs", text, options), run_job(tmp_path / "ours", text), 1e-5)


def test_a_branch_may_change_options_but_not_shapes(tmp_path, text, alone):
    def branch(name, *keys):
        return column(run_job(tmp_path / name, text, *ODD, *keys, origin=Origin(str(alone), 4), stop_at=6), "loss")[4:]

    same = branch("same")
    assert same == column(curve(alone), "loss")[4:6]
    assert branch("quiet", "optimizer.options.noise=0")[1] != same[1]
    assert branch("whole", "model.block_options.awkward.dropout=0.0")[0] != same[0]
    for key in ("model.block_options.awkward.rank=4", "optimizer.name=muon"):
        with pytest.raises(SpecError, match=f"^{key.partition('=')[0].removesuffix('.rank')}: a run keeps"):
            branch("refused", key)


@torch.no_grad()
def test_an_export_loads_generates_and_trains_on(tmp_path, text, alone):
    exported = export(RunFolder(alone), locate(tmp_path / "model"))
    assert exported.format == "tiercel"
    assert "model.block_pattern must have no installed block, and has awkward, min_gru" in exported.summary()
    model, tokens = load(tmp_path / "model"), torch.arange(20)
    assert_close(model.state_dict(), load(alone).state_dict(), atol=0, rtol=0)
    assert_close(model(tokens[None]), load(alone)(tokens[None]), atol=0, rtol=0)
    decoder = Decoder(model)
    logits = [decoder.feed(*part.tolist()) for part in tokens.split([7, 1, 1, 11])]
    assert_close(torch.stack(logits), model(tokens[None])[0, [6, 7, 8, 19]], atol=1e-4, rtol=0)
    with torch.enable_grad():
        (first,) = run_job(tmp_path / "on", text, f"model={{init_from: {tmp_path / 'model'}}}", "train.max_steps=1")
    assert first["loss"] < curve(alone)[0]["loss"] - 0.1


def test_the_plan_counts_them(text, alone):
    plan = make_plan(validate_spec(document(text, *ODD)), None)
    assert plan.parameters == sum(weight.numel() for weight in weights(alone).values())
    built_in = make_plan(
        validate_spec(document(text, *ODD, "model.block_pattern=[awkward, attention, attention]")), None
    )
    assert 0.9 < plan.flops / built_in.flops < 1.1
    assert not [warning for warning in plan.warnings if "guess" in warning]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.block_pattern=[mamba]", "block_pattern: no block named mamba .* recurrent, attention, .*min_gru"),
        ("optimizer.name=lion", "optimizer.name: no optimizer named lion .* adamw, muon, .*novograd"),
        ("model.block_pattern=[missing]", "block missing of odd-kinds 2.0 cannot be loaded .*no_such_module"),
        ("model.block_pattern=[crashes]", "block crashes of odd-kinds 2.0 ended its process with status -6"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in (
                ("model.block_pattern=[no_module]", "no subclass of torch's Module"),
                (
                    "optimizer={name: novograd, options: {beta: 1}}",
                    "optimizer.options: the optimizer novograd .*'beta'",
                ),
            )
        ),
        ("optimizer={name: novograd, eps: 0.1}", "optimizer.eps: is AdamW's"),
        ("model.block_options={min_gru: {expansion: 2}}", "block_options.min_gru: block_pattern has no such block"),
        ("model.block_options={attention: {heads: 2}}", "block_options.attention: this block has no options"),
        ("optimizer.options={momentum: 0.9}", "optimizer.options: adamw has none"),
        ("optimizer={name: muon, options: {momentun: 0.9}}", "options.momentun: unknown key; did you mean momentum"),
        ("optimizer={name: muon, options: {momentum: .nan}}", "use finite numbers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(text, key, message):
    with pytest.raises(SpecError, match=message):
        validate_spec(document(text, key))


def test_the_public_spec_refuses_a_name_and_two_packages_with_one(text, site, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no block named recurent"):
        JobSpec(**document(text, "model.block_pattern=[recurent]"))
    metadata = shutil.copytree(site / "odd_kinds-2.0.dist-info", tmp_path / "twin-2.0.dist-info") / "METADATA"
    metadata.write_text(metadata.read_text().replace("odd-kinds", "twin"))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"odd-kinds 2\.0 and twin 2\.0 each have the block awkward"):
        JobSpec(**document(text, *ODD))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.block_pattern=[too_short]", r"it gave \[2, 31, 32\].*in the block too_short of odd-kinds 2.0"),
        pytest.param(
            "optimizer.name=needs_a_closure", "closure.*in the optimizer needs_a_closure", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_fault_in_training_names_the_plug_in(tmp_path, text, key, message):
    assert "is a guess" in " ".join(make_plan(validate_spec(document(text, key)), None).warnings)
    with pytest.raises(RunFailed, match=message):
        run_job(tmp_path, text, key)


def test_a_run_whose_plug_in_has_gone_can_be_read_but_not_loaded(alone, site, monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder != str(site)])
    assert RunFolder(alone).read_manifest().spec.optimizer.name == "hoarder"
    with pytest.raises(InputError, match="no block named awkward is installed"):
        load(alone)


def test_the_manuals_page_is_the_example():
    page = (ROOT / "docs" / "extending.md").read_text()
    files = "\n".join(file.read_text() for file in (ROOT / "examples" / "plugin").iterdir() if file.is_file())
    quoted = re.findall(r"```(?:python|toml|yaml)\n(.*?)```", page, re.DOTALL)
    assert (len(quoted), [block for block in quoted if block not in files]) == (4, [])


@pytest.mark.ray
@pytest.mark.thorough
def test_the_example_is_posted_killed_branched_and_resumed_on_another_layout(tmp_path, text, site, gate):
    example = read_document(ROOT / "examples" / "plugin" / "job.yaml")
    keys = (f"{section}={example[section]}" for section in ("model", "optimizer"))
    spec = document(text, *keys, "train={max_steps: 40, checkpoint_every: 5, val_samples: 2}", "workers.cpus=0.5")
    (tmp_path / "calm.json").write_text(JobSpec(**spec).model_dump_json())
    env = {"PYTHONPATH": str(site)}
    assert not tiercel("train", tmp_path / "calm.json", "--no-ray", "--run-dir", tmp_path / "calm", env=env).returncode
    calm = curve(tmp_path / "calm")

    with RunningService(tmp_path / "home", text, env=gate.env(site)) as service:
        client = service.client
        gate.slow_down()
        with pytest.raises(ValueError, match="block crashes of odd-kinds"):
            client.submit(document(text, "model.block_pattern=[crashes]"))
        broken, job = client.submit(document(text, "model.block_pattern=[too_short]")), client.submit(spec)
        assert client.plan(spec)["parameters"] == sum(weight.numel() for weight in weights(tmp_path / "calm").values())
        service.wait_until(job, lambda job: job["step"] >= 7)
        worker(service.home / "runs" / job["id"], 0).kill()
        service.wait_until(job, lambda job: job["attempt"] == 2 and job["state"] == "running" and job["step"] >= 12)
        client.pause(job["id"])
        service.wait_until(job, lambda job: job["state"] == "paused")
        gate.open()
        branch = client.branch(job["id"], overrides={"workers.count": 2, "parallel.pipeline": 2})
        client.resume(job["id"], {"workers.count": 2, "parallel.tensor": 2})
        for each in (job, branch):
            service.wait_until(each, lambda job: job["state"] == "succeeded")
            records = list(client.metrics(each["id"]))
            assert (records[0]["workers"], records[-1]["workers"]) == (1, 2)
            assert_same_run(records, calm, 1e-4)
        assert "in the block too_short" in client.job(broken["id"])["reason"]
        assert not [each for each in psutil.Process(service.process.pid).memory_maps() if "libtorch" in each.path]
