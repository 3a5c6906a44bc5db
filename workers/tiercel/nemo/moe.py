"""Experts, with megatron-core's defaults."""

from tiercel.nemo.conversion import Conversion

_RENAMED = {
    "model.num_moe_experts": "moe.num_experts",
    **{f"model.moe_{key}": f"moe.{key}" for key in ("router_topk", "ffn_hidden_size", "z_loss_coeff")},
    "model.moe_shared_expert_intermediate_size": "moe.shared_expert_size",
    "model.moe_router_load_balancing_type": "moe.load_balancing",
    "model.moe_router_topk_scaling_factor": "moe.topk_scaling_factor",
    "model.expert_model_parallel_size": "parallel.expert",
}
_CAPACITY = {
    "model.moe_expert_capacity_factor": "moe.capacity_factor",
    "model.moe_pad_expert_input_to_capacity": "moe.pad_to_capacity",
    "model.moe_token_drop_policy": "moe.drop_policy",
}
_IMPLIED = {
    "model.moe_router_score_function": ("softmax",),
    "model.moe_router_bias_update_rate": (0.001,),
    "model.moe_router_dtype": ("fp32",),
    "model.expert_model_parallel_size": (1,),
    **{f"model.moe_{key}": (0,) for key in ("aux_loss_coeff", "input_jitter_eps")},
    **{f"model.moe_{key}": (False,) for key in ("router_enable_expert_bias", "router_pre_softmax", "token_dropping")},
    "model.moe_pad_expert_input_to_capacity": (False,),
}


def convert_moe(nemo: Conversion) -> None:
    if nemo.peek("model.num_moe_experts"):
        nemo.carry(_RENAMED)
        nemo.differs("model.num_moe_experts", "NeMo's Griffin stays dense all the same; the spec has experts")
        _convert_balancing(nemo)
        _convert_dispatch(nemo)
        _convert_layers(nemo)
        _convert_layout(nemo)
    nemo.imply(_IMPLIED)


def _convert_balancing(nemo: Conversion) -> None:
    keys = nemo.keys
    if nemo.peek("model.moe_router_enable_expert_bias") and nemo.take_if("model.moe_router_score_function", "sigmoid"):
        nemo.take("model.moe_router_enable_expert_bias")
        nemo.take("model.moe_router_pre_softmax")  # Megatron reads it for softmax scores only
        keys["moe.load_balancing"] = "bias"
    elif keys.get("moe.load_balancing") == "sinkhorn":
        nemo.take("model.moe_router_pre_softmax")
        keys["moe.pre_softmax"] = True  # Megatron's Sinkhorn weighs by a softmax over all experts
        if keys.get("moe.router_topk") == 1:
            nemo.differs("model.moe_router_topk", "top-1 Sinkhorn weighs by a sigmoid in NeMo, and by a softmax here")
    else:
        nemo.carry({"model.moe_router_pre_softmax": "moe.pre_softmax"})
        if keys.get("moe.load_balancing") != "none":
            nemo.carry({"model.moe_aux_loss_coeff": "moe.aux_loss_coeff"}, {"model.moe_aux_loss_coeff": 0.0})


def _convert_dispatch(nemo: Conversion) -> None:
    key = "model.moe_token_dispatcher_type"
    if drops := (nemo.number("model.moe_expert_capacity_factor") or 0) > 0:
        nemo.carry(_CAPACITY, {"model.moe_pad_expert_input_to_capacity": False})
        nemo.differs("model.moe_expert_capacity_factor", "Tiercel drops tokens in training only, not in validation")
    if nemo.peek(key, "allgather") == "allgather" and not drops:
        nemo.keys["moe.dispatcher"] = nemo.take(key, "allgather")
    nemo.take_if(key, "alltoall")


def _convert_layers(nemo: Conversion) -> None:
    """Megatron also takes a list, with 1 for each layer that has experts."""
    key = "model.moe_layer_freq"
    if not isinstance(pattern := nemo.peek(key), list):
        nemo.carry({key: "moe.layer_freq"})
        return
    period = [*pattern, 1].index(1, 1)
    if nemo.take_if(key, [int(layer % period == 0) for layer in range(len(pattern))]):
        nemo.keys["moe.layer_freq"] = period


def _convert_layout(nemo: Conversion) -> None:
    """Under `tp_extend_ep` the tensor ranks count among those that the experts spread over."""
    key = "model.expert_tensor_parallel_size"
    tensor = nemo.number("model.tensor_model_parallel_size") or 1
    ranks = nemo.number("model.expert_model_parallel_size") or 1
    if not nemo.take_if(key, tensor) and ranks % tensor == 0 and nemo.take_if(key, 1):
        nemo.keys.update({"moe.tp_extend_ep": True, "parallel.expert": ranks // tensor})
