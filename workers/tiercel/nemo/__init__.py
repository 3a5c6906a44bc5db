"""A NeMo Griffin config as a job spec."""

from typing import Any

from tiercel.errors import InputError
from tiercel.nemo.conversion import Conversion
from tiercel.nemo.data import convert_data
from tiercel.nemo.model import convert_model
from tiercel.nemo.moe import convert_moe
from tiercel.nemo.optimizer import convert_optimizer
from tiercel.nemo.precision import convert_precision
from tiercel.nemo.reasons import reason_for
from tiercel.nemo.run import convert_run
from tiercel.nemo.schedule import convert_schedule
from tiercel.spec.documents import merge_overrides

# A later one may read what an earlier one wrote.
_CONVERTERS = (
    *(convert_model, convert_run, convert_data, convert_moe),
    *(convert_precision, convert_optimizer, convert_schedule),
)


class NemoConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        self._done = Conversion(config)
        if self._done.peek("model.hidden_size") is None:
            raise InputError("this is not a NeMo Griffin config: it has no model.hidden_size")
        try:
            for convert in _CONVERTERS:
                convert(self._done)
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(
                f"a value has a type that NeMo would not take either ({error}); check the config"
            ) from None

    def spec(self) -> dict[str, Any]:
        document: dict[str, Any] = {}
        merge_overrides(document, self._done.keys, replace=True)
        return document

    def left_behind(self) -> list[str]:
        """Each key that is set and was not carried over, with its value and the reason."""
        return [f"{key}: {value!r} ({reason_for(key, value)})" for key, value in self._done.left.items()]

    def differences(self) -> list[str]:
        """Where the spec departs from a key that was carried over, or from a default of NeMo's."""
        return [f"{key}: {how}" for key, how in self._done.differences]
