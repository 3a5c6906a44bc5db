"""The modelling file against Tiercel's model, key by key, and in the ways that transformers' tools call it."""

import json
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DynamicCache

from tests.support import FIXTURES, TINY_MODEL, unpack
from tiercel import load
from tiercel.errors import InputError
from tiercel.inference.modeling_griffin import GriffinForCausalLM, GriffinModel
from tiercel.kernels.checks import packed_positions
from tiercel.model.initialization import initialize
from tiercel.model.loading import whole_griffin
from tiercel.resolving.modelling_config import (
    embedding_scale,
    from_modelling_file_config,
    modelling_file_config,
    modelling_file_name,
    tiercel_name,
)
from tiercel.resolving.pretrained import read_pretrained
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec, shape_of
from tiercel.spec.presets import PRESETS
from tiercel.storage import locate

WITHIN = {"atol": 1e-4, "rtol": 0}
DELTA = {"gated_delta": {"num_key_heads": 2, "num_value_heads": 6, "key_head_size": 12, "value_head_size": 5}}
MIXED = {"block_pattern": ["gated_delta", "recurrent", "attention"], "block_options": DELTA}
KEYS = [
    {},
    {"qk_norm": True, "kv_channels": 12, "num_query_groups": 2},
    {"qk_norm": True, "layernorm_zero_centered_gamma": False},
    {"attention_gate": True, "tie_embeddings": False, "z_loss_coeff": 1e-4},
    {"activation": "silu", "linear_bias": False},
    {"activation": "silu", "gated_linear_unit": False, "moe": {"num_experts": 3, "load_balancing": "bias"}},
    {"kv_channels": 98, "rotary_percentage": 0.03, "logits_soft_cap": 0},  # 98 * (2 / 98) is below 2
    {"preset": "hybrid-100m", "num_layers": 4},
    MIXED,
    {
        "preset": "hybrid-100m",
        "num_layers": 4,
        "moe": {"num_experts": 4, "layer_freq": 3, "shared_expert_size": 8, "shared_expert_gate": True},
    },
]
TOKENS = torch.randint(50, (2, 150), generator=torch.Generator().manual_seed(0))  # over two chunks of the recurrences


def written(folder, moe=None, **keys):
    """Gives Tiercel's model, after writing it as an export does."""
    model, moe = ModelSpec(**{**TINY_MODEL, "vocab_size": 50, **keys}), moe and MoESpec(**moe)
    initialize(ours := whole_griffin(model, moe).eval(), 0)
    tensors = dict(ours.named_parameters()) | dict(ours.named_buffers())
    torch.manual_seed(0)
    for tensor in tensors.values():
        tensor.data += torch.randn_like(tensor) / 10  # biases and norms start at values that hide mistakes
    stored = {modelling_file_name(name): tensor for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(modelling_file_config(model, moe)))
    return ours


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {tiercel_name(name): parameter.grad for name, parameter in model.named_parameters()}


def described_in(folder):
    return from_modelling_file_config(json.loads((folder / "config.json").read_text()), "config.json")


@pytest.fixture(params=[True, False], ids=["tied", "untied"])
def mixed(request, tmp_path):
    written(tmp_path, {"num_experts": 3, "layer_freq": 2}, **MIXED, tie_embeddings=request.param)
    return GriffinForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("keys", KEYS, ids=str)
def test_logits_and_every_gradient_are_tiercels_and_what_is_saved_translates_back(tmp_path, keys):
    ours = written(tmp_path, **keys)
    theirs, report = GriffinForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    positions = packed_positions(150, 2, torch.Generator().manual_seed(0), document=50).T
    logits, output = ours(TOKENS, positions), theirs(TOKENS, position_ids=positions, labels=TOKENS)
    assert_close(output.logits, logits, **WITHIN)
    loss = cross_entropy(logits[:, :-1].mT, TOKENS[:, 1:])
    assert_close(gradients(theirs, output.loss), gradients(ours, loss), **WITHIN)

    theirs.save_pretrained(saved := tmp_path / "saved")
    tensors = load_file(saved / "model.safetensors")
    assert tensors.keys() <= theirs.state_dict().keys()  # as Trainer needs to resume
    again = whole_griffin(*described_in(saved)).eval()
    again.load_state_dict({tiercel_name(name): tensor for name, tensor in tensors.items()}, strict=False)
    assert torch.equal(again(TOKENS, positions), logits)
    assert again.blueprint.model.z_loss_coeff == ours.blueprint.model.z_loss_coeff


@pytest.mark.parametrize("moe", [None, {"num_experts": 8, "load_balancing": "seq_aux_loss", "capacity_factor": 1.5}])
def test_every_preset_comes_back_from_its_config(moe):
    for preset in PRESETS:
        sections = ModelSpec(preset=preset, vocab_size=50), moe and MoESpec(**moe)
        config = json.loads(json.dumps(modelling_file_config(*sections)))
        found = from_modelling_file_config(config, "config.json")
        assert shape_of(*found) == shape_of(*sections)
        assert (modelling_file_config(*found), found[0].block_pattern) == (config, sections[0].block_pattern)


def test_an_export_of_an_earlier_release_is_read(tmp_path):
    unpack(FIXTURES / "stored" / "format-2.tar.xz", tmp_path)
    expected = read_pretrained(locate(export := tmp_path / "exports" / "experts"))
    assert shape_of(*described_in(export)) == shape_of(expected.model, expected.moe)
    by_its_own_file = AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True)
    assert_close(by_its_own_file(TOKENS).logits, load(export)(TOKENS), **WITHIN)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"embedding_scale": 3.0}, "no spec gives its embedding_scale"),
        ({"mixers": [{"type": "attention", "window": size} for size in (4, 8)]}, "no spec gives its mixers"),
        ({"mixers": [{}]}, "has no type"),
        ({"num_attention_heads": 0}, "does not describe a valid model"),
        ({"activation": "relu"}, "model.activation"),
    ],
)
def test_a_config_that_no_spec_gives_is_refused(edit, message):
    config = modelling_file_config(ModelSpec(**TINY_MODEL, vocab_size=50), None) | edit
    with pytest.raises(InputError, match=f"^there/config.json.*{message}"):
        from_modelling_file_config(config, "there/config.json")


def test_the_embeddings_scale_is_rounded_as_torch_rounds():
    model, widths = ModelSpec(**TINY_MODEL), range(1, 2**14, 3)
    found = [embedding_scale(model.model_copy(update={"hidden_size": width})) for width in widths]
    assert found == torch.tensor([width**0.5 for width in widths], dtype=torch.bfloat16).tolist()


@torch.no_grad()
def test_a_cache_gives_the_whole_texts_logits_and_generation_takes_embeddings(mixed):
    expected, cache = mixed(TOKENS).logits, None
    for start, stop in pairwise([0, 70, 71, 72, 75, 150]):
        output = mixed(TOKENS[:, start:stop], past_key_values=cache, use_cache=True)
        assert_close(output.logits, expected[:, start:stop], **WITHIN)
        cache = output.past_key_values
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    embedded = mixed.generate(inputs_embeds=mixed.get_input_embeddings()(TOKENS[:, :9]), **options)
    assert_close(embedded.logits, mixed.generate(TOKENS[:, :9], use_cache=False, **options).logits, **WITHIN)
    with pytest.raises(TypeError, match="DynamicCache holds no recurrent state"):
        mixed(TOKENS, past_key_values=DynamicCache())


@torch.no_grad()
@pytest.mark.parametrize("position_ids", [None, torch.arange(150)[None]], ids=["no positions", "plain positions"])
def test_padding_on_either_side_changes_no_logit(mixed, position_ids):
    mask = torch.ones_like(TOKENS)
    mask[0, :70] = mask[1, :3] = mask[1, 100:] = 0
    padded = mixed(TOKENS, mask, position_ids).logits
    assert padded.isfinite().all()
    for tokens, logits, is_token in zip(TOKENS, padded, mask.bool(), strict=True):
        assert_close(logits[is_token], mixed(tokens[None, is_token]).logits[0], **WITHIN)
    mask[0, 80] = 0
    with pytest.raises(ValueError, match="padding between tokens"):
        mixed(TOKENS, mask)
    with pytest.raises(ValueError, match=r"make it \[2, 150\]"):
        mixed(TOKENS, torch.ones(2, 1, 150, 150))


@torch.no_grad()
def test_the_base_model_hidden_states_and_embeddings_agree(mixed, tmp_path):
    output = mixed(TOKENS, output_hidden_states=True, cu_seq_lens_q=None, token_type_ids=TOKENS * 0)
    assert len(output.hidden_states) == 4
    assert torch.equal(mixed(inputs_embeds=mixed.get_input_embeddings()(TOKENS)).logits, output.logits)
    cap = mixed.config.final_logit_softcapping
    assert_close(cap * torch.tanh(mixed.get_output_embeddings()(output.hidden_states[-1]) / cap), output.logits)
    mixed.save_pretrained(tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        base, report = GriffinModel.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(base(TOKENS).last_hidden_state, output.hidden_states[-1])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_runs_each_layer_twice_for_the_same_gradients(mixed, is_reentrant):
    expected = gradients(mixed.train(), mixed(TOKENS, labels=TOKENS).loss)
    mixed.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    calls = []
    mixed.model.layers[0].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(gradients(mixed, mixed(TOKENS, labels=TOKENS, use_cache=True).loss), expected)
    assert len(calls) == 2


@torch.no_grad()
@pytest.mark.parametrize("from_mean", [False, True])
def test_new_tokens_leave_the_others_logits_alone_and_are_saved(mixed, tmp_path, from_mean):
    expected, is_tied = mixed(TOKENS).logits, mixed.config.tie_word_embeddings
    mixed.resize_token_embeddings(56, mean_resizing=from_mean)
    mixed.save_pretrained(saved := tmp_path / "saved")
    again = GriffinForCausalLM.from_pretrained(saved)
    assert (again.lm_head.weight is again.get_input_embeddings().weight) == is_tied
    assert_close(again(TOKENS).logits[..., :50], expected)
    assert (again(TOKENS + 6).logits.isfinite().all(), described_in(saved)[0].vocab_size) == (True, 56)


def test_half_precision_takes_a_backward_pass(mixed, tmp_path):
    expected = mixed(TOKENS, labels=TOKENS).loss.item()
    with torch.autocast("cpu"):
        losses = [mixed(TOKENS, labels=TOKENS).loss]
    losses.append(GriffinForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)(TOKENS, labels=TOKENS).loss)
    sum(losses).backward()
    assert [loss.item() for loss in losses] == pytest.approx([expected] * 2, rel=0.01)
