"""A cluster under steady load while its parts are killed in turn, judged by what the origin received."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import httpx

from keyhatch.broker.audit.verify import verify
from keyhatch.broker.client import BrokerError
from tests.harness.cluster import Cluster
from tests.harness.origin import Answer, Origin
from tests.harness.programs import eventually
from tests.harness.record import exported, records, trusted

LIMIT, TRIES = 6, 10  # for each short task
LONG_LIMIT = 20  # for the one task that lives through every outage
POLICY = f"""
version: 1
credentials:
  database:
    vault: {{read: database/creds/app}}
    hosts: [api.test]
    inject: {{basic: {{username: "{{username}}", password: "{{password}}"}}}}
tools:
  short:
    limits: {{requests: {LIMIT}/task}}
    allow: [{{host: api.test, methods: [GET], paths: ["/allowed/**"], credential: database}}]
  long:
    limits: {{requests: {LONG_LIMIT}/task}}
    allow: [{{host: api.test, methods: [GET], paths: ["/allowed/**"]}}]
  listener:
    allow: [{{host: api.test, methods: [GET], paths: ["/stream/**"]}}]
"""


class Outages(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._over = threading.Event()
        self.origin = self.enter_context(Origin(self._answer))
        self.cluster = self.enter_context(Cluster(folder, POLICY, self.origin))
        self.callback(self._over.set)
        self._clients = [self.cluster.client(index) for index in range(2)]
        self._numbers = count()
        self.answers = {}  # from each path that was asked for to the refusal's code, "ok", or "lost"
        self.long_task = self._clients[0].start_task(["long"])

    @contextmanager
    def load(self):
        stop = threading.Event()
        with ThreadPoolExecutor() as pool:
            senders = [pool.submit(self._run_tasks, index, stop) for index in range(2)]
            try:
                yield
            finally:
                stop.set()
            for sender in senders:
                sender.result()

    def outage(self, part, seconds):
        """Kill it, leave it dead for a while, start it, and wait for requests to get through again."""
        self._wait_for_traffic()
        self.spend(3)
        part.kill()
        time.sleep(seconds)
        part.start()
        self._wait_for_traffic()

    def spend(self, requests):
        """From the long task's limit, on both proxies."""
        with self.cluster.sandbox(self.long_task, 0) as a, self.cluster.sandbox(self.long_task, 1) as b:
            return [self._get((a, b)[number % 2], "allowed", self.long_task) for number in range(requests)]

    def wind_up(self):
        """Use up the long task's limit, end every task, and wait until the brokers say that all are over."""
        eventually(lambda: self.spend(2) == ["budget_exceeded"] * 2)
        self.cluster.api(0).post("/v1/tasks/end", json={"all": True}).raise_for_status()
        eventually(lambda: all(task.state == "ended" for task in self._clients[1].list_tasks()))

    def cut(self):
        """Seconds from asking one broker to end the other's task, until both proxies have cut it."""
        task, opened = self._clients[0].start_task(["listener"]), threading.Barrier(3, timeout=60)

        def listen(proxy):
            with self.cluster.sandbox(task, proxy) as sandbox:
                try:
                    with sandbox.stream("GET", f"https://api.test/stream/{task.id}/{proxy}") as response:
                        response.raise_for_status()
                        opened.wait()
                        response.read()
                except (httpx.RemoteProtocolError, httpx.ReadError):
                    return time.perf_counter()
            raise AssertionError("the stream was not cut")

        with ThreadPoolExecutor() as pool:
            listeners = [pool.submit(listen, proxy) for proxy in range(2)]
            opened.wait()
            asked = time.perf_counter()
            self._clients[1].end_task(task.id)
            return max(listener.result() for listener in listeners) - asked

    def received(self):
        return [request.path for request in self.origin.requests]

    def refused_but_received(self):
        stopped = ("path_not_allowed", "budget_exceeded", "credential_unavailable", "unauthenticated")
        return [
            path for path in self.received() if "/forbidden/" in path or self.answers.get(path) in stopped
        ]

    def over_their_limit(self):
        counts = Counter(path.split("/")[2] for path in self.received())
        return {
            task: n for task, n in counts.items() if n > (LONG_LIMIT if task == self.long_task.id else LIMIT)
        }

    def not_recorded_once(self):
        counts = Counter(record["path"] for record in records(self.cluster.api(1), decision="allow"))
        return [path for path in self.received() if counts[path] != 1]

    def verified_chain(self):
        return verify(exported(self.cluster.api(0)), trusted(self.cluster.api(1)))

    def left_in_vault(self):
        return self.cluster.vault.leases("database/creds/app") + self.cluster.vault.task_tokens()

    def _run_tasks(self, index, stop):
        while not stop.wait(0.1):
            with (
                suppress(BrokerError),
                self._clients[index].task(["short"]) as task,
                self.cluster.sandbox(task, 0) as a,
                self.cluster.sandbox(task, 1) as b,
            ):
                for number in range(TRIES):
                    self._get((a, b)[number % 2], "forbidden" if number in (2, 3) else "allowed", task)
                    stop.wait(0.03)

    def _get(self, sandbox, kind, task):
        path = f"/{kind}/{task.id}/{next(self._numbers)}"
        try:
            self.answers[path] = sandbox.get(f"https://api.test{path}").headers.get(
                "X-Keyhatch-Refusal", "ok"
            )
        except httpx.TransportError:
            self.answers[path] = "lost"
        return self.answers[path]

    def _wait_for_traffic(self):
        before = len(self.origin.requests)
        eventually(lambda: len(self.origin.requests) >= before + 2 * LIMIT, timeout=120)

    def _answer(self, request):
        def endless():
            yield b"open\n"
            self._over.wait()

        return Answer(endless() if request.path.startswith("/stream") else b"ok")
