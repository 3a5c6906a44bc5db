import copy
import json
import shutil

import pytest
import torch
from torch.testing import assert_close

import tiercel
from tests.support import FIXTURES
from tiercel.errors import InputError


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "griffin-tiny", tmp_path / "model")


def edit_config(folder, drop=(), **keys):
    config = {**json.loads((folder / "config.json").read_text()), **keys}
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))


def test_a_loaded_model_is_an_ordinary_module_without_a_process_group(folder):
    model, tokens = tiercel.load(str(folder)), torch.tensor([[1, 2, 3]])
    assert not model.training
    assert not torch.distributed.is_initialized()
    assert model(tokens).shape == (1, 3, 264)
    assert torch.equal(copy.deepcopy(model)(tokens), model(tokens))


@pytest.mark.slow
def test_a_sharded_folder_from_transformers_gives_its_logits(tmp_path):
    from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

    torch.manual_seed(0)
    shape = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 2}
    theirs = RecurrentGemmaForCausalLM(RecurrentGemmaConfig(**shape, vocab_size=60, attention_window_size=7)).eval()
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    theirs.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    tokens = torch.randint(60, (2, 25))
    assert_close(tiercel.load(tmp_path)(tokens), theirs(tokens, use_cache=False).logits, atol=1e-4, rtol=0)


def test_older_configs_load(folder):
    tokens = torch.arange(20)[None]
    expected = tiercel.load(folder)(tokens)
    blocks = ["recurrent", "recurrent", "attention", "recurrent"]
    edit_config(folder, drop=("block_types", "rope_parameters"), _block_types=blocks, rope_theta=10000.0)
    assert torch.equal(tiercel.load(folder)(tokens), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ({"intermediate_size": "96"}, "intermediate_size is '96'; write a whole number"),
        ({"vocab_size": 100}, "embed_tokens.weight of shape"),
        ({"num_hidden_layers": 5}, "lacks tensors .* such as model.layers.4"),
        ({"num_attention_heads": 7}, "does not describe a valid model"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, keys, message):
    edit_config(folder, **keys)
    with pytest.raises(InputError, match=message):
        tiercel.load(folder)


def test_missing_and_damaged_files_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cannot read .*model\.safetensors"):
        tiercel.load(folder)
    with pytest.raises(InputError, match="neither a run folder"):
        tiercel.load(folder / "absent")
