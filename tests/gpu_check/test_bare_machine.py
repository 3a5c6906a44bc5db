"""A borrowed machine has only what gpu_check/wheels.py assumes or gathers."""

import ast
import os
import re
import subprocess
import sys
from importlib.metadata import distributions, packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpu_check import wheels
from tests.support import ROOT

# Imported only by what the check does not run: Ray, buckets, Parquet sources, GGUF, NeMo's files, trackers, and FP8
# where the engine is installed.
OPTIONAL = {
    "backports",
    "gguf",
    "ray",
    "obstore",
    "boto3",
    "botocore",
    "pyarrow",
    "omegaconf",
    "mlflow",
    "wandb",
    "transformer_engine",
}
OURS = {"tiercel", "gpu_check", "benchmarks"}
# Some of transformers' releases need these and others do not, so the machine may lack them.
NOT_TO_RELY_ON = {"typer"}


def needs_of(distribution):
    unused = f"{sys.prefix}/engine-source"  # where `make` puts the packages that only GPUs import
    installed = next(iter(distributions(name=distribution, path=[*sys.path, unused])))
    found = map(Requirement, installed.requires or ())
    return {canonicalize_name(need.name) for need in found if not need.marker or need.marker.evaluate({"extra": ""})}


def on_the_machine():
    """Only direct requirements count as there."""
    return {*wheels.GATHERED, *wheels.ASSUMED}.union(*map(needs_of, wheels.ASSUMED)) - NOT_TO_RELY_ON


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_all_that_the_workers_import_is_gathered_or_assumed():
    there = on_the_machine()
    importable = {name for name, homes in packages_distributions().items() if there & {*map(canonicalize_name, homes)}}
    importable |= {"fla"} if "fla-core" in there else set()  # which is not installed here
    allowed = importable | OPTIONAL | OURS | sys.stdlib_module_names
    files = [*(ROOT / "workers").rglob("*.py"), *(ROOT / "gpu_check").glob("*.py")]
    lacking = {name: file.name for file in files for name in imported_by(file) if name not in allowed}
    assert not lacking, "add them to GATHERED in gpu_check/wheels.py"


def test_the_gathered_wheels_are_pinned_and_need_nothing_else():
    assert set().union(*map(needs_of, wheels.GATHERED)) <= on_the_machine()
    assert sorted(canonicalize_name(Requirement(pin).name) for pin in wheels.pins()) == sorted(wheels.GATHERED)


def test_the_wheels_are_those_of_the_borrowed_machines_python_whichever_runs_this():
    assert "megatron-core==0.21.0" in wheels.pins()


@pytest.mark.parametrize(
    ("python", "assumed", "cure"),
    [
        ("2.7", (), "PYTHON="),
        (None, ("no_such_package",), "lacks no_such_package"),
        (None, (), "run `make gpu-wheels`"),
    ],
)
def test_a_machine_that_will_not_do_is_refused(tmp_path, monkeypatch, python, assumed, cure):
    monkeypatch.setattr(wheels, "distributions", lambda name: [])
    monkeypatch.setattr(wheels, "PYTHON", python or f"3.{sys.version_info.minor}")
    monkeypatch.setattr(wheels, "ASSUMED", assumed)
    monkeypatch.setattr(wheels, "FOLDER", tmp_path)
    with pytest.raises(SystemExit, match=cure):
        wheels.make_importable()


@pytest.mark.slow
def test_the_gpu_tests_collect_without_ray_the_server_or_the_developers_tools(tmp_path):
    blocked = ["ray", "fastapi", "starlette", "uvicorn", "sqlalchemy", "alembic", "httpx", "psycopg", "plotly", "typer"]
    blocked += ["prometheus_client", "hypothesis", "schemathesis", "playwright", "pyarrow", "tiercel_service"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({blocked}))")
    (tmp_path / "imports_the_check.py").write_text("import gpu_check.correctness, gpu_check.speed")
    env = {**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q", "-p", "imports_the_check"]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    marked = [file for file in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b", file.read_text())]
    assert set(re.findall(r"^(\S+)::", run.stdout, re.MULTILINE)) == {str(file.relative_to(ROOT)) for file in marked}
