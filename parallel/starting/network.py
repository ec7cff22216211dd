"""Which network interface the ranks talk on."""

import ipaddress
import os
import socket
import sys

import psutil


def choose_interface(one_host: bool, address: str) -> None:
    """`address` is this host's on the route to rank 0."""
    if one_host:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
            "lo0" if sys.platform == "darwin" else "lo"
        )
    elif not _hostname_is_reachable():  # gloo would offer the others what the hostname resolves to
        for interface, addresses in psutil.net_if_addrs().items():
            if address in [entry.address for entry in addresses]:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _hostname_is_reachable() -> bool:
    try:
        addresses = [ipaddress.ip_address(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), None)]
    except OSError:
        return False
    return not any(address.is_loopback or address.is_link_local for address in addresses)
