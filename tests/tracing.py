"""Which addresses a process and all its descendants talk to or listen on, from their system calls."""

import ipaddress
import re
import shutil

from tests.support import require


def traced(log):
    """A prefix for a command."""
    require(shutil.which("strace"), "strace is not installed")
    calls = "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-yy", "-s", "0", "-e", calls, "-e", "signal=none", "-o", log]


def _is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def addresses(log):
    """(call, address) for every destination, and for every socket that listens."""
    for line in log.read_text().splitlines():
        if destination := re.search(r' (connect|send\w+)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', line):
            yield destination[1], destination[2]
        elif listener := re.search(r" listen\(\d+<TCP(?:v6)?:\[\[?([0-9a-f.:]+?)\]?:\d+\]>", line):
            yield "listen", listener[1]


def assert_only_loopback(log):
    found = list(addresses(log))
    assert {"connect", "listen"} <= {call for call, _ in found}, "the trace saw no networking at all"
    assert [(call, address) for call, address in found if not _is_loopback(address)] == []
