"""An export of every preset's shape in `transformers serve`, PEFT and TRL, and back through `init_from`."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from torch.testing import assert_close

from tests.inference.test_modelling_file import environment_without_tiercel, without_tiercel
from tests.records import chat, for_chats
from tests.support import assert_all_end, require, run_job, tiercel_here, wait_for
from tiercel import load

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

SMALL = "num_layers: 4, hidden_size: 32, num_attention_heads: 2, window_size: 8"
GRIFFIN = f"model={{preset: griffin-100m, recurrent_width: 48, {SMALL}}}"
HYBRID = f"model={{preset: hybrid-100m, {SMALL}}}"
OURS = "tiercel_griffin"
# Each with the model type that it is exported as.
SHAPES = {
    "griffin": (OURS, GRIFFIN),
    "hawk": (OURS, f"model={{preset: hawk-100m, recurrent_width: 48, {SMALL}}}"),
    "recurrentgemma": (
        OURS,
        f"model={{preset: recurrentgemma-2b, recurrent_width: 32, num_gate_blocks: 2, {SMALL}}}",
        "model.logits_soft_cap=3",  # which a tiny model's logits reach
    ),
    "griffin-moe": (OURS, GRIFFIN, "moe={num_experts: 4, load_balancing: bias}"),
    "mixed": (OURS, HYBRID, "model.block_pattern=[gated_delta, recurrent, attention]"),
    "hybrid": ("qwen3_5_text", HYBRID),
    "hybrid-moe": (
        "qwen3_5_moe_text",
        HYBRID,
        "moe={num_experts: 4, shared_expert_size: 16, shared_expert_gate: true}",
    ),
}
TOKENS = torch.randint(1, 256, (2, 80), generator=torch.Generator().manual_seed(0))
STANDING_STILL = ("optimizer.lr=1e-30", "train={max_steps: 1, val_every: 0}")
QUESTION = "7 times 6 is"


@pytest.fixture(scope="module")
def tuned(request, tmp_path_factory, text, tokenizer):
    """The folder with the selected tests' exports, and what one process has made of them with PEFT and TRL."""
    for package in ("peft", "trl", "openai"):
        require(find_spec(package), f"{package} is not installed; `make test-thorough` does that")
    home = tmp_path_factory.mktemp("tools")
    selected = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    chatty = for_chats(tokenizer, home / "tokenizer")
    for name in selected:
        keys = (f"data.tokenizer={chatty}", "train={max_steps: 8, val_every: 0}", *SHAPES[name][1:])
        run_job(home / f"{name}.run", text, *keys)
        tiercel_here("export", home / f"{name}.run", home / name)
        torch.save(TOKENS, home / f"{name}.in")
    without_tiercel(home, Path(__file__).with_name("in_trl.py"), *(home / name for name in selected))
    return home


@pytest.fixture(scope="module")
def server(tuned):
    """A `transformers serve`, which loads whichever folder a request names."""
    options = "serve --host 127.0.0.1 --port 0 --device cpu --trust-remote-code --model-timeout 5"
    command = [sys.executable, "-S", "-m", "transformers.cli.transformers", *options.split()]
    with (log := tuned / "serve.log").open("w") as output:
        process = psutil.Popen(
            command, env=environment_without_tiercel(tuned), cwd=tuned, stdout=output, stderr=subprocess.STDOUT
        )

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"running on (\S+)", log.read_text())

    try:
        with httpx.Client(base_url=wait_for(address, "transformers serve")[1], timeout=180, trust_env=False) as client:
            yield client
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            assert_all_end(family)


@pytest.mark.parametrize("name", SHAPES)
def test_lora_sft_and_dpo_learn_and_their_results_come_back_through_init_from(tuned, text, tmp_path, name):
    assert json.loads((tuned / name / "config.json").read_text())["model_type"] == SHAPES[name][0]
    before = load(tuned / name)(TOKENS)
    for stage in ("lora", "sft", "dpo"):
        theirs = torch.load(tuned / f"{name}.{stage}.out")
        first, *_, last = theirs["losses"]
        assert last < first, stage
        if stage != "dpo":  # TRL pads its batch, and applies the LM head itself
            assert first == pytest.approx(theirs["chat_loss"], abs=1e-3), stage
        assert not torch.allclose(theirs["logits"], before, atol=1e-3), stage
        assert not (tuned / f"{name}.{stage}" / "tiercel.json").exists()
        assert_close(before := load(tuned / f"{name}.{stage}")(TOKENS), theirs["logits"], atol=1e-4, rtol=0)
    run_job(tmp_path / "run", text, f"model={{init_from: {tuned / name}.dpo}}", *STANDING_STILL)
    again = load(tmp_path / "run")
    for router, earlier in zip(again.routers().values(), load(tuned / f"{name}.dpo").routers().values(), strict=True):
        router.bias = earlier.bias  # a step moves it, whatever the learning rate
    assert_close(again(TOKENS), theirs["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "stage"), [*((name, "") for name in SHAPES), ("mixed", ".dpo")])
def test_transformers_serve_answers_as_tiercel_does(tuned, server, name, stage):
    folder = tuned / f"{name}{stage}"
    greedy = {"model": str(folder), "temperature": 0, "max_tokens": 6}

    def ours(*options):
        return tiercel_here("generate", folder, "--prompt", QUESTION, "--temperature", 0, "--max-tokens", 6, *options)

    completion = server.post("/v1/completions", json={**greedy, "prompt": QUESTION})
    assert completion.is_success, completion.text
    assert f"{QUESTION}{completion.json()['choices'][0]['text']}\n" == ours().stdout
    reply = server.post("/v1/chat/completions", json=greedy | chat(QUESTION))
    assert reply.is_success, reply.text
    assert reply.json()["choices"][0]["message"]["content"].strip() == ours("--chat").stdout.strip()
