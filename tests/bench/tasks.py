"""Whether tasks cost anything: a request's CPU among many live ones, and memory as they come and go.

python -m tests.bench.tasks [FRACTION of the full size, which takes several minutes]
"""

import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness.origin import Origin
from tests.harness.stack import Stack, Task

LIVE_TASKS, RULES = 10_000, 10_000
PASSING_TASKS, REQUESTS_EACH = 2_000, 100
ROUNDS, REQUESTS_A_ROUND = 7, 1_500
FLAT = 1.05


def main():
    fraction = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
    with tempfile.TemporaryDirectory() as folder, stack_in(Path(folder, "small"), 10) as small:
        live, rules = int(LIVE_TASKS * fraction), int(RULES * fraction)
        with stack_in(Path(folder, "large"), rules) as large:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda _: make_known(start(large)), range(live - 1)))
            compare_cpu(small, large, f"{live:,} live tasks and {rules:,} rules")
        follow_memory(small, int(PASSING_TASKS * fraction))


def stack_in(folder, rules):
    others = [{"host": f"host-{n}.test", "methods": ["GET"]} for n in range(rules - 1)]
    rule = {"host": "api.test", "methods": ["GET"], "credential": "api"}
    inject = {"header": "Authorization", "value": "Bearer {value}"}
    policy = {
        "version": 1,
        "credentials": {"api": {"from_env": "API_TOKEN", "hosts": ["api.test"], "inject": inject}},
        "tools": {"reader": {"limits": {"requests": "1000000/task"}, "allow": [*others, rule]}},
    }
    return Stack(folder, json.dumps(policy), {"api.test": Origin()}, env={"API_TOKEN": "bench-" + "5ec7" * 8})


def start(stack):
    return Task(stack, stack.api().post("/v1/tasks", json={"tools": ["reader"], "ttl": "1h"}).json())


def make_known(task):
    """One request, so that the worker holds the task, its credential and its allowance."""
    send(task, 1)


def send(task, count):
    with task.tunnel("api.test") as tunnel:
        for _ in range(count):
            tunnel.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
            answer = tunnel.recv(4096)
            assert answer.startswith(b"HTTP/1.1 200"), answer
            while not answer.endswith((b"\r\n\r\nok", b"0\r\n\r\n")):
                answer += tunnel.recv(4096) or sys.exit("the tunnel was closed")
    task.stack.origins["api.test"].requests.clear()


def compare_cpu(small, large, name):
    tasks = [start(small), start(large)]
    rounds = [[cpu_for_a_request(task) for task in tasks] for _ in range(ROUNDS + 1)][1:]
    few, many = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"CPU for a request, broker included: {many:.0f} µs with {name}, {few:.0f} µs with one and ten: "
        f"{many / few:.2f}x (target 1.2x: {'met' if many / few <= 1.2 else 'missed'})"
    )


def cpu_for_a_request(task):
    processes = task.stack.children("broker") + task.stack.children("worker")
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    send(task, REQUESTS_A_ROUND)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / REQUESTS_A_ROUND * 1e6


def follow_memory(stack, count):
    def live_and_end(_):
        task = start(stack)
        send(task, REQUESTS_EACH)
        task.end()

    processes = {part: stack.children(part)[0] for part in ("worker", "broker")}
    sizes = {part: [] for part in processes}
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5):  # the first fifth is the warm-up
            list(pool.map(live_and_end, range(count // 5)))
            for part, process in processes.items():
                sizes[part].append(process.memory_info().rss / 1e6)
    for part, seen in sizes.items():
        print(
            f"The {part}'s RSS over {count:,} tasks and {count * REQUESTS_EACH:,} requests, at each fifth: "
            f"{', '.join(f'{size:.1f}' for size in seen)} MB "
            f"(target {FLAT}x the first: {'met' if seen[-1] <= seen[0] * FLAT else 'missed'})"
        )


if __name__ == "__main__":
    main()
