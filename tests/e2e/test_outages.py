"""The short form of `tests.bench.outages`: one broker, one proxy, PostgreSQL and Vault are killed in turn."""

import pytest

from tests.harness.outages import Outages
from tests.harness.programs import eventually

pytestmark = pytest.mark.timeout(480)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Outages(tmp_path_factory.mktemp("cluster")) as run:
        cluster = run.cluster
        with run.load():
            for part in (cluster.brokers[0], cluster.proxies[1], cluster.postgres, cluster.vault):
                run.outage(part, seconds=0.5)
        run.wind_up()
        yield run


def test_no_refused_request_reached_the_origin(run):
    assert {"ok", "path_not_allowed", "lost"} <= set(run.answers.values())
    assert run.refused_but_received() == []


def test_no_limit_was_exceeded(run):
    assert sum(code == "budget_exceeded" for code in run.answers.values()) > 2
    assert run.over_their_limit() == {}


def test_every_request_that_the_origin_saw_is_on_the_record_once_and_the_chain_verifies(run):
    eventually(lambda: run.not_recorded_once() == [])
    assert run.verified_chain().history_changed == []


def test_no_lease_or_token_is_left(run):
    assert len({request.headers["Authorization"] for request in run.origin.requests}) > 10
    eventually(lambda: run.left_in_vault() == [])


def test_a_task_ended_on_one_broker_is_cut_on_every_proxy(run):
    assert run.cut() > 0
