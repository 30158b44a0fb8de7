"""A TCP proxy on loopback that makes a server seem far away, without limiting its bandwidth.

    python latency.py SERVER_PORT MILLISECONDS

It prints its own port. The first bytes of each request wait for one round trip, and a new
connection waits for another. All other bytes pass at once, inside the kernel, which needs Linux.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time
from collections.abc import Callable

PIPE_BYTES = 1 << 20


def pump(source: socket.socket, sink: socket.socket, on_arrival: Callable[[], None]) -> None:
    outlet, inlet = os.pipe()
    fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with contextlib.suppress(OSError):
        while waiting := os.splice(source.fileno(), inlet, PIPE_BYTES):
            on_arrival()
            while waiting:
                waiting -= os.splice(outlet, sink.fileno(), waiting)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)


def relay(client: socket.socket, port: int, round_trip: float) -> None:
    # In HTTP/1.1, whatever a client sends after the server has spoken starts a new exchange.
    server_has_spoken = threading.Event()
    server_has_spoken.set()

    def delay_a_new_request() -> None:
        if server_has_spoken.is_set():
            time.sleep(round_trip)
            server_has_spoken.clear()

    time.sleep(round_trip)
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=pump, args=(server, client, server_has_spoken.set))
        answers.start()
        pump(client, server, delay_a_new_request)
        answers.join()


def main() -> None:
    port, round_trip = int(sys.argv[1]), float(sys.argv[2]) / 1000
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            client, _ = listener.accept()
            threading.Thread(target=relay, args=(client, port, round_trip), daemon=True).start()


if __name__ == "__main__":
    main()
