"""The installed stack loads, and a Transformer Engine that does not harms only the jobs that need it."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import column, curve, events, spec_file, tiercel

ON_A_GPU = ("workers.accelerator=gpu", "train={max_steps: 1, val_every: 0, compile: false}", "model.hidden_size=64")
MISSING_SYMBOL = "libtransformer_engine.so: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal"


def test_the_stack_loads_with_no_driver_at_all():
    """The null driver defines cuBLAS's symbols too, and so could hide one that is missing."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    script = "import torch, transformer_engine.pytorch, megatron.core; assert not torch.cuda.is_available()"
    subprocess.run([sys.executable, "-c", script], env=env, check=True)


@pytest.fixture
def broken_engine(tmp_path):
    """Gives variables under which importing the Engine raises what it raises beside too old a cuBLAS."""
    (package := tmp_path / "broken" / "transformer_engine").mkdir(parents=True)
    (package / "__init__.py").write_text(f"raise OSError({MISSING_SYMBOL!r})")
    return {"PYTHONPATH": f"{package.parent}:{os.environ['PYTHONPATH']}"}


def train(tmp_path, text, *overrides, env=None):
    return tiercel("train", spec_file(tmp_path, text, *overrides), "--run-dir", tmp_path / "run", "--no-ray", env=env)


def test_auto_goes_through_torch_beside_a_broken_engine(tmp_path, text, broken_engine):
    done = train(tmp_path, text, *ON_A_GPU, "precision.fp8=hybrid", env=broken_engine)
    assert done.returncode == 0, done.stderr
    assert events(tmp_path / "run", "start")[0]["precision"].endswith("through torch")


@pytest.mark.parametrize("key", ["fp8_backend: transformer_engine", "fp8_recipe: blockwise"])
def test_a_job_that_needs_a_broken_engine_is_told_why(tmp_path, text, broken_engine, key):
    done = train(tmp_path, text, *ON_A_GPU, f"precision={{fp8: hybrid, {key}}}", env=broken_engine)
    assert (done.returncode != 0, MISSING_SYMBOL in done.stderr, "Traceback" in done.stderr) == (True, True, False)


def test_a_users_own_program_survives_a_broken_engine(broken_engine):
    script = "import tiercel; tiercel.MegatronStrategy; import transformer_engine"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | broken_engine, capture_output=True, text=True
    )
    assert "ModuleNotFoundError: import of transformer_engine halted" in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.thorough
def test_the_doctor_names_a_broken_engine(broken_engine):
    script = "import json; from tiercel.doctor.checkup import run_checks; print(json.dumps(next(run_checks())))"
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | broken_engine))
    assert (found[0], found[3], MISSING_SYMBOL in found[4]) == ("Transformer Engine loads", False, True)


def test_cpu_workers_are_forked_on_a_machine_with_gpus(tmp_path, text):
    done = train(tmp_path, text, "workers.count=2", "train={max_steps: 1, val_every: 0}", "model.num_layers=1")
    assert done.returncode == 0, done.stderr
    assert column(curve(tmp_path / "run"), "loss") == [pytest.approx(5.6, abs=1)]  # about ln(257)
