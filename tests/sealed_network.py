"""Moves the test process into a network namespace that has only loopback.

Left alone, Ray contacts cloud metadata addresses and a usage server. Tiercel turns that off and a test traces
it, but a regression must not be able to reach anything. Every process that a test starts inherits the seal.
"""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_CAPABILITY_VERSION, _CAP_NET_ADMIN, _CAP_SYS_ADMIN = 0x20080522, 12, 21
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2


def seal_network():
    """Returns whether it worked. It needs root, or user namespaces and a process with one thread."""
    unshare, uid, gid = ctypes.CDLL(None).unshare, os.getuid(), os.getgid()
    try:
        if unshare(_CLONE_NEWNET) != 0:
            if _user_namespace_fails(unshare):
                return False
            _enter_user_namespace(unshare, uid, gid)
        _raise_loopback()
    except OSError:
        return False
    return True


def _enter_user_namespace(unshare, uid, gid):
    if unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
        raise OSError("unshare failed")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _pass_on(_CAP_NET_ADMIN, _CAP_SYS_ADMIN)


def _pass_on(*capabilities):
    """To `ip` and `unshare`, which give Ray's nodes their networks. They hold only inside the new user namespace."""
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    sets[2] = sum(1 << each for each in capabilities)  # the inheritable set
    if libc.capset(header, sets) or any(
        libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, each, 0, 0) for each in capabilities
    ):
        raise OSError("the capabilities cannot be passed on")


def _raise_loopback():
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _user_namespace_fails(unshare):
    """Tried in a child first: some systems grant the namespace but no rights in it, and there is no way back."""
    if (child := os.fork()) == 0:
        try:
            _enter_user_namespace(unshare, os.getuid(), os.getgid())
            _raise_loopback()
        except OSError:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] != 0
