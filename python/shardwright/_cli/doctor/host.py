"""What ranks need of their host: shared memory, a name, and network interfaces."""

import ipaddress
import os
import shutil
import socket
from collections.abc import Iterator

from shardwright._cli.doctor.finding import Finding

# A container may have only 64 MiB. Our own transport does not use it.
_ENOUGH_SHARED_BYTES = 512 * 2**20


def _check_shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"/dev/shm has {free // 2**20} MiB free"
    if free >= _ENOUGH_SHARED_BYTES:
        return Finding("ok", text)
    return Finding(
        "warning",
        f"{text}, which NCCL and a DataLoader's workers may exhaust.",
        "Start the container with --shm-size=8g, or run: mount -o remount,size=8g /dev/shm",
    )


def _check_name() -> Finding:
    name = socket.gethostname()
    remedy = (
        "For a job on several hosts, give the name this host's address in /etc/hosts, or set "
        "GLOO_SOCKET_IFNAME to its interface and pass torchrun --local-addr."
    )
    try:
        addresses = sorted({str(entry[4][0]) for entry in socket.getaddrinfo(name, None)})
    except (OSError, UnicodeError):
        return Finding("warning", f"The host's name, {name}, does not resolve.", remedy)
    text = f"The host's name, {name}, resolves to {', '.join(addresses)}"
    if all(ipaddress.ip_address(address).is_loopback for address in addresses):
        return Finding("note", f"{text}, which other hosts cannot reach.", remedy)
    return Finding("ok", text)


def _check_interfaces() -> Iterator[Finding]:
    names = [name for _, name in socket.if_nameindex()]
    yield Finding("ok", f"Network interfaces: {', '.join(names)}")
    for chosen in os.environ.get("GLOO_SOCKET_IFNAME", "").split(","):
        if chosen and chosen not in names:
            text = f"GLOO_SOCKET_IFNAME names {chosen}, which this host does not have."
            yield Finding("fault", text, "Set it to one of the above, or unset it.")


def check_host() -> Iterator[Finding]:
    yield _check_shared_memory()
    yield _check_name()
    yield from _check_interfaces()
