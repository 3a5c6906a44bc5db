"""The `precision` section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator
from pydantic_core import PydanticCustomError

from tiercel.spec.section import Flag, Section, Unsupported

_SPELLINGS = {"32-true": "32", "fp32": "32", "bf16": "bf16-mixed"}
_FP16_SPELLINGS = ("16", "fp16", "16-mixed", "fp16-mixed")


def _canonical_mode(mode: Any) -> Any:
    name = str(mode) if isinstance(mode, int | str) else ""
    if name in _FP16_SPELLINGS:
        raise PydanticCustomError("unsupported", "this release does not have fp16; use bf16-mixed or 32")
    return _SPELLINGS.get(name, name)


def _unsupported(feature: str, **defaults: Any) -> dict[str, Unsupported]:
    return {key: Unsupported(feature, (default,)) for key, default in defaults.items()}


class PrecisionSpec(Section):
    mode: Annotated[Literal["auto", "32", "bf16-mixed"], BeforeValidator(_canonical_mode)] = "auto"
    grad_reduce_in_fp32: Flag = True

    unsupported: ClassVar = {
        **_unsupported(
            "types that differ from the mode's",
            params_dtype=None,
            pipeline_dtype=None,
            autocast_dtype=None,
            autocast_enabled=False,
        ),
        **_unsupported(
            "fp16",
            fp16_loss_scale=None,
            fp16_initial_loss_scale=2**32,
            fp16_min_loss_scale=1,
            fp16_loss_scale_window=1000,
            fp16_hysteresis=2,
        ),
        **_unsupported(
            "FP8",
            fp8=None,
            fp8_backend="auto",
            fp8_recipe="delayed",
            fp8_margin=0,
            fp8_amax_history_len=1,
            fp8_amax_compute_algo="most_recent",
            fp8_wgrad=True,
            first_last_layers_bf16=False,
            num_layers_at_start_in_bf16=0,
            num_layers_at_end_in_bf16=0,
            fp8_dot_product_attention=False,
            fp8_multi_head_attention=False,
            fp8_param_gather=False,
            reuse_grad_buf_for_mxfp8_param_ag=False,
            fp8_params=False,
        ),
    }

    @classmethod
    def expand(cls, raw: Any) -> Any:
        return raw if isinstance(raw, Mapping | BaseModel) else {"mode": raw}
