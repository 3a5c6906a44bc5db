"""Run as a script, where Tiercel cannot be imported: tunes each export that it is given with PEFT and TRL.

Each stage begins from the folder that the last one saved, and leaves its own logits and losses beside its folder.
"""

import shutil
import sys
from importlib.util import find_spec

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

SETTINGS = {
    "max_steps": 4,
    "learning_rate": 3e-3,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "activation_checkpointing": True,
    "router_aux_loss_coef": 0.0,  # so that the loss is the cross-entropy alone
    "pad_to_multiple_of": None,
    "bf16": False,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
    "trust_remote_code": True,
}
QUESTIONS = [([{"role": "user", "content": f"{n} times 3 is"}], str(3 * n)) for n in (2, 13, 400, 51000)]
CHATS = [[*question, {"role": "assistant", "content": answer}] for question, answer in QUESTIONS]
PREFERENCES = [
    {"prompt": chat[:1], "chosen": chat[1:], "rejected": [{"role": "assistant", "content": "I do not know"}]}
    for chat in CHATS
]


def lora():
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def sft(source, out, adapter=None, **settings):
    chats = Dataset.from_list([{"messages": chat} for chat in CHATS])
    return SFTTrainer(source, SFTConfig(out, **SETTINGS, **settings), train_dataset=chats, peft_config=adapter)


def dpo(source, out):
    pairs = Dataset.from_list(PREFERENCES)
    return DPOTrainer(source, args=DPOConfig(out, **SETTINGS), train_dataset=pairs, peft_config=lora())


@torch.no_grad()
def chat_loss(folder):
    """The mean over the chats' tokens, from the model's own logits of each chat alone."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    chats = [tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in CHATS]
    total = sum(model(ids, labels=ids, num_items_in_batch=1).loss for ids in chats)
    return total.item() / sum(ids.numel() - 1 for ids in chats)


def token_ids(folder):
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("17 times 12 is 204.").input_ids


def tune(export):
    tokens, source = torch.load(f"{export}.in"), export
    stages = {"lora": lambda source, out: sft(source, out, lora()), "sft": sft, "dpo": dpo}
    for name, make_trainer in stages.items():
        out = f"{export}.{name}"
        trainer = make_trainer(source, out)
        trainer.train()
        model = trainer.model if name == "sft" else trainer.model.merge_and_unload()
        model.save_pretrained(out)
        trainer.processing_class.save_pretrained(out)
        if model.config.model_type == "qwen3_5_moe_text":  # as docs/transformers.md says
            shutil.copy(f"{export}/tokenizer_config.json", out)
        assert token_ids(out) == token_ids(export)
        with torch.no_grad():
            logits = model.eval()(tokens).logits
        losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
        torch.save({"logits": logits, "losses": losses, "chat_loss": chat_loss(source)}, f"{out}.out")
        source = out
    hidden = AutoModel.from_pretrained(source, trust_remote_code=True)(tokens).last_hidden_state
    assert torch.equal(hidden, model(tokens, output_hidden_states=True).hidden_states[-1])


if __name__ == "__main__":
    assert not find_spec("tiercel")
    for folder in sys.argv[1:]:
        tune(folder)
