"""The network interfaces on which gloo and NCCL listen."""

import os

import psutil

# With every worker on one machine, they have no reason to listen anywhere else.
LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def set_gloo_interface(address: str) -> None:
    """Have gloo listen on the interface with this address. It would go by the host name, which may mean loopback."""
    for interface, addresses in psutil.net_if_addrs().items():
        if address in (each.address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
