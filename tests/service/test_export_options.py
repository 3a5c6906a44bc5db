"""The options of an export, on the command line and over HTTP, and a job's id in place of a model."""

import io
import json
import tarfile
from inspect import signature
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from safetensors.torch import load

from tests.service.helpers import as_user, submit
from tests.service.running import RunningService
from tests.support import document, run_job, tiercel_here
from tiercel.errors import InputError
from tiercel.resolving.targets import Format
from tiercel_service import Client
from tiercel_service.api.export import ExportOptions
from tiercel_service.cli import models

BRIEF = "train={max_steps: 2, checkpoint_every: 1, val_samples: 2}"
HYBRID = "model={preset: hybrid-100m, num_layers: 4, hidden_size: 32, num_attention_heads: 2}"


@pytest.fixture(scope="module")
def served(tmp_path_factory, text):
    """A service with a job that has trained. Nothing listens at its Ray's address."""
    home = tmp_path_factory.mktemp("home")
    with RunningService(home, text, env={"TIERCEL_RAY_ADDRESS": "127.0.0.1:1"}) as running:

        def trained(*keys):
            job = running.client.submit(document(text, BRIEF))["id"]
            running.client.cancel(job)
            run_job(home / "runs" / job, text, BRIEF, *keys)
            return job

        yield SimpleNamespace(service=running, job=trained(), trained=trained)


def files_in(tar):
    with tarfile.open(fileobj=io.BytesIO(tar.read_bytes())) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


def test_the_route_and_the_client_have_the_commands_options():
    options = {"format" if name == "form" else name for name in signature(models.export).parameters}
    options -= {"run_dir", "out"}
    assert options == ExportOptions.model_fields.keys()
    of_client = signature(Client.export).parameters
    assert options - of_client.keys() == {"modelling_file"}
    assert Format == models._Format == get_args(of_client["format"].annotation)[0]


def test_two_formats_are_refused(tmp_path):
    with pytest.raises(InputError, match="--modelling-file and --format gguf"):
        tiercel_here("export", tmp_path, tmp_path / "out", "--modelling-file", "--format", "gguf")


@pytest.mark.slow
@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_a_download_names_no_tokenizer_that_its_caller_may_not_read(api, service, text, tokenizer):
    job = submit(api).json()["id"]
    run_job(service.settings.run_dir(job), text, BRIEF)
    route, (_, viewer) = f"/jobs/{job}/export", as_user(api, "v", "viewer")
    assert api.get(route, params={"tokenizer": "bytes"}, **viewer).status_code == 403
    (problem,) = api.get(route, params={"tokenizer": str(tokenizer)}).json()["detail"]
    assert (problem["loc"], "outside the data roots" in problem["msg"]) == (["query", "tokenizer"], True)
    assert api.get(route, params={"format": "onnx"}).status_code == 422


@pytest.mark.slow
@pytest.mark.thorough
def test_a_download_follows_its_options(served, tmp_path):
    client, job = served.service.client, served.job
    options = {"format": "recurrent_gemma", "dtype": "bfloat16", "check": True, "tokenizer": "bytes"}
    client.export(job, tar := tmp_path / "model.tar", step=1, **options)
    files = files_in(tar)
    assert json.loads(files[f"{job}-step-1/config.json"])["model_type"] == "recurrent_gemma"
    assert {tensor.dtype for tensor in load(files[f"{job}-step-1/model.safetensors"]).values()} == {torch.bfloat16}
    with pytest.raises(Client.Error, match="qwen3_5") as refusal:
        client.export(job, tar, format="qwen3_5")
    assert refusal.value.status == 409


@pytest.mark.slow
@pytest.mark.thorough
def test_a_gguf_download_holds_one_file(served, tmp_path, tokenizer):
    job = served.trained(HYBRID, f"data.tokenizer={tokenizer}")
    served.service.client.export(job, tar := tmp_path / "model.tar", format="gguf")
    ((name, content),) = files_in(tar).items()
    assert (name, content[:4]) == (f"{job}-step-2/{job}-step-2.gguf", b"GGUF")


@pytest.mark.slow
@pytest.mark.thorough
def test_every_command_that_takes_a_model_takes_a_jobs_id(served, tmp_path, use_env):
    use_env({"TIERCEL_URL": served.service.url, "TIERCEL_TOKEN": served.service.token})
    folder = served.service.home / "runs" / served.job
    for command, *options in (("evaluate", "--json"), ("generate", "--max-tokens", 4, "--step", 1)):
        assert tiercel_here(command, served.job, *options).stdout == tiercel_here(command, folder, *options).stdout
    said = tiercel_here("export", served.job, out := tmp_path / "out", "--modelling-file", "--no-check").stdout
    assert ("exported step 2" in said, (out / "modeling_griffin.py").exists()) == (True, True)
