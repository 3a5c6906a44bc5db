"""Imports a NeMo Griffin config as a job spec."""

from typing import Any

from tiercel.errors import InputError
from tiercel.nemo.conversion import Conversion
from tiercel.nemo.model import convert_model, convert_moe, convert_precision
from tiercel.nemo.reasons import reason_for
from tiercel.nemo.training import convert_data, convert_optimizer, convert_run, convert_schedule
from tiercel.spec.documents import merge_overrides

# The order matters: a converter may read what an earlier one wrote.
_CONVERTERS = (
    convert_model,
    convert_run,
    convert_data,
    convert_moe,
    convert_precision,
    convert_optimizer,
    convert_schedule,
)


class NemoConfig:
    """A NeMo Griffin config, converted to a spec, with an account of what the conversion lost."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._conversion = Conversion(config)
        if self._conversion.peek("model.hidden_size") is None:
            raise InputError("this is not a NeMo Griffin config: it has no model.hidden_size")
        try:
            for convert in _CONVERTERS:
                convert(self._conversion)
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(
                f"a value has a type that NeMo would not take either ({error}); check the config"
            ) from None

    def spec(self) -> dict[str, Any]:
        """Give the spec as a document, which has not been validated."""
        document: dict[str, Any] = {}
        merge_overrides(document, self._conversion.keys, replace=True)
        return document

    def left_behind(self) -> list[str]:
        """List each key that is set and was not carried over, with its value and the reason."""
        return [f"{key}: {value!r} ({reason_for(key, value)})" for key, value in self._conversion.left.items()]

    def differences(self) -> list[str]:
        """List where the spec departs from a key that was carried over, or from a default of NeMo's."""
        return [f"{key}: {how}" for key, how in self._conversion.differences]
