"""`base_width` and `base_depth`: the coordinate check, and CompleteP with its multipliers as the plain reference."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

from tests.inference.hybrids import HYBRID
from tests.support import corpus_of, curve, document, results, run_job, tiercel_here, weights
from tiercel import JobSpec, load
from tiercel.errors import SpecError
from tiercel.model.initialization import initialize
from tiercel.model.loading import whole_griffin
from tiercel.resolving.validation import validate_spec

HEAD, WIDTHS, FLAT = 32, (64, 128, 256, 512, 1024), 0.1
OF_A_HYBRID = "model.preset=hybrid-100m"
# Between them they have every built-in block, and each way to make the embedding and the head.
MODELS = {
    "recurrent": ("model.block_pattern=[recurrent]",),
    "four gate blocks": ("model.block_pattern=[recurrent]", "model.num_gate_blocks=4", "model.scale_embeddings=false"),
    "attention": ("model.block_pattern=[attention]", "model.num_query_groups=%(heads)d"),
    "global_attention": (OF_A_HYBRID, "model.block_pattern=[global_attention]"),
    "gated_delta": (OF_A_HYBRID, "model.block_pattern=[gated_delta]"),
    "experts": (
        "model.block_pattern=[recurrent]",
        "model.tie_embeddings=false",
        "moe={num_experts: 4, ffn_hidden_size: %(half)d, shared_expert_size: %(half)d, shared_expert_gate: true}",
    ),
}
TEN_STEPS = (
    "batch={seq_length: 32, micro_batch_size: 4, global_batch_size: 4}",
    "train={max_steps: 10, val_every: 0, on_divergence: continue, exact: false}",
)
ZERO_INIT = "model.zero_init_outputs=true"
BASE = ("model.base_width=8", "model.base_depth=1")


def keys_of(own, optimizer, width, depth=2):
    heads = width // HEAD
    sizes = f"num_layers: {depth}, hidden_size: {width}, num_attention_heads: {heads}, ffn_hidden_size: {width}"
    own = [key % {"half": width // 2, "heads": heads} for key in own]
    return (*TEN_STEPS, f"model={{{sizes}}}", *own, f"optimizer={{name: {optimizer}, lr: 1e-3, decay: constant}}")


def initialized(spec):
    model = whole_griffin(spec.model, spec.moe)
    initialize(model, spec.seed)
    return model


@torch.no_grad()
def activations(model, batch):
    found = {}

    def keep(name, _module, _inputs, output):
        found[name] = output[0] if isinstance(output, tuple) else output

    layers = model.own_layers()
    for name, module in {"embedding": model.embedding, "first": layers[0], "last": layers[len(layers) - 1]}.items():
        module.register_forward_hook(partial(keep, name))
    found["logits"] = model.eval()(batch["input_ids"])
    found["embedding"] = found["embedding"] * model.embedding_scale
    return found


def rms(x):
    return x.square().mean().sqrt().item()


def changes(run_dir, source, keys):
    """Give how far ten steps move each activation.

    The residual stream's unit is the embedding's first RMS, since the norms undo any other. For the logits it is the
    gain of the right token's: the rest of their change is noise from the initial head, which muP lets die away.
    """
    run_job(run_dir, source, *keys)
    spec, corpus = corpus_of(JobSpec.parse(document(source, *keys)))
    batch = default_collate([corpus.train[at] for at in range(32)])
    before, after = activations(initialized(spec), batch), activations(load(run_dir), batch)
    moved = after.pop("logits") - before["logits"]
    found = {name: rms(after[name] - before[name]) / rms(before["embedding"]) for name in after}
    return found | {"logits": (moved.gather(2, batch["labels"][..., None]).mean() - moved.mean()).item()}


def slopes(folder, source, keys_by_size):
    """Give each change's slope against the size, on logarithmic axes."""
    found = [changes(folder / str(size), source, keys) for size, keys in keys_by_size.items()]
    sizes = np.log(list(keys_by_size))
    return {name: np.polyfit(sizes, np.log([abs(each[name]) for each in found]), 1)[0] for name in found[0]}


def cases(*quick):
    every = [(name, optimizer) for name in MODELS for optimizer in ("adamw", "muon")]
    return [pytest.param(*case, marks=pytest.mark.slow if case in quick else pytest.mark.thorough) for case in every]


@pytest.mark.parametrize(("name", "optimizer"), cases(("recurrent", "adamw")))
def test_activations_move_alike_at_every_width_only_with_the_base_keys(tmp_path, prose, name, optimizer):
    plain = {width: keys_of(MODELS[name], optimizer, width) for width in WIDTHS}
    scaled = slopes(tmp_path / "scaled", prose, {w: (*keys, "model.base_width=64") for w, keys in plain.items()})
    assert scaled == pytest.approx(dict.fromkeys(scaled, 0), abs=FLAT)
    control = slopes(tmp_path / "plain", prose, {width: plain[width] for width in WIDTHS[:3]})
    assert control["last"] > 2 * FLAT, control


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_so_they_do_with_one_kv_head(tmp_path, prose, optimizer):
    """Its initial values count for less and less, so the changes first fall, by up to a third, to where they stay."""
    keys = {w: (*keys_of(["model.block_pattern=[attention]"], optimizer, w), "model.base_width=64") for w in WIDTHS[2:]}
    found = slopes(tmp_path, prose, keys)
    assert found == pytest.approx(dict.fromkeys(found, 0), abs=FLAT)


@pytest.mark.parametrize(("name", "optimizer"), cases(("gated_delta", "muon")))
def test_the_logits_move_alike_at_every_depth_only_with_the_base_keys(tmp_path, prose, name, optimizer):
    """Each layer starts as the identity, or random outputs would swell only a shallow model's residual stream."""
    plain = {depth: (*keys_of(MODELS[name], optimizer, 64, depth), ZERO_INIT) for depth in (8, 16, 32)}
    scaled = slopes(tmp_path / "scaled", prose, {d: (*keys, "model.base_depth=2") for d, keys in plain.items()})
    assert abs(scaled["logits"]) < FLAT, scaled
    assert scaled["last"] < FLAT, scaled
    assert slopes(tmp_path / "plain", prose, plain)["last"] > 2 * FLAT


def with_multipliers(spec, m, d):
    """Build CompleteP as its paper has it, from a job's initial weights. Give the model's logits and its optimizer."""
    model, tied = initialized(spec), spec.model.tie_embeddings
    is_small = tied or spec.model.scale_embeddings
    stream = m**-0.5 if tied and not spec.model.scale_embeddings else 1
    groups = []
    for name, weight in model.named_parameters():
        is_hidden = name.startswith("layers") and weight.ndim > 1 and not name.endswith(("convolution.weight", ".bias"))
        if ".output." in name or ".down." in name:
            weight.data *= d / stream
        elif name == "head.weight":
            weight.data *= m
        elif name == "embedding.weight" and is_small:
            weight.data *= m**0.5
        elif name == "final_norm.weight" and tied:
            weight.data = (1 + weight.data) * m**0.5 - 1
        eps = spec.optimizer.eps / (m * d if name.startswith("layers") else m)
        decay = 0.1 if weight.traits.decays else 0
        factor = m if is_hidden else 1
        groups.append(
            {"params": [weight], "lr": spec.optimizer.lr / factor, "weight_decay": decay * factor, "eps": eps}
        )
    if spec.model.scale_embeddings:
        model.embedding_scale /= m**0.5
    for layer in model.own_layers().values():
        for branch in (layer.mixer, layer.mlp):
            branch.register_forward_hook(lambda _module, _inputs, output: output / d)
    return (lambda ids, positions: model(ids, positions) / m), torch.optim.AdamW(groups, betas=(0.9, 0.95))


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "scaled"), [(True, True), (True, False), (False, True), (False, False)])
def test_the_folded_multipliers_train_as_completeps_own(tmp_path, text, monkeypatch, tied, scaled):
    monkeypatch.setattr("tiercel.model.layers.NORM_EPSILON", 1e-12)  # which alone sees the stream's scale
    keys = (*BASE, f"model.tie_embeddings={tied}", f"model.scale_embeddings={scaled}", *TEN_STEPS)
    keys += ("model.num_gate_blocks=2", "model.num_query_groups=4", "model.logits_soft_cap=null", "train.max_steps=4")
    keys += ("optimizer={lr: 3e-2, decay: constant, eps: 1e-3, clip_grad: null}",)
    run_job(tmp_path, text, *keys)
    spec, corpus = corpus_of(JobSpec.parse(document(text, *keys)))
    logits, optimizer = with_multipliers(spec, m=4, d=3)
    for step in range(4):
        batch = default_collate([corpus.train[at] for at in range(4 * step, 4 * step + 4)])
        inputs = batch["input_ids"], batch["position_ids"]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(*inputs).flatten(0, 1), batch["labels"].flatten()).backward()
        optimizer.step()
    assert_close(load(tmp_path)(*inputs), logits(*inputs), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_at_the_base_they_change_nothing(tmp_path, text, optimizer):
    keys = (f"optimizer.name={optimizer}", "moe.num_experts=2", "train.max_steps=3")
    plain = run_job(tmp_path / "plain", text, *keys)
    based = run_job(tmp_path / "based", text, *keys, "model.base_width=32", "model.base_depth=3")
    assert results(based) == results(plain)
    assert_close(weights(tmp_path / "based"), weights(tmp_path / "plain"), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "workers.count=3",
        pytest.param("workers.count=4 parallel.tensor=2 parallel.pipeline=2", marks=pytest.mark.thorough),
    ],
)
def test_another_layout_resumes_with_the_same_updates(tmp_path, text, layout):
    keys = (*BASE, "optimizer.name=muon", "moe={num_experts: 2, load_balancing: none}", "train.max_steps=6")
    run_job(tmp_path / "alone", text, *keys)
    run_job(tmp_path / "moved", text, *keys, *layout.split(), stop_at=4)
    run_job(tmp_path / "moved", text, *keys)
    assert_close(weights(tmp_path / "moved"), weights(tmp_path / "alone"), atol=1e-4, rtol=0)
    with pytest.raises(SpecError, match=r"model\.base_width: .*a run keeps"):
        run_job(tmp_path / "moved", text, *keys, "model.base_width=16", "train.max_steps=8", amend=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "keys"),
    [("qwen3_5", [HYBRID, "model.tie_embeddings=true"]), ("recurrent_gemma", []), ("modelling-file", [])],
)
def test_an_export_needs_no_multiplier_and_hands_the_base_depth_on(tmp_path, text, form, keys):
    configs = []
    for name, base in (("based", BASE), ("plain", ())):
        run_job(tmp_path / name, text, *keys, *base, "train.max_steps=2")
        done = tiercel_here("export", tmp_path / name, tmp_path / f"{name}-model", "--format", form)
        assert "transformers' logits differ by" in done.stdout
        configs.append(json.loads((tmp_path / f"{name}-model" / "config.json").read_text()) | {"training": None})
    assert configs[0] == configs[1]
    tuning = validate_spec(document(text, f"model={{init_from: {tmp_path / 'based-model'}}}"))
    assert tuning.model.base_keys == {"base_depth": 1}
    assert curve(tmp_path / "based")[-1]["loss"] != curve(tmp_path / "plain")[-1]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_embeddings_multiplier_scales_its_step_and_no_other(tmp_path, text, optimizer):
    keys = (f"optimizer.name={optimizer}", "model.tie_embeddings=false", "train.max_steps=1", *BASE)
    for factor in (1, 2, 4):
        run_job(tmp_path / str(factor), text, *keys, f"optimizer.embedding_lr_mult={factor}")
    once, twice, four_times = (weights(tmp_path / str(factor)) for factor in (1, 2, 4))
    (name,) = (name for name in once if not torch.equal(once[name], twice[name]))
    assert "embedding" in name
    assert_close(four_times[name] - twice[name], 2 * (twice[name] - once[name]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("key", ["optimizer.name=lion", "model.block_pattern=[mine]"])
def test_what_is_installed_has_no_rule(key):
    with pytest.raises(SpecError, match=r"model\.base_width: has no rule for the installed"):
        JobSpec.parse(document("text", key, "model.base_width=16"))
