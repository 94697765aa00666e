"""How long a dynamic credential takes to arrive and to go, through a whole keyhatch on loopback.

Each round is a new task on a new connection, with a PostgreSQL user from Vault's database engine.
"""

import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

from tests.harness.lending import database_credential, policy_with, states
from tests.harness.origin import Answer, Origin
from tests.harness.postgres import Postgres
from tests.harness.stack import Stack
from tests.harness.vault import DevVault, database_users

POLICY = policy_with(db=database_credential("app"))
TARGETS = {"first request, with minting": 100, "open stream cut after end": 100, "revocation confirmed": 250}
WARM_UP = 3


def main(rounds=100):
    over = threading.Event()

    def endless():
        yield b"first event\n"
        over.wait()

    origin = Origin(lambda request: Answer(endless() if request.path == "/stream" else b"ok"))
    with tempfile.TemporaryDirectory() as folder, DevVault(folder) as vault, Postgres() as postgres:
        vault.mount_database(postgres, app={"default_ttl": "10m"})
        settings = {"vault": vault.admit(POLICY)}
        with Stack(Path(folder) / "stack", POLICY, {"api.test": origin}, settings) as stack:
            try:
                samples = [one_round(stack, postgres) for _ in range(WARM_UP + rounds)][WARM_UP:]
            finally:
                over.set()
    for (name, target), times in zip(TARGETS.items(), zip(*samples, strict=True), strict=True):
        median, p95 = statistics.median(times), statistics.quantiles(times, n=20, method="inclusive")[-1]
        verdict = "met" if p95 < target else "missed"
        print(f"{name}: median {median:.0f} ms, p95 {p95:.0f} ms of {rounds} (target {target} ms: {verdict})")


def one_round(stack, postgres):
    task = stack.task("db")
    with httpx.Client(proxy=task.proxy_url(), verify=task.trust, trust_env=False, timeout=60) as client:
        start = time.perf_counter()
        client.get("https://api.test/").raise_for_status()
        first = time.perf_counter() - start
        assert len(database_users(postgres)) == 1
        with client.stream("GET", "https://api.test/stream") as response, ThreadPoolExecutor(1) as pool:
            next(events := response.iter_raw())
            cut = pool.submit(moment_of_cut, events)
            start = time.perf_counter()
            ended = task.end()
            confirmed = time.perf_counter() - start
    assert (states(ended), database_users(postgres)) == (["revoked"], set())
    return first * 1000, (cut.result() - start) * 1000, confirmed * 1000


def moment_of_cut(events):
    with suppress(httpx.TransportError):
        list(events)
        raise AssertionError("the stream ended as if it were complete")
    return time.perf_counter()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
