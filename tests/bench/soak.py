"""Whether memory stays flat: 200,000 requests over 2,000 tasks, then 20,000 on one HTTP/2 connection.

python -m tests.bench.soak [SCALE]

It takes several minutes. Flat means that RSS grows by under 5% after the first quarter, the warm-up.
"""

import sys
import tempfile
from pathlib import Path

from tests.harness.http2 import H2Client, H2Origin
from tests.harness.load import HOST, MB, QuickOrigin, at_once, keyhatch, verdict, way_in
from tests.harness.pki import Pki

STAGES = 4


def main():
    scale = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
    tasks, streams = int(2000 * scale), int(20_000 * scale)
    with tempfile.TemporaryDirectory() as name:
        pki = Pki(Path(name) / "pki")
        origin = QuickOrigin(pki.server_context(HOST))
        with (
            H2Origin(tls=pki.server_context(HOST)) as h2,
            keyhatch(Path(name), pki, [origin.port, h2.port]) as ours,
        ):
            print(f"{tasks * 100:,} requests over {tasks:,} tasks")
            watch(ours, lambda: at_once(lambda _: one_task(ours, origin), range(tasks // STAGES)))
            print(f"{streams:,} requests on one HTTP/2 connection")
            way = way_in(ours.task("bench", ttl="1h"), h2.port)
            way.trust.set_alpn_protocols(["h2"])
            with H2Client(way.tunnel(), f"{HOST}:{h2.port}") as client:
                watch(ours, lambda: many_streams(client, h2, streams // STAGES))


def one_task(ours, origin):
    way = way_in(task := ours.task("bench"), origin.port)
    with way.tunnel() as wire:
        for _ in range(100):
            way.get(wire, 1000)
    task.end()


def many_streams(client, origin, count):
    for _ in range(count // 10):
        for stream in [client.begin(path="/bytes/2") for _ in range(10)]:
            assert client.response(stream).status == 200
        client.responses.clear()
        origin.requests.clear()


def watch(ours, stage):
    sizes = {part: [] for part in ("worker", "broker")}
    for _ in range(STAGES):
        stage()
        for part, seen in sizes.items():
            seen.append(ours.children(part)[0].memory_info().rss / MB)
    for part, seen in sizes.items():
        figures = ", ".join(f"{size:.1f}" for size in seen)
        print(
            f"  the {part}'s RSS after each quarter: {figures} MB; flat: {verdict(seen[-1] < seen[0] * 1.05)}"
        )


if __name__ == "__main__":
    main()
