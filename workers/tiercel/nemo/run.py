"""Batches, workers and their layout, and when a run validates, saves and ends."""

from tiercel.nemo.conversion import Conversion

_SAVING = "exp_manager.checkpoint_callback_params"
_RENAMED = {
    "model.encoder_seq_length": "batch.seq_length",
    **{f"model.{key}": f"batch.{key}" for key in ("micro_batch_size", "global_batch_size", "rampup_batch_size")},
    "model.data.dataloader_type": "batch.dataloader_type",
    "model.tensor_model_parallel_size": "parallel.tensor",
    "model.pipeline_model_parallel_size": "parallel.pipeline",
    "model.context_parallel_size": "parallel.context",
    "model.virtual_pipeline_model_parallel_size": "parallel.interleave",
    "model.sequence_parallel": "parallel.sequence",
}
_IMPLIED = {
    **dict.fromkeys(("trainer.accumulate_grad_batches", "trainer.num_nodes"), (1,)),
    **dict.fromkeys(("trainer.logger", "trainer.enable_checkpointing", "trainer.use_distributed_sampler"), (False,)),
    **dict.fromkeys(("trainer.max_epochs", "trainer.max_steps"), (-1,)),
    **dict.fromkeys(("exp_manager.create_checkpoint_callback", f"{_SAVING}.save_last"), (True,)),
}


def convert_run(nemo: Conversion) -> None:
    nemo.carry(_RENAMED, {"model.sequence_parallel": False})
    nemo.carry({"model.data.seq_length": "batch.seq_length"})  # the samples are cut by this one
    if nemo.keys.get("batch.dataloader_type") == "single":
        nemo.differs("model.data.dataloader_type", "single refuses to repeat a source, which NeMo does; cyclic repeats")
    if (nemo.number("trainer.max_steps") or 0) > 0:
        nemo.keys["train.max_steps"] = nemo.take("trainer.max_steps")
    _convert_workers(nemo)
    _convert_validation(nemo)
    _convert_checkpoints(nemo)
    nemo.imply({**_IMPLIED, "model.max_position_embeddings": (nemo.keys.get("batch.seq_length"),)})


def _devices_per_node(devices: object) -> int:
    """Lightning takes a count or a list of ids, and either as text. 0 stands for all that a node has."""
    if isinstance(devices, list):
        return len(devices)
    if "," in (text := str(devices).strip()):
        return len([device for device in text.split(",") if device.strip()])
    return int(text) if text.isdecimal() else 0


def _convert_workers(nemo: Conversion) -> None:
    nodes = nemo.number("trainer.num_nodes", 1)
    if nodes and (devices := _devices_per_node(nemo.peek("trainer.devices"))):
        nemo.take("trainer.devices")
        nemo.keys["workers.count"] = devices * nemo.take("trainer.num_nodes", 1)
    elif nemo.is_unset("trainer.devices"):
        nemo.differs("trainer.devices", "unset, so every GPU in NeMo; the spec has 1 worker until workers.count is set")
    if nemo.peek("trainer.accelerator") in ("gpu", "cuda", "cpu", "auto"):
        nemo.keys["workers.accelerator"] = nemo.take("trainer.accelerator").replace("cuda", "gpu")


def _convert_validation(nemo: Conversion) -> None:
    """To Lightning, a float is a share of an epoch or of the validation data."""
    interval, limit = "trainer.val_check_interval", "trainer.limit_val_batches"
    batches, size = nemo.number(limit, 1.0), nemo.number("model.global_batch_size")
    if isinstance(nemo.peek(interval), int):
        nemo.keys["train.val_every"] = nemo.take(interval)
    elif nemo.is_unset(interval):
        nemo.differs(interval, "unset, so once an epoch in NeMo; set train.val_every and train.checkpoint_every")
    if nemo.take_if(limit, 0):
        nemo.keys["train.val_every"] = 0
    elif isinstance(batches, int) and size:
        nemo.keys["train.val_samples"] = nemo.take(limit) * size
    elif isinstance(batches, float) and batches == 1:
        nemo.take(limit)
        nemo.keys["train.val_samples"] = None


def _convert_checkpoints(nemo: Conversion) -> None:
    """NeMo saves after each validation, unless it is given an interval."""
    every = nemo.take(f"{_SAVING}.every_n_train_steps") or nemo.peek("trainer.val_check_interval")
    if isinstance(every, int) and every:
        nemo.keys["train.checkpoint_every"] = every
    key = f"{_SAVING}.save_top_k"
    if "train.max_steps" in nemo.keys and nemo.take_if(key, -1):  # all, and no step has more than one
        nemo.keys["train.keep_checkpoints"] = nemo.keys["train.max_steps"]
    elif (kept := nemo.number(key, 3) or 0) > 0:
        nemo.keys["train.keep_checkpoints"] = nemo.take(key, 3)
        if (monitor := nemo.take(f"{_SAVING}.monitor", "val_loss")) != "step":
            nemo.differs(key, f"NeMo keeps the best {kept} by {monitor}, and Tiercel the latest")
        nemo.take_if(f"{_SAVING}.mode", "max" if monitor == "step" else "min")
