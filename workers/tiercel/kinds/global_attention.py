"""`global_attention`: a query sees every earlier token of its document."""

from collections.abc import Iterable

from tiercel.kinds.attention import Attention


class GlobalAttention(Attention):
    @property
    def window(self) -> None:
        return None

    def export_obstacles(self) -> Iterable[str]:
        yield "global attention"
