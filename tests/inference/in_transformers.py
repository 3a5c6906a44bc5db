"""Run as a script, where Tiercel cannot be imported: saves what transformers makes of each export that it is given."""

import sys
from importlib.util import find_spec

import torch
from transformers import AutoModelForCausalLM

GREEDY = {"max_new_tokens": 20, "eos_token_id": None, "pad_token_id": 0}


def continuation(model, tokens, **options):
    """The logits that chose each new token, as a model that has hardly learnt may repeat one whatever they are."""
    generated = model.generate(tokens, output_logits=True, return_dict_in_generate=True, **GREEDY, **options)
    return list(torch.stack(generated.logits, 1))


def results(folder):
    model, tokens = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), torch.load(f"{folder}.in")
    output, mask = model(tokens, labels=tokens, use_cache=False), torch.ones_like(tokens[:, :12])
    output.loss.backward()
    mask[1, :9] = 0
    alone = tokens[:1, :12], tokens[1:, 9:12]
    return {
        "class": type(model).__name__,
        "logits": output.logits.detach(),
        "loss": output.loss.detach(),
        "gradient": model.get_input_embeddings().weight.grad,
        "cached": [continuation(model, each)[0] for each in alone],
        "uncached": [continuation(model, each, use_cache=False)[0] for each in alone],
        "padded": continuation(model, tokens[:, :12] * mask, attention_mask=mask),
        "beams": [
            model.generate(alone[0], num_beams=2, use_cache=cached, **GREEDY).tolist() for cached in (True, False)
        ],
    }


if __name__ == "__main__":
    assert not find_spec("tiercel")
    for folder in sys.argv[1:]:
        torch.save(results(folder), f"{folder}.out")
