"""Limits through a whole keyhatch with two workers. Each request has its own connection, so both serve."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.harness.origin import Answer, Origin
from tests.harness.programs import eventually
from tests.harness.stack import Stack, refusal
from tests.harness.workers import wait_for_workers

POLICY = """
version: 1
tools:
  hourly: {limits: {requests: 25/h}, allow: &api [{host: api.test, methods: [GET, POST]}]}
  counted: {limits: {requests: 40/task}, allow: *api}
  pair: {limits: {concurrent: 2}, allow: *api}
  thrifty: {limits: {upload: 100KB, download: 100KB}, allow: *api}
  pooled: {shared_limits: {requests: 10/h}, allow: *api}
  mixed:
    allow:
      - {host: api.test, methods: [GET]}
      - {name: comment, host: api.test, methods: [POST], limits: {requests: 2/task}}
"""
FINISH, BEGUN = threading.Event(), threading.Event()


def large():
    yield b"x" * 10_000
    BEGUN.wait(60)
    yield from [b"x" * 10_000] * 30


def answer(request):
    if request.path.startswith("/slow"):
        FINISH.wait(60)
    return Answer(large()) if request.path == "/large" else Answer()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings = {"proxy": {"workers": 2}}
    with Stack(tmp_path_factory.mktemp("limits"), POLICY, {"api.test": Origin(answer)}, settings) as stack:
        wait_for_workers(stack)
        yield stack


def client_of(task):
    return task.client(base_url="https://api.test", limits=httpx.Limits(max_keepalive_connections=0))


def race(task, path, times):
    client = client_of(task)
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(client.get, [path] * times))


def arrived(stack, path):
    return [request for request in stack.origins["api.test"].requests if request.path == path]


def test_a_rate_lets_exactly_its_burst_through_and_says_when_to_retry(stack):
    refused = [response for response in race(stack.task("hourly"), "/hourly", 40) if refusal(response)]
    assert len(arrived(stack, "/hourly")) == 25
    assert {(it.status_code, it.json()["error"]["rule"]) for it in refused} == {(429, "hourly/limits")}
    assert all(0 < int(it.headers["Retry-After"]) <= 144 for it in refused)


def test_a_shared_rate_is_one_for_all_tasks(stack):
    for _ in range(3):
        race(stack.task("pooled"), "/pooled", 6)
    assert len(arrived(stack, "/pooled")) == 10


def test_a_rules_limit_leaves_the_other_rules_alone(stack):
    client = client_of(stack.task("mixed"))
    answers = [client.post("/mixed") for _ in range(3)] + [client.get("/mixed")]
    assert [refusal(it) for it in answers] == [None, None, "budget_exceeded", None]
    assert answers[2].json()["error"]["rule"] == "mixed/comment"


def test_no_more_requests_are_open_at_once_than_allowed(stack):
    client = client_of(stack.task("pair"))
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(client.get, "/slow") for _ in range(2)]
        eventually(lambda: len(arrived(stack, "/slow")) == 2)
        refusals = {refusal(client.get("/third")) for _ in range(6)}
        FINISH.set()
    assert refusals == {"rate_limited"}
    assert not arrived(stack, "/third")
    assert [future.result().status_code for future in held] == [200, 200]
    eventually(lambda: client.get("/third").status_code == 200)


def test_an_upload_past_the_budget_never_completes(stack):
    client = client_of(stack.task("thrifty"))
    assert client.post("/upload", content=b"x" * 60_000).status_code == 200
    assert refusal(client.post("/upload", content=iter([b"x" * 10_000] * 6))) == "budget_exceeded"
    assert sum(request.complete for request in arrived(stack, "/upload")) == 1
    assert sum(len(request.body) for request in arrived(stack, "/upload")) <= 100_000


def test_urls_and_headers_count_as_upload(stack):
    client = client_of(stack.task("thrifty"))
    for _ in range(15):
        client.get("/smuggle", params={"q": "x" * 5_000}, headers={"X-More": "x" * 5_000})
    assert len(arrived(stack, "/smuggle")) == 9


def test_a_download_past_the_budget_is_cut_and_does_not_look_complete(stack):
    received = 0
    with (
        pytest.raises(httpx.TransportError),
        client_of(stack.task("thrifty")).stream("GET", "/large") as response,
    ):
        for piece in response.iter_raw():
            received += len(piece)
            BEGUN.set()
    assert 0 < received <= 100_000


def test_a_budget_is_exact_across_a_restart(stack):
    task = stack.task("counted")
    race(task, "/counted", 6)
    stack.stop()
    stack.start()
    refusals = {refusal(response) for response in race(task, "/counted", 45)}
    assert refusals == {None, "budget_exceeded"}
    assert len(arrived(stack, "/counted")) == 40
