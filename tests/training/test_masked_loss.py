"""A masked loss is the mean over the global batch's counted tokens, however the batch is cut."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from tests.records import jsonl, source, sums
from tests.support import ROOT, column, run_job, tiercel_here, weights
from tests.training import masked_trainer
from tiercel import load

pytestmark = pytest.mark.slow

# Step 1 leaves weights to start from. With so large an eps, step 2 is plain gradient descent at a rate of 1.
DESCENT = "optimizer={lr: 1e6, eps: 1e6, betas: [0, 0], weight_decay: 0, clip_grad: null, decay: constant}"
EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 16, aux_loss_coeff: 0}"
KEYS = ("train={max_steps: 2, checkpoint_every: 1, val_samples: 2}", DESCENT, EXPERTS)
LAYOUTS = {
    "one micro-batch": (6, ""),
    "micro-batches of 1": (1, ""),
    "DP2 with a filler": (2, "workers.count=2"),
    "TP2 PP2": (3, "workers.count=4 parallel.tensor=2 parallel.pipeline=2"),
    "EP2": (1, "workers.count=2 parallel.expert=2"),
}


def one_by_one(model, texts):
    """Each is its tokens, and the first that counts. Gives the mean loss, whose gradient it leaves, and the count."""
    losses = [
        cross_entropy(model(torch.tensor([ids[:-1]]))[0], torch.tensor(ids[1:]), reduction="none")[first - 1 :]
        for ids, first in texts
    ]
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), sum(map(len, losses))


@pytest.mark.parametrize(
    "layout", [pytest.param(each, marks=[pytest.mark.thorough] * (each in ("EP2", "TP2 PP2"))) for each in LAYOUTS]
)
def test_a_step_equals_the_records_one_by_one(tmp_path, layout):
    file, (micro, parallel) = jsonl(tmp_path / "a.jsonl", pairs := sums(200)), LAYOUTS[layout]
    (text := tmp_path / "b.txt").write_text("Plain text counts throughout. " * 20)
    sources = f"data.sources=[{{path: {file}, kind: completion, weight: 2}}, {{path: {text}, weight: 1}}]"
    batch = f"batch={{seq_length: 32, micro_batch_size: {micro}, global_batch_size: 6}}"
    keys = (sources, batch, *KEYS, *parallel.split())
    run_job(run := tmp_path / "run", file, *keys, stop_at=1)
    model = load(run)
    record = run_job(run, file, *keys)[1]

    shown, texts = json.loads(tiercel_here("data", "show", run, "--step", 2, "--json").stdout), []
    for sample in shown["samples"]:
        own = [pairs[number] for number in sample["records"] or ()]
        texts += [([*"".join(p.values()).encode(), 256], len(p["prompt"])) for p in own] or [(sample["tokens"], 1)]
    loss, tokens = one_by_one(model, texts)
    assert (record["loss"], record["loss_tokens"]) == (pytest.approx(loss, rel=1e-5), tokens)
    assert record["data_hash"] == shown["data_hash"]
    after = weights(run)
    for name, before in model.named_parameters():
        gradient = torch.zeros_like(before) if before.grad is None else before.grad
        assert_close(before - after[name], gradient, atol=1e-6, rtol=1e-4, msg=lambda text, n=name: f"{n}: {text}")


@pytest.mark.thorough
def test_a_rank_with_no_token_that_counts_does_no_harm(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    subprocess.run([*command, "--master-port=29617", masked_trainer.__file__, tmp_path], env=env, check=True)
    model = masked_trainer.module()
    model(masked_trainer.TOKENS)
    texts = zip(masked_trainer.TOKENS.tolist(), masked_trainer.FIRST_COUNTED, strict=True)
    loss, _ = one_by_one(model, texts)
    assert float((tmp_path / "loss").read_text()) == pytest.approx(loss, rel=1e-5)
    after = weights(tmp_path / "after")
    for name, before in model.griffin.named_parameters():
        assert_close(before - after[name], before.grad, atol=1e-6, rtol=1e-4)


def test_text_counts_every_token_and_a_tuning_phase_resumes_bit_for_bit(tmp_path, text):
    file = jsonl(tmp_path / "a.jsonl", sums(200))
    phases = (
        f"phases=[{{until_step: 4}}, {{{source(file, 'completion').replace('data.sources=', 'data: {sources: ')}}}}}]"
    )
    straight = run_job(tmp_path / "straight", text, phases)
    assert column(straight, "loss_tokens")[:4] == [4 * 32] * 4
    assert all(0 < each["loss_tokens"] < each["global_batch_size"] * 32 for each in straight[4:])
    run_job(tmp_path / "resumed", text, phases, stop_at=7)
    resumed = run_job(tmp_path / "resumed", text, phases)
    for key in ("loss", "loss_tokens", "grad_norm", "data_hash", "val_loss_by_source"):
        assert column(resumed, key) == column(straight, key)


@pytest.mark.slow
def test_padding_counts_in_no_experts_load(tmp_path):
    """A longer sample holds the same lone record, and then more padding."""
    trained, record = jsonl(tmp_path / "a.jsonl", sums(50)), jsonl(tmp_path / "b.jsonl", sums(60)[-1:])
    keys = (source(trained, "completion"), source(record, "completion", "validation"), "data.validation_fraction=null")
    keys += ("moe={num_experts: 8, ffn_hidden_size: 8}", "optimizer.lr=1e-30", "train.max_steps=1")
    short, long = (run_job(tmp_path / str(n), trained, *keys, f"batch.seq_length={n}")[0] for n in (24, 200))
    assert short["moe_expert_load"] == long["moe_expert_load"]
