from collections import defaultdict
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import tiercel
from tests.model.plain_griffin import plain_logits
from tests.support import FIXTURES, TINY_MODEL
from tiercel.kernels.checks import packed_positions
from tiercel.model.initialization import initialize
from tiercel.model.loading import whole_griffin
from tiercel.model.parameters import traits_of
from tiercel.model.weights import tensor_name
from tiercel.spec.costs import count_parameters
from tiercel.spec.model import ModelSpec
from tiercel.training.loss import CrossEntropyLoss

WITHIN = {"atol": 1e-4, "rtol": 0}
DELTA_SIZES = {"num_key_heads": 2, "num_value_heads": 6, "key_head_size": 40, "value_head_size": 5}


def griffin(seed=0, **keys):
    model = whole_griffin(ModelSpec(**{**TINY_MODEL, "vocab_size": 50, **keys}))
    initialize(model, seed)
    return model


def batch(time=45):
    torch.manual_seed(0)
    tokens, labels = torch.randint(50, (2, 2, time))
    return tokens, packed_positions(time, 2, torch.default_generator, document=15).T, labels


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", ["logits", "per token", "summed"])
def test_logits_loss_and_every_gradient_match_deepminds(device, path):
    model = tiercel.load(FIXTURES / "griffin-tiny").to(device)
    expected = load_file(FIXTURES / "griffin-tiny" / "expected.safetensors", device)
    tokens, positions, labels = expected["tokens"], expected["positions"], expected["labels"]
    assert_close(model(tokens), expected["logits_unpacked"], **WITHIN)
    logits = model(tokens, positions)
    assert_close(logits, expected["logits"], **WITHIN)

    if path == "logits":
        loss = cross_entropy(logits.flatten(0, 1), labels.flatten())
    elif path == "summed":
        loss = CrossEntropyLoss(model)(model(tokens, positions, return_hidden=True), labels).sum / labels.numel()
    else:
        loss = model(tokens, positions, labels=labels).mean()
    assert_close(loss, expected["loss"], **WITHIN)
    got = {f"grad.{tensor_name(n, model.blueprint.model)}": g.flatten() for n, g in gradients(model, loss).items()}
    assert_close(got, {name: g.flatten() for name, g in expected.items() if name.startswith("grad.")}, **WITHIN)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"block_pattern": ["recurrent"]},
        {"block_pattern": ["attention", "recurrent"], "num_query_groups": 2},
        {"block_pattern": ["global_attention", "attention"], "num_query_groups": 2, "block_options": {}},
        {"ffn_hidden_size": 20, "recurrent_width": 24, "num_gate_blocks": 3},
        {"window_size": 0},
        {"window_size": 500},
        {"position_embedding_type": "none"},
        {"rotary_percentage": 1.0, "rotary_base": 50},
        {"logits_soft_cap": 2.0},
        {"logits_soft_cap": 0},
        {"logits_soft_cap": None, "scale_embeddings": False},
        {"gated_linear_unit": False},
        {"layernorm_zero_centered_gamma": False},
        {"activations_checkpoint_recurrent": True},
        {"recompute_granularity": "full"},
        {"qk_norm": True, "kv_channels": 12},
        {"attention_gate": True, "tie_embeddings": False},
        {"activation": "silu", "linear_bias": False},
        {"activation": "silu", "gated_linear_unit": False},
        {"preset": "hybrid-100m", "num_layers": 4, "activations_checkpoint_recurrent": True},
        {"block_pattern": ["gated_delta", "recurrent"], "block_options": {"gated_delta": DELTA_SIZES}},
    ],
    ids=str,
)
def test_every_model_key_does_what_the_formulas_say(keys):
    model, (tokens, positions, labels) = griffin(**keys), batch()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10  # biases and norms start at values that hide mistakes
    spec = model.blueprint.model
    expected = plain_logits(spec, dict(model.named_parameters()), tokens, positions)
    assert_close(model(tokens, positions), expected, **WITHIN)
    losses = model(tokens, positions, labels=labels)
    expected_losses = cross_entropy(expected.transpose(1, 2), labels, reduction="none")
    assert_close(losses, expected_losses, **WITHIN)
    assert_close(gradients(model, losses.mean()), gradients(model, expected_losses.mean()), **WITHIN)
    assert sum(parameter.numel() for parameter in model.parameters()) == count_parameters(spec)


def test_the_z_loss_is_in_the_gradient_and_not_in_the_loss():
    model, (tokens, positions, labels) = griffin(z_loss_coeff=0.05, logits_soft_cap=3.0), batch()
    labels[:, ::3] = -1
    loss = CrossEntropyLoss(model)(model(tokens, positions, return_hidden=True), labels).sum
    logits = model(tokens, positions)[labels >= 0]
    plain = cross_entropy(logits, labels[labels >= 0], reduction="sum")
    assert_close(loss, plain)
    assert_close(gradients(model, loss), gradients(model, plain + 0.05 * logits.logsumexp(1).square().sum()), **WITHIN)


@pytest.mark.parametrize(
    ("size", "groups", "millions"), [("100m", 1, 96), ("400m", 2, 385), ("1.3b", 4, 1375), ("7b", 8, 7333)]
)
def test_a_hybrid_presets_layers_have_about_its_size(size, groups, millions):
    spec = ModelSpec(preset=f"hybrid-{size}", vocab_size=1)
    assert (spec.num_query_groups, spec.head_size, spec.kind_at(0).sizes.key_head_size) == (groups, 128, 128)
    assert count_parameters(spec) / 1e6 == pytest.approx(millions, rel=0.01)


@pytest.mark.parametrize("keys", [{}, {"preset": "hybrid-100m", "num_layers": 4}], ids=str)
def test_generation_with_a_state_gives_the_whole_texts_logits(keys):
    model, (tokens, positions, _) = griffin(**keys).eval(), batch(90)
    expected, cache = model(tokens, positions), defaultdict(dict)
    for start, stop in pairwise([0, 70, 71, 72, 75, 90]):
        found = model.next_logits(tokens[:, start:stop], positions[:, start:stop], cache)
        assert_close(found, expected[:, stop - 1], **WITHIN)


@pytest.mark.parametrize("keys", [{}, {"preset": "hybrid-100m", "num_layers": 4}], ids=str)
def test_a_packed_document_gets_the_logits_that_it_gets_alone(keys):
    model, tokens = griffin(**keys), batch()[0]
    packed = model(tokens, torch.cat([torch.arange(20), torch.arange(25)]))
    assert_close(packed, torch.cat([model(tokens[:, :20]), model(tokens[:, 20:])], dim=1), **WITHIN)


def test_recomputation_keeps_less_and_changes_nothing():
    tokens, positions, labels = batch()

    def run(**keys):
        model, kept = griffin(**keys), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = CrossEntropyLoss(model)(model(tokens, positions, return_hidden=True), labels).sum
        return sum(kept), gradients(model, loss)

    plain, recurrent, full = run(), run(activations_checkpoint_recurrent=True), run(recompute_granularity="full")
    assert full[0] < plain[0] / 4 < recurrent[0] < 0.85 * plain[0]
    assert_close([recurrent[1], full[1]], [plain[1], plain[1]], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("preset", "count"), [("recurrentgemma-2b", 2_682_862_080), ("recurrentgemma-9b", 8_579_977_216)]
)
def test_the_built_presets_have_the_published_parameter_counts(preset, count):
    with torch.device("meta"):
        model = whole_griffin(ModelSpec(preset=preset))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_initial_weights_and_weight_decay_follow_the_paper():
    model = griffin(hidden_size=512, recurrent_width=768, num_gate_blocks=8, vocab_size=5000)
    variances = {
        "embedding": 1 / 512,
        **dict.fromkeys(("linear_x", "linear_y", "query", "key", "value", "mlp.gate", "up"), 1 / 512),
        **dict.fromkeys(("0.mixer.output", "1.mixer.output"), 2 / (3 * 768)),
        "2.mixer.output": 2 / (3 * 512),
        "down": 2 / (3 * 1536),
        "_gate": 8 / 768,
        "convolution": 0.01 / 4,
        "norm": 0,
    }
    for name, parameter in model.named_parameters():
        part = next((part for part in variances if name.endswith(f"{part}.weight")), None)
        if name.endswith("recurrent_param"):
            radius = torch.exp(-torch.nn.functional.softplus(parameter))
            assert 0.9 <= radius.min() < 0.905 < 0.995 < radius.max() <= 0.999
        else:
            assert parameter.square().mean().item() == pytest.approx(variances.get(part, 0), rel=0.1), name
        assert traits_of(parameter).decays == (part not in (None, "embedding", "_gate", "norm")), name


def test_initial_weights_follow_from_the_seed():
    first, again, other = (griffin(seed).layers["0"].mlp for seed in (1, 1, 2))
    assert torch.equal(first.up.weight, again.up.weight)
    assert not torch.equal(first.up.weight, other.up.weight)
    assert not torch.equal(first.up.weight, first.gate.weight)
