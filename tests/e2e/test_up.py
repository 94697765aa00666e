"""`keyhatch up` and `keyhatch demo`: starting, restarting and stopping."""

import json
import socket
import stat
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

from tests.harness.origin import Answer, Origin
from tests.harness.programs import KEYHATCH, clean_environment, eventually, need
from tests.harness.stack import Stack

POLICY = """
version: 1
tools:
  agent:
    allow: [{host: api.test, methods: [GET]}]
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings, env = {"proxy": {"workers": 2, "drain_timeout": "20s"}}, {"BROKERS_OWN": "a secret"}
    with Stack(tmp_path_factory.mktemp("up"), POLICY, {"api.test": Origin()}, settings, env) as stack:
        eventually(lambda: "Ready: proxy on" in stack.log.read_text())
        yield stack


def test_state_is_private_to_its_owner(stack):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [stack.state, *stack.state.rglob("*")]}
    assert "admin.key" in modes
    assert {name: oct(mode) for name, mode in modes.items() if mode & 0o077} == {}


def test_workers_get_none_of_the_brokers_environment(stack):
    [broker] = stack.children("broker")
    assert "BROKERS_OWN" in broker.environ()
    assert ["BROKERS_OWN" in worker.environ() for worker in stack.children("worker")] == [False, False]


def test_a_dead_worker_is_replaced(stack):
    dead = stack.children("worker")
    for worker in dead:
        worker.kill()
    eventually(lambda: len(set(stack.children("worker")) - set(dead)) == 2)
    eventually(
        lambda: subprocess.run(curl(), env=stack.task("agent").env(), capture_output=True).stdout == b"ok"
    )


def curl():
    return [need("curl"), "--silent", "https://api.test/"]


def test_sigterm_lets_a_request_finish_and_leaves_nothing_behind(stack):
    task, origin, stopping = stack.task("agent"), stack.origins["api.test"], threading.Event()
    origin.requests.clear()
    origin.handler = lambda request: stopping.wait(60) and Answer(b"finished")
    children = psutil.Process(stack.process.pid).children()
    with subprocess.Popen(curl(), env=task.env(), stdout=subprocess.PIPE) as client:
        eventually(lambda: origin.requests)
        stack.process.terminate()
        eventually(lambda: len(stack.children("worker")) < 2)  # the idle one has gone
        stopping.set()
        assert client.stdout.read() == b"finished"
    assert stack.process.wait(60) == 0
    assert not any(child.is_running() for child in children)
    assert all(json.loads(line)["message"] for line in stack.log.read_text().splitlines())
    stack.start()
    assert [record["outcome"] for record in task.requests()] == ["completed"]


@pytest.mark.parametrize("part", ["proxy", "broker"])
def test_a_port_in_use_is_named(tmp_path, part):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        done = Stack(tmp_path, POLICY, settings={part: {"listen": listen}}).cli("up")
    assert done.returncode == 1
    assert listen in done.stderr
    assert "Traceback" not in done.stderr


def test_a_bad_policy_is_named(tmp_path):
    done = Stack(tmp_path, POLICY.replace("methods", "metods")).cli("up")
    assert done.returncode == 1
    assert "policy.yaml:5" in done.stderr
    assert "Traceback" not in done.stderr


def demo(tmp_path, *programs):
    for program in programs:
        (tmp_path / program).symlink_to(Path(need(program)).resolve())
    env = clean_environment(PATH=str(tmp_path), TMPDIR=str(tmp_path))
    done = subprocess.run([KEYHATCH, "demo"], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(programs)
    return done.stdout


def test_the_demo_holds_with_vault(tmp_path):
    told = demo(tmp_path, "curl", "sh", "vault")
    assert "ok: Vault no longer knows it" in told
    assert "left out" not in told


def test_the_demo_says_what_it_left_out_without_vault(tmp_path):
    assert "Two steps were left out" in demo(tmp_path, "curl", "sh")
