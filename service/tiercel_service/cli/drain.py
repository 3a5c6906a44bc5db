"""`tiercel drain`."""

from typing import Annotated

import typer

from tiercel_service.cli.common import CommandFailed


def drain(seconds: Annotated[int, typer.Option(min=1, help="How long the jobs have.")] = 570) -> None:
    """Have the jobs on this machine's Ray node save and leave it, and wait until they have."""
    from tiercel.ray_cluster.drain import drain_this_node

    if not drain_this_node(seconds):
        raise CommandFailed(f"the node is still in use after {seconds} s")
