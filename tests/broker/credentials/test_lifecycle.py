"""The life of a credential in one broker, against real Vault, under the policy that is printed for it."""

import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.broker import RunningBroker
from tests.harness.lending import (
    ask,
    borrow,
    database_credential,
    leases,
    policy_with,
    recorded,
    refusal,
    shown,
    states,
)
from tests.harness.origin import Answer
from tests.harness.programs import eventually
from tests.harness.vault import database_users

CREDENTIALS = {
    "static": {"vault": {"kv": "secret/app"}},
    "rotated": {"vault": {"kv": "secret/rotated"}},
    "old": {"vault": {"kv": "legacy/app"}},
    "nested": {"vault": {"kv": "team/kv/app"}},
    "customer": {"vault": {"kv": "secret/customers/{customer}/api"}},
    "own": {"vault": {"token": ["reports"]}},
    "signed": {
        "vault": {"write": "transit/hmac/key", "data": {"input": "{text}"}},
        "inject": {"header": "X-Signature", "value": "{hmac}"},
    },
    "db": database_credential("app"),
    "brief": database_credential("brief"),
    "capped": database_credential("capped"),
    "stubborn": {**database_credential("app"), "vault": {"read": "database/creds/app", "revocable": False}},
    "misspelt": {"vault": {"read": "database/creds/app"}},
}
PARAMS = {"customer": {"customer": "*"}, "signed": {"text": "*"}}
POLICY = policy_with(PARAMS, **CREDENTIALS)
VALUE = secrets.token_hex(16)


@pytest.fixture(scope="module")
def broker(tmp_path_factory, vault, postgres, front):
    vault.write("sys/mounts/legacy", type="kv")
    vault.write("sys/mounts/team/kv", type="kv-v2")
    vault.write("sys/mounts/transit", type="transit")
    vault.write("transit/keys/key")
    vault.put("secret/app", token=VALUE, note="not for the proxy")
    brief_login = {"token_ttl": "3s", "token_max_ttl": "5s"}
    section = vault.admit(POLICY, role=brief_login, address=front.address, token_ttl="4s", refresh="2s")
    with RunningBroker(tmp_path_factory.mktemp("broker"), POLICY, {"vault": section}) as broker:
        yield broker


@pytest.fixture
def pool():
    with ThreadPoolExecutor(20) as pool:
        yield pool


def test_nothing_is_minted_until_it_is_asked_for(broker, front):
    task = broker.task("db")
    assert broker.end(task)["credentials"] == []
    assert front.calls("", task.id) == []


def test_a_static_secret_is_withdrawn_and_its_token_revoked(broker, vault):
    task = broker.task("static")
    assert borrow(broker, task) == {"token": VALUE}
    assert states(shown(broker, task)) == ["active"]
    assert len(vault.task_tokens(task.id)) == 1
    ended = broker.end(task)
    assert (ended["state"], states(ended)) == ("ended", ["withdrawn"])
    assert vault.task_tokens(task.id) == []
    assert refusal(broker, task)["code"] == "task_ended"


def test_kv_version_1_and_a_last_newline(broker, vault):
    vault.write("legacy/app", token=f"{VALUE}\r\n")
    assert borrow(broker, broker.task("old")) == {"token": VALUE}


def test_a_mount_with_a_slash_works_and_an_error_names_the_api_path(broker, vault):
    task = broker.task("nested")
    assert refusal(broker, task)["code"] == "credential_unavailable"
    assert "GET team/kv/data/app: Vault answered 404" in leases(broker, task)[0]["error"]
    assert (shown(broker, task)["credentials"], vault.task_tokens(task.id)) == ([], [])
    vault.write("team/kv/data/app", data={"token": VALUE})
    assert borrow(broker, broker.task("nested")) == {"token": VALUE}


def test_params_select_one_customers_secret(broker, vault):
    for name in ("ann", "bob"):
        vault.put(f"secret/customers/{name}/api", token=f"key-of-{name}")
    for name in ("ann", "bob"):
        assert borrow(broker, broker.task("customer", params={"customer": name})) == {
            "token": f"key-of-{name}"
        }


@pytest.mark.parametrize("value", ["..", "ann/../bob", "ann%2f..%2fbob", "ann/api?", "*", "+", "{customer}"])
def test_a_param_cannot_lead_to_another_path(broker, value):
    body = {"tools": ["customer"], "params": {"customer": value}}
    assert broker.api().post("/v1/tasks", json=body).status_code == 422


def test_a_tool_cannot_borrow_anothers_credential(broker, front):
    task = broker.task("static")
    assert "not used by any rule" in refusal(broker, task, "db")["message"]
    assert front.calls("", task.id) == []


def test_a_vault_token_has_its_policies_and_dies_at_the_end(broker, vault):
    task = broker.task("own")
    token = borrow(broker, task)["token"]
    found = vault.write("auth/token/lookup", token=token)["data"]
    assert (found["policies"], found["orphan"]) == (["reports"], True)
    assert states(broker.end(task)) == ["revoked"]
    assert not vault.accepts(token)


def test_a_write_sends_its_data_and_what_has_no_lease_is_never_called_revoked(broker, vault):
    task = broker.task("signed", params={"text": "YWJj"})
    assert borrow(broker, task) == vault.write("transit/hmac/key", input="YWJj")["data"]
    assert states(broker.end(task)) == ["expires"]


def test_a_lease_is_minted_once_however_many_race_and_is_gone_when_end_returns(broker, postgres, front, pool):
    task = broker.task("db")
    (user,) = set(pool.map(lambda _: borrow(broker, task)["username"], range(20)))
    assert len(front.calls("database/creds", task.id)) == 1
    assert user in database_users(postgres)
    assert states(broker.end(task)) == ["revoked"]
    assert user not in database_users(postgres)
    assert [call.path for call in front.calls("revoke", task.id)] == [
        "/v1/sys/leases/revoke",
        "/v1/auth/token/revoke-accessor",
    ]
    assert recorded(broker, task) == ["active", "revoked"]


def test_what_is_marked_irrevocable_expires_at_a_stated_time(broker):
    task = broker.task("stubborn")
    borrow(broker, task)
    (credential,) = broker.end(task)["credentials"]
    assert credential["state"] == "expires"
    assert credential["expires_at"] is not None


def test_a_lease_that_lacks_the_field_is_revoked_at_once_and_retries_do_not_flood(broker, postgres, front):
    before, task, start = database_users(postgres), broker.task("misspelt"), time.monotonic()
    assert {refusal(broker, task)["code"] for _ in range(20)} == {"credential_unavailable"}
    assert len(front.calls("database/creds", task.id)) <= 1 + (time.monotonic() - start)
    lease = leases(broker, task)[0]
    assert lease["state"] == "revoked"
    assert "no field token" in lease["error"]
    assert database_users(postgres) <= before


def test_a_task_outlives_the_first_ttl_of_its_token_its_lease_and_the_brokers_login(broker, postgres, front):
    """The one lease is renewed. The other cannot be, and is replaced. Neither is ever lent dead."""
    renewed, replaced = broker.task("brief"), broker.task("capped")
    users, until = {renewed.id: set(), replaced.id: set()}, time.monotonic() + 6
    while time.monotonic() < until:
        for task in (renewed, replaced):
            asked, lent = time.monotonic(), ask(broker, task).raise_for_status().json()
            users[task.id].add(user := lent["fields"]["username"])
            assert user in database_users(postgres) or time.monotonic() > asked + lent["usable_for"]
        time.sleep(0.2)
    assert len(users[renewed.id]) == 1
    assert len(users[replaced.id]) > 1
    assert len(front.calls("approle/login")) > 1
    assert set(states(broker.end(renewed)) + states(broker.end(replaced))) == {"revoked"}
    assert not database_users(postgres) & (users[renewed.id] | users[replaced.id])


def test_no_token_is_made_to_outlast_its_task_and_expiry_revokes(broker, postgres, front):
    task = broker.task("db", ttl="3s")
    user = borrow(broker, task)["username"]
    eventually(lambda: shown(broker, task)["state"] == "ended")
    assert user not in database_users(postgres)
    (creation,) = front.calls("auth/token/create", task.id)
    assert json.loads(creation.body)["ttl"] in {"1s", "2s", "3s"}
    assert front.calls("renew", task.id) == []


def test_a_token_follows_its_task_when_that_is_renewed(broker, vault, front):
    task = broker.task("own", ttl="3s")
    borrow(broker, task)
    broker.api().post(f"/v1/tasks/{task.id}/renew", json={"ttl": "5m"}).raise_for_status()
    renewal = eventually(lambda: front.calls("renew-accessor", task.id))[0]
    assert json.loads(renewal.body)["increment"] == "4s"
    assert vault.accepts(borrow(broker, task)["token"])


def test_a_token_that_an_admin_revokes_is_replaced(broker, vault):
    task = broker.task("own")
    vault.write("auth/token/revoke", token=borrow(broker, task)["token"])
    eventually(lambda: vault.accepts(borrow(broker, task)["token"]))
    assert states(broker.end(task)) == ["revoked", "revoked"]


def test_a_rotated_secret_is_in_use_within_the_refresh_time(broker, vault):
    vault.put("secret/rotated", token="first")
    task = broker.task("rotated")
    lent = ask(broker, task).json()
    assert lent["usable_for"] <= 2
    vault.put("secret/rotated", token="second")
    time.sleep(lent["usable_for"])
    assert borrow(broker, task) == {"token": "second"}
    assert vault.call("DELETE", "secret/data/rotated").is_success
    eventually(lambda: ask(broker, task).status_code != 200)
    assert states(broker.end(task)) == ["withdrawn"]


@pytest.mark.parametrize("after", [False, True], ids=["before Vault reads", "after Vault has read"])
def test_an_end_that_races_a_read_waits_for_it(broker, vault, postgres, front, pool, after):
    before, task = database_users(postgres), broker.task("db")
    read = front.hold("database/creds", task.id, after=after)
    borrowing = pool.submit(ask, broker, task)
    read.wait()
    ending = pool.submit(broker.end, task)
    eventually(lambda: shown(broker, task)["state"] == "revoking")
    assert front.calls("revoke", task.id) == []
    read.release()
    assert states(ending.result()) == ["revoked"]
    assert "fields" not in borrowing.result().json()
    assert database_users(postgres) <= before
    assert vault.task_tokens(task.id) == []


def test_a_read_whose_answer_is_lost_is_unconfirmed(broker, postgres, front, pool):
    before, task = database_users(postgres), broker.task("db")
    front.hold("database/creds", task.id, after=True).release(drop=True)
    assert refusal(broker, task)["code"] == "credential_unavailable"
    assert states(broker.end(task)) == ["unconfirmed"]
    eventually(lambda: database_users(postgres) <= before)


def test_revocation_is_pending_while_the_database_is_down_and_is_retried(broker, postgres):
    task = broker.task("db")
    user = borrow(broker, task)["username"]
    postgres.stop()
    try:
        ended = broker.end(task)
        assert broker.core.metrics.get_sample_value("keyhatch_leases", {"state": "pending"}) >= 1
    finally:
        postgres.start()
    assert (ended["state"], states(ended)) == ("revoking", ["pending"])
    eventually(lambda: shown(broker, task)["state"] == "ended")
    assert user not in database_users(postgres)
    assert recorded(broker, task) == ["active", "pending", "revoked"]


def test_a_standby_that_is_behind_is_asked_again(broker, front):
    front.answer("secret/data/app", *[Answer.json({"errors": ["required index state not present"]}, 412)] * 2)
    assert borrow(broker, broker.task("static")) == {"token": VALUE}


def test_a_slow_engine_stalls_neither_the_api_nor_other_credentials(broker, front, pool):
    stuck = [broker.task("db") for _ in range(12)]
    holds = [front.hold("database/creds", task.id) for task in stuck]
    waiting = [pool.submit(borrow, broker, task) for task in stuck]
    eventually(lambda: sum(hold.reached.is_set() for hold in holds) >= 4)
    other = broker.task("static")
    assert borrow(broker, other) == {"token": VALUE}
    assert states(broker.end(other)) == ["withdrawn"]
    assert not any(future.done() for future in waiting)
    for hold in holds:
        hold.release()
    assert len({future.result()["username"] for future in waiting}) == len(stuck)
    list(pool.map(broker.end, stuck))


def test_changing_a_credential_revokes_its_leases_and_no_others(broker, postgres):
    changed, kept = broker.task("db"), broker.task("own")
    user, token = borrow(broker, changed)["username"], borrow(broker, kept)
    broker.set_policy(policy_with(PARAMS, **CREDENTIALS | {"db": database_credential("app") | {"env": "DB"}}))
    eventually(lambda: states(shown(broker, changed)) == ["revoked"])
    assert user not in database_users(postgres)
    assert borrow(broker, changed)["username"] != user
    assert borrow(broker, kept) == token
    broker.set_policy(POLICY)


def test_vaults_audit_log_names_the_task_the_tool_and_the_subject(broker, vault):
    entries = vault.audit()
    for tool, path in (("static", "secret/data/app"), ("db", "database/creds/app")):
        task = broker.task(tool, subject="ann@example.test")
        borrow(broker, task)
        reads = [e for e in entries() if e["type"] == "response" and e["request"]["path"] == path]
        assert reads[-1]["auth"]["metadata"] == {"task": task.id, "tool": tool, "subject": "ann@example.test"}
        broker.end(task)


def test_no_secret_and_no_token_is_stored(broker, front):
    password = borrow(broker, broker.task("db"))["password"]
    borrow(broker, broker.task("static"))
    stored = b"".join(path.read_bytes() for path in broker.settings.state_dir.rglob("*") if path.is_file())
    tokens = {request.headers["X-Vault-Token"] for request in front.requests} - {None}
    assert b"database/creds/app/" in stored
    assert [value for value in (password, VALUE, *tokens) if value.encode() in stored] == []


def test_the_kill_switch_leaves_nothing_in_vault(broker, vault, postgres):
    borrow(broker, broker.task("db"))
    broker.api().post("/v1/tasks/end", json={"all": True}).raise_for_status()
    assert (vault.task_tokens(), vault.leases("database/creds"), database_users(postgres)) == ([], [], set())
