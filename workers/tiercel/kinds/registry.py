"""Maps a name in a spec to its kind. No entry point is looked up until an installed kind is asked something."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tiercel.kinds.block import BlockKind
from tiercel.kinds.installed import InstalledBlockKind, InstalledOptimizerKind
from tiercel.kinds.optimizer import OptimizerKind, OptimizerSettings

if TYPE_CHECKING:
    from tiercel.spec.model import ModelSpec

BLOCKS = {
    "recurrent": "tiercel.kinds.recurrent:Recurrent",
    "attention": "tiercel.kinds.attention:Attention",
    "global_attention": "tiercel.kinds.attention:GlobalAttention",
    "gated_delta": "tiercel.kinds.gated_delta:GatedDelta",
}
OPTIMIZERS = {
    "adamw": "tiercel.kinds.adamw:AdamW",
    "muon": "tiercel.kinds.muon:Muon",
}


def block_kind(name: str, model: "ModelSpec") -> BlockKind:
    """Give the kind of block with that name, for a model. Any name that is not built in is taken as installed."""
    return resolve_name(BLOCKS[name])(name, model) if name in BLOCKS else InstalledBlockKind(name, model, BLOCKS)


def optimizer_kind(spec: OptimizerSettings) -> OptimizerKind:
    """Give the kind of the spec's optimizer. Any name that is not built in is taken as installed."""
    name = spec.name
    return resolve_name(OPTIMIZERS[name])(spec) if name in OPTIMIZERS else InstalledOptimizerKind(spec, OPTIMIZERS)
