"""Credentials from real Vault, through a whole keyhatch, to real Consul, moto and an origin that echoes."""

import base64
import hashlib
import json
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError

from tests.harness.aws import Moto
from tests.harness.consul import Consul
from tests.harness.front import Front
from tests.harness.lending import states
from tests.harness.origin import Answer, Origin
from tests.harness.pki import Pki
from tests.harness.programs import eventually, need
from tests.harness.stack import Stack, refusal
from tests.harness.vault import DevVault

POLICY = """
version: 1
credentials:
  catalog:
    vault: {read: consul/creds/readonly}
    hosts: ["consul.test:8501"]
    inject: {header: X-Consul-Token, value: "{token}"}
    env: CONSUL_HTTP_TOKEN
  aws-user: &aws
    vault: {read: aws/creds/user}
    hosts: [s3.test, sts.test]
    inject: {aws_sigv4: {}}
    env: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
  aws-session: {<<: *aws, vault: {write: aws/sts/session}}
  header: &static
    vault: {kv: secret/app}
    hosts: [api.test]
    inject: {header: Authorization, value: "Bearer {token}"}
    env: API_TOKEN
  basic: {<<: *static, inject: {basic: {username: "{user}", password: "{token}"}}}
  query: {<<: *static, inject: {query: key, value: "{token}"}}
  rotating: {<<: *static, vault: {kv: secret/rotating}}
  own: {<<: *static, vault: {token: [reports]}}
tools:
  catalog:
    allow: [{host: "consul.test:8501", methods: [GET], paths: [/v1/**], credential: catalog}]
  aws-user:
    allow: [{host: [s3.test, sts.test], methods: [GET, PUT, POST], credential: aws-user}]
  aws-session:
    allow: [{host: [s3.test, sts.test], methods: [GET, PUT, POST], credential: aws-session}]
  header:
    allow:
      - {host: api.test, methods: [GET, POST], credential: header}
      - {host: other.test, methods: [GET]}
  basic: {allow: [{host: api.test, methods: [GET], credential: basic}]}
  query: {allow: [{host: api.test, methods: [GET], credential: query}]}
  rotating: {allow: [{host: api.test, methods: [GET, POST], credential: rotating}]}
  own: {allow: [{host: api.test, methods: [GET], credential: own}]}
"""
SECRET = f"{secrets.token_hex(12)}+/="

BOTO3 = """
import hashlib, json, os, sys
import boto3

s3 = boto3.client("s3", endpoint_url="https://s3.test", region_name="us-east-1")
key, body = sys.argv[1], os.urandom(300_000)
s3.put_object(Bucket="reports", Key=key, Body=body, Metadata={"note": "two  spaces"})
assert s3.get_object(Bucket="reports", Key=key)["Body"].read() == body
listed = [item["Key"] for item in s3.list_objects_v2(Bucket="reports")["Contents"]]
caller = boto3.client("sts", endpoint_url="https://sts.test", region_name="us-east-1").get_caller_identity()
print(json.dumps({"sha256": hashlib.sha256(body).hexdigest(), "listed": listed, "arn": caller["Arn"]}))
"""


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with DevVault(tmp_path_factory.mktemp("vault")) as vault:
        vault.put("secret/app", user="robot", token=SECRET)
        yield vault


@pytest.fixture(scope="module")
def front(vault):
    with Front(vault.port) as front:
        yield front


@pytest.fixture(scope="module")
def consul(tmp_path_factory, vault, pki):
    with Consul(tmp_path_factory.mktemp("consul"), pki.issue("consul.test")) as consul:
        consul.mount(vault)
        yield consul


@pytest.fixture(scope="module")
def moto(tmp_path_factory, vault):
    with Moto(tmp_path_factory.mktemp("moto")) as moto:
        moto.mount(vault)
        yield moto


@pytest.fixture(scope="module")
def api(vault):
    def answer(request):
        if request.path == "/alive":
            return Answer(status=200 if vault.accepts(request.headers["Authorization"].split()[1]) else 401)
        if request.path == "/away":
            return Answer(status=302, headers={"Location": "https://other.test/"})
        earlier = [received.headers["Authorization"] for received in origin.requests]
        return Answer.json({"target": request.target, "seen": earlier})

    return (origin := Origin(answer))


@pytest.fixture(scope="module")
def stack(tmp_path_factory, vault, front, consul, moto, api, pki):
    aws = Front(moto.port)
    origins = {"consul.test:8501": consul.https_port, "s3.test": aws, "sts.test": aws, "api.test": api}
    settings = {"vault": vault.admit(POLICY, address=front.address, token_ttl="4s", refresh="4s")}
    folder = tmp_path_factory.mktemp("stack")
    with Stack(folder, POLICY, origins | {"other.test": Origin()}, settings, pki=pki) as stack:
        yield stack


def run(task, *command):
    done = subprocess.run(command, env=task.env(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_consul_token_works_through_the_proxy_and_consul_refuses_it_after_the_end(stack, consul):
    task = stack.task("catalog")
    get = f'{need("curl")} -sSf -H "X-Consul-Token: $CONSUL_HTTP_TOKEN" https://consul.test:8501/v1/'
    assert run(task, "sh", "-c", f"{get}kv/catalog/answer?raw") == "42"
    (token,) = consul.tokens()
    assert consul.accepts(token)
    about_itself = run(task, "sh", "-c", f"{get}acl/token/self")
    assert "SecretID" in about_itself
    assert token not in about_itself + json.dumps(task.env())
    assert states(task.end()) == ["revoked"]
    assert not consul.accepts(token)


def use_s3(stack, moto, tool):
    task, key = stack.task(tool), f"{tool}/report.bin"
    assert task.env()["AWS_SECRET_ACCESS_KEY"] == "keyhatch-placeholder"
    seen = json.loads(run(task, sys.executable, "-c", BOTO3, key))
    stored = moto.client("s3").get_object(Bucket="reports", Key=key)["Body"].read()
    assert (hashlib.sha256(stored).hexdigest(), key in seen["listed"]) == (seen["sha256"], True)
    return task, seen["arn"]


def test_boto3_uses_s3_as_an_iam_user_that_is_deleted_at_the_end(stack, moto):
    task, arn = use_s3(stack, moto, "aws-user")
    users = lambda: [user["Arn"] for user in moto.client("iam").list_users()["Users"]]  # noqa: E731
    assert arn in users()
    key = moto.client("iam").list_access_keys(UserName=arn.rpartition("/")[2])["AccessKeyMetadata"][0]
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        moto.client("s3", (key["AccessKeyId"], "keyhatch-placeholder")).list_objects_v2(Bucket="reports")
    assert states(task.end()) == ["revoked"]
    assert arn not in users()


def test_an_sts_session_expires_and_is_never_called_revoked(stack, moto):
    task, arn = use_s3(stack, moto, "aws-session")
    (credential,) = task.end()["credentials"]
    left = datetime.fromisoformat(credential["expires_at"]) - datetime.now(UTC)
    assert ("assumed-role/agent" in arn, credential["state"]) == (True, "expires")
    assert timedelta(minutes=10) < left <= timedelta(minutes=15, seconds=5)


def test_a_signing_mode_that_is_not_supported_is_refused_by_name_before_minting(stack, front):
    task, mode = stack.task("aws-user"), "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
    signed = (
        "AWS4-HMAC-SHA256 Credential=keyhatch-placeholder/20260101/us-east-1/s3/aws4_request, Signature=0"
    )
    headers = {"Authorization": signed, "X-Amz-Content-SHA256": mode}
    chunks = b"4;chunk-signature=%s\r\ndata\r\n0;chunk-signature=%s\r\n\r\n" % (b"0" * 64, b"0" * 64)
    response = task.client().put("https://s3.test/reports/x", headers=headers, content=chunks)
    assert (refusal(response), mode in response.text) == ("bad_request", True)
    assert front.calls("", task.id) == []


def test_a_placeholder_inside_basic_is_replaced_and_the_echo_is_scrubbed(stack, api):
    response = stack.task("basic").client().get("https://api.test/", auth=("git", "keyhatch-placeholder"))
    real = base64.b64encode(f"robot:{SECRET}".encode()).decode()
    assert api.requests[-1].headers.get_all("Authorization") == [f"Basic {real}"]
    assert (response.status_code, real[8:-4] in response.text) == (200, False)


def test_a_query_parameter_is_overwritten_and_is_neither_echoed_nor_recorded(stack, api):
    task = stack.task("query")
    response = task.client().get("https://api.test/find?q=a%20b&key=mine&k%65y=mine")
    assert api.requests[-1].target == f"/find?key={SECRET[:-3]}%2B%2F%3D&q=a%20b"
    assert SECRET[:-3] not in response.json()["target"] + json.dumps(task.requests()) + stack.log.read_text()


@pytest.mark.parametrize("size", [0, 65_535, 65_537, 1_048_577, None], ids=str)
def test_a_body_that_quotes_the_placeholder_is_plain_text_at_any_size(stack, api, size):
    task, text = stack.task("header"), b"my token is keyhatch-placeholder ".ljust(size or 0, b".")
    for _ in range(2):
        task.client().post("https://api.test/chat", content=iter([text]) if size is None else text)
        assert (api.requests[-1].body, api.requests[-1].headers["Authorization"]) == (
            text,
            f"Bearer {SECRET}",
        )
    assert {(record["credential"], record["outcome"]) for record in task.requests(2)} == {
        ("header", "completed")
    }


def test_no_credential_follows_a_redirect(stack):
    assert stack.task("header").client().get("https://api.test/away", follow_redirects=True).text == "ok"
    assert stack.origins["other.test"].requests[-1].headers["Authorization"] is None


def test_racing_requests_share_one_token_that_outlives_its_first_ttl(stack, front):
    task = stack.task("own")
    client, until = task.client(), time.monotonic() + 5

    def keep_asking(_):
        statuses = set()
        while time.monotonic() < until:
            statuses.add(client.get("https://api.test/alive").status_code)
            time.sleep(0.2)
        return statuses

    with ThreadPoolExecutor(8) as pool:
        assert set.union(*pool.map(keep_asking, range(8))) == {200}
    assert len(front.calls("auth/token/create", task.id)) == 1
    assert states(task.end()) == ["revoked"]


def test_a_rotated_secret_comes_into_use_and_the_old_one_is_still_scrubbed(stack, vault, api):
    old, new, client = secrets.token_hex(16), secrets.token_hex(16), stack.task("rotating").client()
    vault.put("secret/rotating", token=old)
    client.get("https://api.test/").raise_for_status()
    assert old in api.requests[-1]
    vault.put("secret/rotating", token=new)
    eventually(lambda: client.get("https://api.test/").raise_for_status() and new in api.requests[-1])
    echo = client.get("https://api.test/").text
    assert (old in echo, new in echo) == (False, False)


def test_with_vault_sealed_a_held_credential_lasts_its_time_and_then_nothing_is_forwarded(stack, vault, api):
    held, late = stack.task("header").client(), stack.task("header").client()
    held.get("https://api.test/").raise_for_status()
    vault.seal()
    try:
        assert held.get("https://api.test/").status_code == 200
        eventually(lambda: refusal(held.get("https://api.test/")) == "credential_unavailable")
        seen, response = len(api.requests), late.get("https://api.test/")
        assert (response.status_code, refusal(response), len(api.requests)) == (
            503,
            "credential_unavailable",
            seen,
        )
    finally:
        vault.unseal()
    eventually(lambda: held.get("https://api.test/").status_code == 200)


def test_the_kill_switch_for_one_tool(stack, vault):
    doomed, spared = stack.task("own"), stack.task("header")
    for task in (doomed, spared):
        task.client().get("https://api.test/").raise_for_status()
    assert stack.cli("task", "end", "--tool", "own").returncode == 0
    assert (vault.task_tokens(doomed.id), states(spared.show())) == ([], ["active"])
