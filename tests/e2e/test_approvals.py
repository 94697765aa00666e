"""Approvals through a whole keyhatch with two workers."""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.harness.git import GitServer, commit, git
from tests.harness.http2 import H2Answer, H2Origin
from tests.harness.origin import Origin
from tests.harness.pki import Pki
from tests.harness.programs import eventually
from tests.harness.stack import Stack, refusal
from tests.harness.workers import wait_for_workers

POLICY = """
version: 1
credentials:
  bank: {from_env: BANK_KEY, hosts: [api.test], inject: {header: Authorization, value: "Bearer {value}"}}
tools:
  clerk:
    allow:
      - {name: remove, host: api.test, methods: [DELETE], credential: bank}
      - {name: shell, host: api.test, methods: [GET], websocket: true, approval: required}
      - {host: rpc.test, methods: [POST, DELETE]}
      - name: refund
        host: api.test
        methods: [POST]
        action: payment
        approval: {unless: {body: {amount: {max: 5000}}}}
  coder:
    allow:
      - {host: git.test, methods: [GET]}
      - {name: push, host: git.test, methods: [POST], paths: ["/*/git-receive-pack"], approval: required}
      - {host: git.test, methods: [POST], paths: ["/*/git-upload-pack"]}
"""
BANK_KEY = "bank-" + os.urandom(12).hex()


@contextmanager
def keyhatch(folder, hold):
    origins = {"api.test": Origin(), "git.test": Origin(GitServer(folder / "repositories"))}
    settings = {"proxy": {"workers": 2}, "broker": {"grace": "30s"}, "approvals": {"hold": hold}}
    pki = Pki(folder / "pki")
    with (
        H2Origin(lambda request: H2Answer([b"ok"]), pki.server_context("rpc.test")) as rpc,
        Stack(folder, POLICY, origins | {"rpc.test": rpc}, settings, {"BANK_KEY": BANK_KEY}, pki) as stack,
    ):
        yield stack


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """Holds a request for longer than any test takes."""
    with keyhatch(tmp_path_factory.mktemp("patient"), "5m") as stack:
        yield stack


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    with keyhatch(tmp_path_factory.mktemp("hasty"), "200ms") as stack:
        wait_for_workers(stack)
        yield stack


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(50)
    yield pool.submit
    pool.shutdown(wait=False)


def client_of(task):
    return task.client(base_url="https://api.test", limits=httpx.Limits(max_keepalive_connections=0))


def pending(task):
    query = {"state": "pending", "task": task.id}
    return eventually(lambda: task.stack.api().get("/v1/approvals", params=query).json()["approvals"])


def decide(task, verb, **body):
    [approval] = pending(task)
    return (
        task.stack.api().post(f"/v1/approvals/{approval['id']}/{verb}", json=body).raise_for_status().json()
    )


def arrived(stack, path):
    return [request for request in stack.origins["api.test"].requests if request.path == path]


def test_nothing_is_dialled_or_minted_until_a_held_request_is_approved(patient, background):
    task, origin = patient.task("clerk", subject="ann"), patient.origins["api.test"]
    connections = origin.connections
    held = background(client_of(task).delete, "/held?force=1")
    [approval] = pending(task)
    assert (origin.connections, task.show()["credentials"]) == (connections, [])
    assert [approval[name] for name in ("subject", "tool", "action", "method", "url")] == [
        "ann", "clerk", "delete", "DELETE", "https://api.test/held?force=1"
    ]  # fmt: skip
    decide(task, "approve")
    assert held.result().status_code == 200
    assert [request.headers["Authorization"] for request in arrived(patient, "/held")] == [
        f"Bearer {BANK_KEY}"
    ]
    assert task.requests()[0]["approval"] == approval["id"]


def test_fifty_racing_retries_of_one_approved_request_reach_the_origin_once(hasty, background):
    task = hasty.task("clerk")
    client = client_of(task)
    first = client.delete("/race")
    assert (first.status_code, refusal(first)) == (403, "approval_pending")
    assert decide(task, "approve")["id"] in first.text
    retries = [background(client.delete, "/race", headers={"X-Request-Id": str(n)}) for n in range(50)]
    assert sorted(refusal(retry.result()) or "" for retry in retries) == ["", *["approval_pending"] * 49]
    assert len(arrived(hasty, "/race")) == 1


def test_a_changed_request_does_not_pass_under_the_approval(hasty):
    task = hasty.task("clerk")
    client = client_of(task)
    client.post("/exact", json={"amount": 6000})
    decide(task, "approve")
    changed = [
        client.post("/exact", json={"amount": 60000}),
        client.post("/exact?again", json={"amount": 6000}),
        client.post("/exact", json={"amount": 6000}, headers={"Account": "other"}),
        client_of(hasty.task("clerk")).post("/exact", json={"amount": 6000}),
    ]
    assert {refusal(response) for response in changed} == {"approval_pending"}
    assert client.post("/exact", json={"amount": 6000}).status_code == 200
    assert [json.loads(request.body) for request in arrived(hasty, "/exact")] == [{"amount": 6000}]


def test_the_approver_sees_and_approves_what_will_be_sent(hasty):
    task = hasty.task("clerk")
    dropped = {"X-HTTP-Method-Override": "GET", "Proxy-Authorization": task.authorization()}
    client_of(task).delete("/seen?_method=GET", headers=dropped | {"Authorization": "signed once"})
    approval = decide(task, "approve")
    assert client_of(task).delete("/seen", headers={"Authorization": "signed again"}).status_code == 200
    [request] = arrived(hasty, "/seen")
    assert approval["url"] == f"https://api.test{request.target}"
    sent = {name.lower() for name in request.headers} - {"host", "authorization", "content-length"}
    assert {name for name, _ in approval["headers"]} == sent


def test_trailers_which_no_approver_sees_are_not_sent_under_an_approval(hasty):
    task = hasty.task("clerk")

    def send(method):
        tunnel = task.tunnel("rpc.test")
        head = b"%b / HTTP/1.1\r\nHost: rpc.test\r\nTE: trailers\r\nTransfer-Encoding: chunked" % method
        tunnel.sendall(head + b"\r\n\r\n1\r\na\r\n0\r\nX-Force: yes\r\n\r\n")
        return int(tunnel.recv(65536)[9:12])

    assert (send(b"POST"), send(b"DELETE")) == (200, 403)
    decide(task, "approve")
    assert send(b"DELETE") == 200
    assert [request.trailers for request in hasty.origins["rpc.test"].requests] == [{"x-force": "yes"}, {}]


def test_a_small_refund_passes_and_a_large_one_is_shown_redacted(hasty):
    task, token = hasty.task("clerk"), "ghp_" + os.urandom(18).hex()
    assert client_of(task).post("/refunds", json={"amount": 5000}).status_code == 200
    assert (
        refusal(client_of(task).post("/refunds", json={"amount": 5001, "note": token})) == "approval_pending"
    )
    [approval] = pending(task)
    assert ("5001" in approval["preview"], token in approval["preview"]) == (True, False)
    assert len(arrived(hasty, "/refunds")) == 1


def test_a_denial_reaches_the_held_request_with_its_reason(patient, background):
    task = patient.task("clerk")
    held = background(client_of(task).delete, "/denied")
    decide(task, "deny", reason="wrong project")
    for response in (held.result(), client_of(task).delete("/denied")):
        assert (refusal(response), "wrong project" in response.text) == ("approval_denied", True)
    assert not arrived(patient, "/denied")


def test_a_client_that_has_left_causes_no_request_and_keeps_its_approval(patient):
    task = patient.task("clerk")
    request = b"DELETE /left HTTP/1.1\r\nHost: api.test\r\n\r\n"
    with task.tunnel("api.test") as tunnel:
        tunnel.sendall(request)
        pending(task)
    task.requests()
    approval = decide(task, "approve")
    with task.tunnel("api.test") as tunnel:
        assert patient.api().get(f"/v1/approvals/{approval['id']}").json()["state"] == "approved"
        assert not arrived(patient, "/left")
        tunnel.sendall(request)
        assert tunnel.recv(100).startswith(b"HTTP/1.1 200")
    assert len(arrived(patient, "/left")) == 1


def test_the_end_of_the_task_answers_a_held_request(patient, background):
    task = patient.task("clerk")
    held = background(client_of(task).delete, "/ended")
    pending(task)
    task.end()
    assert refusal(held.result()) == "task_ended"
    assert not arrived(patient, "/ended")


def test_a_sandbox_can_wait_for_the_decision(patient, background):
    task = patient.task("clerk")
    held = background(client_of(task).delete, "/awaited")
    [approval] = pending(task)
    url = f"http://keyhatch.internal/approvals/{approval['id']}"
    waiting = background(task.client().get, url)
    assert refusal(patient.task("clerk").client().get(url)) == "bad_request"
    assert refusal(task.client().get(url + "x" * 300)) == "bad_request"
    decide(task, "deny")
    assert "denied" in waiting.result().text
    held.result()


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_of_one_megabyte_is_held_whole_and_one_byte_more_is_too_large(hasty, chunked):
    task, path = hasty.task("clerk"), f"/large-{chunked}"

    def send(size):
        return client_of(task).request(
            "DELETE", path, content=iter([b"x" * size]) if chunked else b"x" * size
        )

    assert refusal(send(1_000_001)) == "body_too_large"
    assert refusal(send(1_000_000)) == "approval_pending"
    assert decide(task, "approve")["truncated"]
    assert send(1_000_000).status_code == 200
    assert [len(request.body) for request in arrived(hasty, path)] == [1_000_000]


def test_a_large_push_needs_one_approval_for_its_refs_and_none_for_its_probe(hasty, tmp_path):
    task, origin = hasty.task("coder"), hasty.origins["git.test"]
    origin.handler.create("app")
    env, before = task.env(HOME=str(tmp_path)), origin.handler.refs("app")
    git("clone", "https://git.test/app.git", cwd=tmp_path, env=env)
    commit(tmp_path / "app", "large.bin", os.urandom(3_000_000))
    head = git("rev-parse", "HEAD", cwd=tmp_path / "app").stdout.strip()

    refused = git("push", cwd=tmp_path / "app", env=env, check=False)
    assert refused.returncode != 0
    assert not [request for request in origin.requests if request.path.endswith("/git-receive-pack")]
    assert origin.handler.refs("app") == before
    approval = decide(task, "approve")
    assert approval["id"] in refused.stderr
    assert approval["preview"].startswith("refs/heads/main: update") and approval["preview"].endswith(head)
    git("push", cwd=tmp_path / "app", env=env)
    assert origin.handler.refs("app")["refs/heads/main"] == head


def test_the_commands_list_show_widen_and_deny(hasty):
    task = hasty.task("clerk", subject="[bold]ann")
    client = client_of(task)
    client.request("DELETE", "/cli/1", content=b"\x1b[2Jclean\nstate       approved")
    [approval] = pending(task)
    listing, shown = (
        hasty.cli("approvals", "list", "--task", task.id),
        hasty.cli("approvals", "show", approval["id"]),
    )
    assert all(
        text in listing.stdout for text in (approval["id"], "[bold]ann", "DELETE https://api.test/cli/1")
    )
    assert "| \\x1b[2Jclean\n| state       approved" in shown.stdout

    assert "clerk/remove" in hasty.cli("approvals", "approve", approval["id"], "--for", "10m").stdout
    assert client.delete("/cli/2").status_code == 200
    assert json.loads(hasty.cli("approvals", "deny", approval["id"], "--json").stdout)["state"] == "denied"
    assert refusal(client.delete("/cli/3")) == "approval_pending"
    late = hasty.cli("approvals", "approve", approval["id"])
    assert (late.returncode, "already denied" in late.stderr) == (1, True)


def test_a_websocket_can_be_approved_although_each_handshake_has_a_new_key(hasty):
    task = hasty.task("clerk")
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}

    def handshake():
        key = base64.b64encode(os.urandom(16)).decode()
        return client_of(task).get("/shell", headers=upgrade | {"Sec-WebSocket-Key": key})

    assert refusal(handshake()) == "approval_pending"
    decide(task, "approve")
    assert refusal(client_of(task).get("/shell")) == "approval_pending"
    handshake()
    assert [request.headers["Upgrade"] for request in arrived(hasty, "/shell")] == ["websocket"]


def test_a_held_request_and_its_approval_outlast_a_killed_broker(patient, background):
    task = patient.task("clerk")
    held = background(client_of(task).delete, "/restart")
    before = pending(task)
    [broker] = patient.children("broker")
    broker.kill()
    eventually(lambda: patient.children("broker") not in ([], [broker]))
    patient.wait_until_ready()
    assert pending(task) == before
    decide(task, "approve")
    assert held.result().status_code == 200
    assert len(arrived(patient, "/restart")) == 1
