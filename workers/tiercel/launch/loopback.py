"""With every worker on one machine, gloo and NCCL have no reason to listen anywhere but on loopback."""

LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
