"""Just enough of ggml's RPC protocol to be a wrong client of a worker, or a stock server, and to count bytes."""

import json
import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from support import ROOT

ALLOC_BUFFER, GRAPH_COMPUTE, HELLO, DEVICE_COUNT, MESSAGE = 0, 10, 14, 15, 31
STREAMED, REMOTE = 1 << 30, 1 << 29
TENSOR = struct.Struct("<QIQ4I4II16ii10QQQQ64si")
CAPABILITIES = bytes(24)


def upstream(header, pattern):
    return re.search(pattern, (ROOT / "vendor/llama.cpp/ggml/include" / header).read_text(), re.DOTALL)[1]


def op(name):
    return re.findall(r"(?m)^ +GGML_OP_(\w+)", upstream("ggml.h", r"enum ggml_op \{(.*?)\}")).index(name)


def tensor(number=0, kind=0, shape=(1, 1, 1, 1), operation=0, flags=0, handle=0, source=0):
    fields = [number, kind, 0, *shape, 4, 4, 4, 4, operation, *[0] * 15, handle, flags, source, *[0] * 9]
    return TENSOR.pack(*fields, 0, 0, 0, b"", 0)


def read_exactly(connection, count):
    data = connection.recv(count, socket.MSG_WAITALL) if count else b""
    if len(data) < count:
        raise ConnectionError
    return data


def read_sized(connection):
    while (size := struct.unpack("<Q", read_exactly(connection, 8))[0]) == 2**64 - 1:
        pass
    return read_exactly(connection, size)


def sized(data):
    return struct.pack("<Q", len(data)) + data


class Client:
    """Raises ConnectionError once the worker has hung up."""

    def __init__(self, worker):
        self.connection = socket.create_connection(("127.0.0.1", worker.port))
        self.send(HELLO, CAPABILITIES)
        read_sized(self.connection)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def send(self, command, data):
        self.connection.sendall(bytes([command]) + sized(data))

    def ask(self, action, **fields):
        self.send(MESSAGE, b"\1" + tensor() + json.dumps({"do": action, **fields}).encode())
        return json.loads(read_sized(self.connection))

    def compute(self, node, *others):
        """The node's number is 1."""
        self.send(GRAPH_COMPUTE, struct.pack("<IQIQI", 0, 0, 1, 1, 1 + len(others)) + b"".join([node, *others]))


@contextmanager
def listening(serve):
    """Yields an address on loopback, where each connection goes to `serve` on a thread of its own."""

    def quietly(connection):
        with connection, suppress(OSError):
            serve(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=quietly, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def as_stock_server(connection):
    version = [int(upstream("ggml-rpc.h", rf"RPC_PROTO_{part}_VERSION +(\d+)")) for part in ("MAJOR", "MINOR", "PATCH")]
    replies = {HELLO: bytes([*version, 0]) + CAPABILITIES, DEVICE_COUNT: struct.pack("<I", 1), 11: bytes(16)}
    while True:
        command = read_exactly(connection, 1)[0]
        read_sized(connection)
        connection.sendall(sized(replies.get(command, struct.pack("<Q", 64))))


class Tunnel:
    """Passes bytes to a worker and back, as SSH would. It breaks once the worker has sent `most_back` of them."""

    def __init__(self, worker, most_back=float("inf")):
        self.port, self.bytes, self.back, self.most_back = worker.port, 0, 0, most_back

    def __call__(self, near):
        def pump(source, sink):
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    self.bytes += len(data)
                    self.back += len(data) * (sink is near)
                    if self.back > self.most_back:
                        break
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(("127.0.0.1", self.port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(far, near), daemon=True).start()
            pump(near, far)
