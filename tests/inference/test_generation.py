"""Sampling and evaluation against the full forward pass."""

import json
import math
from itertools import islice

import pytest
import torch
from torch.testing import assert_close

from tests.support import FIXTURES, TINY_MODEL, tiercel_here
from tiercel import MegatronGriffinModel, load
from tiercel.errors import InputError
from tiercel.inference.generation import Decoder, generate

TINY = FIXTURES / "griffin-tiny"


@pytest.mark.parametrize(
    ("keys", "moe"),
    [
        ({}, None),
        ({"block_pattern": ["global_attention", "recurrent", "attention"], "window_size": 0}, None),
        ({"num_query_groups": 2, "position_embedding_type": "none"}, {"num_experts": 4, "capacity_factor": 1}),
    ],
)
@torch.no_grad()
def test_cached_logits_are_the_full_forward_pass_far_past_the_window(keys, moe):
    torch.manual_seed(0)
    model, tokens = (
        MegatronGriffinModel({**TINY_MODEL, "vocab_size": 50, **keys}, moe=moe).eval(),
        torch.randint(50, (90,)),
    )
    model.configure_model()
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 10
    decoder = Decoder(model.griffin)
    parts = tokens.split([1, 1, 1, 1, 2, 3, 20, *[1] * 30, 31])
    logits, ends = [decoder.feed(*part.tolist()) for part in parts], torch.tensor(list(map(len, parts))).cumsum(0)
    assert_close(torch.stack(logits), model(tokens[None])[0, ends - 1], atol=1e-4, rtol=0)


def test_sampling_follows_its_seed_and_settings():
    model = load(TINY)

    def sample(**settings):
        settings = {"vocabulary": 264, "temperature": 3.0, "top_k": None, "seed": 0, **settings}
        return list(islice(generate(model, [1, 2, 3], **settings), 20))

    greedy = sample(temperature=0)
    assert model(torch.tensor([[1, 2, 3, *greedy]]))[0, 2:-1].argmax(1).tolist() == greedy == sample(top_k=1)
    assert greedy != sample() == sample() != sample(seed=1)
    assert max(sample(vocabulary=5)) < 5


@pytest.mark.slow
def test_generate_prints_the_prompt_and_goes_on():
    with pytest.raises(InputError, match="--tokenizer"):
        tiercel_here("generate", TINY)
    run = tiercel_here(
        "generate", TINY, "--tokenizer", "bytes", "--prompt", "Once", "--max-tokens", 5, "--temperature", 5
    )
    assert (run.stdout[:4], len(run.stdout) > 5, run.stderr) == ("Once", True, "")


@pytest.mark.slow
def test_evaluate_predicts_every_token_but_the_first(tmp_path):
    (tmp_path / "notes.jsonl").write_text(json.dumps({"body": (text := "A tiercel is a male falcon. " * 3)}))
    options = ("--tokenizer", "bytes", "--text-key", "body", "--seq-length", 50, "--json")
    (found,) = json.loads(tiercel_here("evaluate", TINY, tmp_path / "notes.jsonl", *options).stdout)
    tokens, model = torch.tensor([*text.encode(), 256]), load(TINY)
    logits = torch.cat([model(part[None])[0] for part in tokens[:-1].split(50)])
    loss = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
    assert (found["tokens"], found["loss"], found["perplexity"]) == pytest.approx((84, loss, math.exp(loss)), rel=1e-5)
