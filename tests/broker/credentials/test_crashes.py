"""SIGKILL at each step. A relay before Vault stops each task at its own step, and one kill catches all."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.harness.broker import RunningBroker
from tests.harness.lending import (
    BrokerProcess,
    ask,
    borrow,
    database_credential,
    leases,
    policy_with,
    recorded,
    shown,
    states,
)
from tests.harness.programs import eventually
from tests.harness.vault import database_users

POLICY = policy_with(db=database_credential("app"))

# The call, whether Vault has acted on it when the broker dies, and all that can truly be said afterwards.
MINTING = [
    ("auth/token/create", False, "expires"),
    ("auth/token/create", True, "expires"),
    ("database/creds", False, "unconfirmed"),
    ("database/creds", True, "unconfirmed"),
]
REVOKING = [
    ("sys/leases/revoke", False, "revoked"),
    ("sys/leases/revoke", True, "revoked"),
    ("auth/token/revoke-accessor", False, "revoked"),
    ("auth/token/revoke-accessor", True, "revoked"),
]


@pytest.fixture(scope="module")
def section(vault, postgres, front):
    return vault.admit(POLICY, address=front.address, token_ttl="4s", timeout="60s")


@pytest.fixture(scope="module")
def store(postgres):
    """The brokers' own database."""
    return postgres.new_database()


@pytest.fixture(scope="module")
def survivor(tmp_path_factory, section, store):
    with BrokerProcess(
        tmp_path_factory.mktemp("survivor"), POLICY, {"vault": section, "database": store}
    ) as broker:
        yield broker


@pytest.fixture(scope="module")
def replica(tmp_path_factory, section, store, survivor):
    """The last test kills it."""
    with BrokerProcess(
        tmp_path_factory.mktemp("replica"), POLICY, {"vault": section, "database": store}
    ) as broker:
        yield broker


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def nothing_is_left(vault, postgres):
    return lambda: not (vault.task_tokens() or vault.leases("database/creds") or database_users(postgres))


def kill_at_every_step(broker, front, pool):
    """Gives each task, and the state that its credential must come to."""
    lent = broker.task("db")
    borrow(broker, lent)
    expected, holds, calls = [(lent, "revoked")], [], []
    for step in MINTING + REVOKING:
        (path, after, state), task = step, broker.task("db")
        if step in REVOKING:
            borrow(broker, task)
        holds.append(front.hold(path, task.id, after=after))
        calls.append(pool.submit(broker.end if step in REVOKING else partial(ask, broker), task))
        holds[-1].wait()
        expected.append((task, state))
    assert not any(call.done() for call in calls)
    broker.kill()
    for hold in holds:
        hold.release(drop=True)
    return expected


def check_recovery(broker, expected, nothing_is_left):
    """No task is ended meanwhile: what a dead broker left is found without being asked for."""
    for task, state in expected:
        eventually(lambda task=task: leases(broker, task)[0]["state"] not in {"minting", "active", "pending"})
        assert states(shown(broker, task)) == recorded(broker, task)[-1:] == [state]
    eventually(nothing_is_left)
    for task, _ in expected[-len(REVOKING) :]:
        eventually(lambda task=task: shown(broker, task)["state"] == "ended")
    interrupted, _ = expected[len(MINTING)]
    borrow(broker, interrupted)
    assert states(broker.end(interrupted)) == ["unconfirmed", "revoked"]


def test_a_broker_that_is_restarted_finishes_what_it_left(tmp_path, section, front, pool, nothing_is_left):
    with BrokerProcess(tmp_path, POLICY, {"vault": section}) as broker:
        expected = kill_at_every_step(broker, front, pool)
        broker.start()
        check_recovery(broker, expected, nothing_is_left)


def test_with_no_broker_left_the_leases_go_with_their_tokens(
    tmp_path, section, vault, front, pool, nothing_is_left
):
    with BrokerProcess(tmp_path, POLICY, {"vault": section}) as broker:
        kill_at_every_step(broker, front, pool)
    assert all(token["ttl"] <= 4 for token in vault.task_tokens())
    eventually(nothing_is_left)  # the leases' own TTL is ten minutes


def test_a_lease_that_cannot_be_written_down_is_revoked_and_never_lent(
    tmp_path, section, postgres, front, pool, nothing_is_left
):
    url = postgres.new_database()
    name = url.rpartition("/")[2]
    with RunningBroker(tmp_path, POLICY, {"vault": section, "database": url}) as broker:
        task = broker.task("db")
        read = front.hold("database/creds", task.id, after=True)
        borrowing = pool.submit(ask, broker, task)
        read.wait()
        postgres.sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        postgres.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        read.release()
        assert borrowing.result().status_code == 503
        assert nothing_is_left()
        postgres.sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        eventually(lambda: shown_or_nothing(broker, task) == ["unconfirmed"])


def shown_or_nothing(broker, task):
    answer = broker.api().get(f"/v1/tasks/{task.id}")
    return answer.is_success and states(answer.json())


def test_each_broker_mints_its_own_lease_and_any_revokes_them_all(survivor, replica, front, nothing_is_left):
    task = replica.task("db")
    assert borrow(replica, task) != borrow(survivor, task)
    eventually(lambda: len(front.calls("renew-accessor", task.id)) >= 2)
    assert states(survivor.end(task)) == ["revoked", "revoked"]
    assert nothing_is_left()


def test_a_broker_that_was_taken_for_dead_revokes_the_lease_that_it_wakes_up_with(
    survivor, replica, front, pool, nothing_is_left
):
    task = replica.task("db")
    read = front.hold("database/creds", task.id, after=True)
    borrowing = pool.submit(ask, replica, task)
    read.wait()
    replica.signal(signal.SIGSTOP)
    try:
        eventually(lambda: states(shown(survivor, task)) == ["unconfirmed"])
    finally:
        read.release()
        replica.signal(signal.SIGCONT)
    assert "fields" not in borrowing.result().json()
    eventually(lambda: states(shown(survivor, task)) == ["revoked"])
    assert nothing_is_left()


def test_another_broker_finishes_for_one_that_dies_for_good(survivor, replica, front, pool, nothing_is_left):
    check_recovery(survivor, kill_at_every_step(replica, front, pool), nothing_is_left)
