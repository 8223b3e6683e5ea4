"""A stand-in for Mooncake's transfer engine: bytes cross between two processes by TCP, on loopback."""

import ctypes
import importlib.util
import random
import socket
import struct
import sys
import threading
from contextlib import suppress
from types import ModuleType, SimpleNamespace

HOST = "127.0.0.1"
COPY = struct.Struct("QQ")  # an address and a length; a length of 0 ends a batch


class LoopbackTransfers:
    """Copies only from and to memory that was registered, as RDMA would."""

    def initialize(self, *_):
        self.regions, self.listener = {}, socket.create_server((HOST, 0))
        threading.Thread(target=self.serve, daemon=True).start()
        return 0

    def get_rpc_port(self):
        return self.listener.getsockname()[1]

    def batch_register_memory(self, addresses, lengths):
        self.regions.update(zip(addresses, lengths, strict=True))
        return 0

    def batch_unregister_memory(self, addresses):
        for address in addresses:
            del self.regions[address]
        return 0

    def registered(self, address, length):
        return any(start <= address <= start + size - length for start, size in list(self.regions.items()))

    def batch_transfer_sync_write(self, peer, sources, targets, lengths):
        if not all(map(self.registered, sources, lengths)):
            return -1
        copies = zip(sources, targets, lengths, strict=True)
        payload = b"".join(COPY.pack(to, length) + ctypes.string_at(at, length) for at, to, length in copies if length)
        with socket.create_connection((HOST, int(peer.rpartition(":")[2]))) as link:
            link.sendall(payload + COPY.pack(0, 0))
            return 0 if link.recv(1) == b"\1" else -1

    def send_probe(self, peer):
        return self.batch_transfer_sync_write(peer, [], [], [])

    def serve(self):
        while True:
            link, _ = self.listener.accept()
            with link, link.makefile("rb") as stream, suppress(OSError, struct.error):
                while True:
                    address, length = COPY.unpack(stream.read(COPY.size))
                    if not length or not self.registered(address, length):
                        break
                    stream.readinto((ctypes.c_char * length).from_address(address))
                link.sendall(b"\0" if length else b"\1")


def install():
    modules = {"mooncake": {}, "mooncake.engine": {"TransferEngine": LoopbackTransfers}}
    if importlib.util.find_spec("prometheus_client") is None:  # The Mooncake back end keeps one metric.
        modules["prometheus_client"] = {"Counter": lambda *_, **__: SimpleNamespace(inc=lambda: None)}
    for name, contents in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)


def free_ports(count):
    """Below the range that the system deals out, where any connection could take one before its server does."""
    ports, port = [], random.SystemRandom().randrange(20_000, 30_000)
    while len(ports) < count:
        with suppress(OSError), socket.create_server((HOST, port := port + 1)):
            ports.append(port)
    return ports
