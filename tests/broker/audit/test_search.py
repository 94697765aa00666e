import random
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keyhatch.broker.audit import refusals, search
from keyhatch.broker.keys.store import authenticate
from keyhatch.broker.protocol.audit import AuditQuery
from tests.harness.broker import RunningBroker
from tests.harness.record import allowed, records, refused, ship

POLICY = """
version: 1
tools:
  red: {allow: []}
  blue: {allow: []}
"""
START = datetime(2020, 1, 1, tzinfo=UTC)
MINUTE = timedelta(minutes=1)
HOSTS = ["a.test", "b.test", "c.test"]
PATHS = ["/Plain", "/100%", "/a_b", "/axb", "/é", '/"\\']


@pytest.fixture(scope="module")
def broker(tmp_path_factory, on_each_database):
    with RunningBroker(tmp_path_factory.mktemp("broker"), POLICY, on_each_database()) as broker:
        chance = random.Random(1)
        broker.red, broker.blue = broker.task("red"), broker.task("blue")
        broker.reports = [
            chance.choice([allowed, refused])(
                chance.choice([broker.red, broker.blue, None]),
                time=START + MINUTE / 2 * (2 * number + chance.randint(0, 18)),
                host=chance.choice(HOSTS),
                path=chance.choice(PATHS),
                count=chance.choice([1, 1, 5]),
            )
            for number in range(80)
        ]
        for start in range(0, 80, 7):
            ship(broker, *broker.reports[start : start + 7])
        yield broker


moments = st.integers(-10, 190).map(lambda halves: START + MINUTE / 2 * halves)
queries = st.fixed_dictionaries(
    {"kind": st.just("request"), "limit": st.integers(3, 30), "order": st.sampled_from(["oldest", "newest"])},
    optional={
        "tool": st.sampled_from(["red", "blue"]),
        "host": st.sampled_from(HOSTS),
        "decision": st.sampled_from(["allow", "deny"]),
        "text": st.sampled_from([*PATHS, "/PLAIN", "/%"]),
        "since": moments,
        "until": moments,
    },
)


@given(queries, st.integers(3, 100))
def test_the_pages_together_hold_exactly_what_matches(broker, filters, reach):
    query, found = AuditQuery(**filters), []
    with broker.core.database.read() as connection:
        while True:
            page = search.find(connection, None, query, reach)
            assert len(page.records) <= query.limit
            found += [record.request_id for record in page.records]
            if page.next is None:
                break
            query = query.model_copy(update={"after": page.next})
    expected = [
        report.request_id
        for report in broker.reports
        if all(getattr(query, name) in (None, getattr(report, name)) for name in ("tool", "host", "decision"))
        and (query.text or "").lower() in report.path.lower()
        and (query.since or report.time) <= report.time < (query.until or report.time + MINUTE)
    ]
    assert found == (expected if query.order == "oldest" else expected[::-1])


def test_a_teams_key_reads_only_its_own_tasks_and_cannot_export(broker):
    team = broker.api("auditor", tools=["red"])
    assert {record["task"] for record in records(team)} == {broker.red.id}
    assert records(team, task=broker.blue.id) == []
    assert team.get(f"/v1/tasks/{broker.blue.id}/receipt").status_code == 404
    assert team.get("/v1/audit/export").status_code == 403


def test_an_orchestrator_reads_one_task_at_a_time(broker):
    assert records(broker.api("orchestrator"), task=broker.red.id)
    assert broker.api("orchestrator").get("/v1/audit").status_code == 403


def test_checkpoints_are_listed_only_on_request(broker):
    checkpoint = broker.api().get("/v1/audit/checkpoint").json()
    assert checkpoint in records(broker.api(), kind="checkpoint")
    assert checkpoint not in records(broker.api())


@pytest.mark.parametrize(
    "query", ["decison=deny", "decision=no", "limit=0", "after=-1", f"after={2**63}", "task=", "since=soon"]
)
def test_a_bad_filter_is_named_and_never_ignored(broker, query):
    answer = broker.api().get(f"/v1/audit?{query}")
    assert answer.status_code == 422
    assert answer.json()["error"]["message"].startswith(query.partition("=")[0])


def test_empty_filters_and_extreme_cursors_are_harmless(broker):
    assert records(broker.api(), host="", decision="", after="") == records(broker.api())
    assert records(broker.api(), after=2**63 - 1) == records(broker.api(), after=0, order="newest") == []


def test_refusals_are_counted_by_period_and_by_host_within_the_keys_team(broker):
    since, step = START + 20 * MINUTE, 30 * MINUTE
    own = [r for r in broker.reports if r.decision == "deny" and r.tool == "red" and r.time >= since]
    secret = broker.key("auditor", tools=["red"])
    with broker.core.database.read() as connection:
        key = authenticate(connection, secret)
        periods = refusals.over_time(connection, key, since, step, 4)
        hosts = refusals.by_host(connection, key, since)
    assert [(period.start, period.refusals) for period in periods] == [
        (since + step * n, sum(r.count for r in own if (r.time - since) // step == n)) for n in range(4)
    ]
    by_host = {host: n for host in HOSTS if (n := sum(r.count for r in own if r.host == host))}
    assert [(host.name, host.refusals) for host in hosts] == sorted(
        by_host.items(), key=lambda pair: -pair[1]
    )
