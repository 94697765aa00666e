"""A worker's peak memory behind slow peers and idle tunnels, and how long it delays a streamed event.

python -m tests.bench.memory [SCALE]
"""

import resource
import ssl
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.harness.http2 import H2Client, H2Origin
from tests.harness.load import HOST, MB, Pace, QuickOrigin, at_once, keyhatch, pieces, verdict, way_in
from tests.harness.origin import Answer
from tests.harness.pki import Pki
from tests.harness.wire import ScriptedOrigin, Wire

MOST_MB = 150
MOST_DELAY_MS = 5


class SlowH2Origin(H2Origin):
    def __init__(self, tls):
        super().__init__(self._answer, tls)
        self.pace, self.taken = Pace(), 0

    def take(self, received, data):
        self.taken += len(data)
        self.pace(len(data))

    def _answer(self, request):
        return Answer(pieces(int(request.path.rpartition("/")[2])) if request.method == "GET" else b"")


def main():
    scale = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
    size, tunnels = int(1000 * scale) * MB, int(1000 * scale)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pki = Pki(folder / "pki")
        origins = QuickOrigin(), SlowH2Origin(None), ScriptedOrigin(send_events)
        for origin in origins:
            origin.tls = pki.server_context(HOST)
            stack.callback(origin.close)
        ours = stack.enter_context(keyhatch(folder, pki, [origin.port for origin in origins]))
        task, [worker] = ours.task("bench"), ours.children("worker")
        h1, h2, events = (way_in(task, origin.port) for origin in origins)
        h2 = replace(h2, trust=ssl.create_default_context(cadata=task.started["ca_pem"]))  # for its own ALPN
        transfers = {
            "HTTP/1.1": partial(transfer_http1, h1, origins[0], size),
            "HTTP/2": partial(transfer_http2, h2, origins[1], size),
        }

        report_delay(events, origins[2].port, pki)
        print(f"A worker's RSS is {worker.memory_info().rss / MB:.0f} MB at rest. Its peak, with")
        for label, transfer in transfers.items():
            with peak(worker, f"{size // MB:,} MB to a slow reader and to a slow origin on {label}"):
                transfer()
        with peak(worker, f"{tunnels:,} idle tunnels that have each been used"):
            stack.enter_context(idle_tunnels(h1, tunnels))
        for label, transfer in transfers.items():
            with peak(worker, f"those tunnels, and the transfers on {label} again"):
                transfer()


@contextmanager
def peak(worker, label):
    """Sampled every 10 ms."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(worker.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    most = max(*samples, worker.memory_info().rss) / MB
    print(f"  {label}: {most:.0f} MB (under {MOST_MB}): {verdict(most < MOST_MB)}", flush=True)


@contextmanager
def idle_tunnels(way, count):
    def used_once(_):
        way.get(wire := way.tunnel(), 1000)
        return wire

    wires = at_once(used_once, range(count))
    yield
    for wire in wires:
        wire.sock.close()


def transfer_http1(way, origin, size):
    origin.pace = Pace()
    with way.tunnel() as down, way.tunnel() as up:
        at_once(lambda work: work(), [lambda: way.get(down, size, Pace()), lambda: way.post(up, size)])


def transfer_http2(way, origin, size):
    def download(client):
        stream, pace, left = client.begin(path=f"/bytes/{size}"), Pace(), size
        while stream not in client.over and not client.closed:
            client.step()
            response = client.responses[stream]
            left -= len(response.body)
            pace(len(response.body))
            response.body, response.frames = b"", []
        assert left == 0

    def upload(client):
        stream = client.begin("POST", "/sink", {"content-type": "text/plain"}, end=False)
        for piece in pieces(size):
            client.send(stream, piece)
        client.send(stream, b"", end=True)
        assert (client.response(stream).status, origin.taken) == (200, size)

    def run(work):
        with H2Client(way.tunnel(), f"{HOST}:{way.origin_port}") as client:
            work(client)

    origin.pace, origin.taken = Pace(), 0
    way.trust.set_alpn_protocols(["h2"])
    at_once(run, [download, upload])


def send_events(wire):
    wire.until(b"\r\n\r\n")
    wire.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    for _ in range(200):
        time.sleep(0.005)
        event = b'data: {"sent": %d}\n\n' % time.perf_counter_ns()
        wire.send(b"%x\r\n%s\r\n" % (len(event), event))


def delays(wire, port):
    with wire:
        wire.send(f"GET /events HTTP/1.1\r\nHost: {HOST}:{port}\r\n\r\n".encode())
        for _ in range(200):
            sent = int(wire.until(b"}\n\n").rpartition(b'"sent": ')[2][:-3])
            yield (time.perf_counter_ns() - sent) / 1e6


def report_delay(way, port, pki):
    direct = Wire.to(port).secure(ssl.create_default_context(cafile=pki.ca_file), HOST)
    bare, through = statistics.median(delays(direct, port)), statistics.median(delays(way.tunnel(), port))
    print(f"An event arrives in {through:.2f} ms at the median, and in {bare:.2f} ms with no proxy")
    print(f"  delay under {MOST_DELAY_MS} ms: {verdict(through - bare < MOST_DELAY_MS)}")


if __name__ == "__main__":
    main()
