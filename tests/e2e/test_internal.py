"""What a sandbox reads about itself at keyhatch.internal."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.origin import Origin
from tests.harness.stack import Stack, refusal

POLICY = """
version: 1
credentials:
  tracker: {from_env: TRACKER, hosts: [api.test], inject: {header: X-Key, value: "{value}"}}
tools:
  triage:
    description: Sorts issues
    params: {repo: "acme/*"}
    limits: {requests: 5/task}
    allow:
      - {host: api.test, methods: [GET, DELETE], paths: ["/repos/{repo}/**"], credential: tracker}
      - name: refund
        host: pay.test
        methods: [POST]
        approval: {unless: {body: {amount: {max: 5000}}}}
  hidden:
    allow: [{host: hidden.test, methods: [GET]}]
deny:
  - host: "*.paste.test"
"""
PAGE = "http://keyhatch.internal/"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder, origins = tmp_path_factory.mktemp("internal"), {"api.test": Origin()}
    with Stack(folder, POLICY, origins, env={"TRACKER": "a-value-of-the-tracker"}) as stack:
        yield stack


@pytest.fixture
def task(stack):
    return stack.task("triage", params={"repo": "acme/web"})


def test_json_says_what_is_allowed_left_and_refused(task):
    client = task.client()
    client.get("https://api.test/repos/acme/web/issues")
    refused = client.get("https://elsewhere.test/a?token=1").json()["error"]
    page = client.get(PAGE).json()
    issues, refund = page["allow"]
    assert (page["task"], page["tool"]) == (task.id, "triage")
    assert 0 < page["seconds_left"] <= 900
    assert (issues["paths"], issues["credential"], issues["approval"]) == (
        ["/repos/acme/web/**"],
        True,
        ["DELETE"],
    )
    assert refund["approval_unless"] == {"body": {"amount": {"max": 5000}}}
    assert [rule["hosts"] for rule in page["deny"]] == [["*.paste.test"]]
    assert [limit["left"] for limit in page["limits"]] == [4]
    [recent] = page["refusals"]
    assert recent.items() >= (refused | {"host": "elsewhere.test", "path": "/a"}).items()


def test_text_is_fit_for_a_system_prompt(task):
    client = task.client()
    client.get("https://elsewhere.test/")
    text = client.get(PAGE + "prompt").text
    assert "as the tool triage (Sorts issues)" in text
    assert (
        "- GET, DELETE to https://api.test at /repos/acme/web/**. The proxy adds the credential. DELETE"
        in text
    )
    assert "- GET elsewhere.test/: triage may not reach elsewhere.test." in text
    assert "Do not retry it or look for a way around it" in text
    assert client.get(PAGE, headers={"Accept": "text/plain"}).text.startswith("Your network access")


def test_it_tells_nothing_of_other_tools_tasks_or_sources(stack, task):
    stack.task("hidden").client().get("https://theirs.test/")
    page = task.client().get("https://keyhatch.internal/").text
    assert "api.test" in page
    assert not any(word in page for word in ("hidden", "theirs", "TRACKER", "a-value", task.token()))


def test_a_task_that_reads_it_in_a_flood_is_paced(task):
    client, started = task.client(), time.monotonic()
    with ThreadPoolExecutor(21) as pool:
        assert {page.status_code for page in pool.map(client.get, [PAGE] * 21)} == {200}
    assert time.monotonic() - started >= 1


def test_it_is_refused_like_anything_else(task):
    client = task.client()
    assert refusal(client.post(PAGE)) == "method_not_allowed"
    assert refusal(client.get(PAGE + "v1/tasks")) == "path_not_allowed"
    task.end()
    assert refusal(client.get(PAGE)) == "task_ended"
