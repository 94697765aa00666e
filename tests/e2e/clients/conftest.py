"""One keyhatch for all clients. Each service has an allowed name, and `other.test` is allowed to no one."""

import secrets
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.e2e.clients import services
from tests.harness import registries
from tests.harness.git import GitServer
from tests.harness.origin import Origin
from tests.harness.pki import Pki
from tests.harness.stack import Stack
from tests.harness.vault import DevVault

POLICY = """
version: 1
credentials:
  git: {from_env: REAL_KEY, hosts: [git.test], inject: {basic: {username: bot, password: "{value}"}}}
  github:
    from_env: REAL_KEY
    hosts: [github.test]
    inject: {header: Authorization, value: "token {value}"}
    env: GH_ENTERPRISE_TOKEN
  openai:
    from_env: REAL_KEY
    hosts: [openai.test]
    inject: {header: Authorization, value: "Bearer {value}"}
    env: OPENAI_API_KEY
  anthropic:
    from_env: REAL_KEY
    hosts: [anthropic.test]
    inject: {header: X-Api-Key, value: "{value}"}
    env: ANTHROPIC_API_KEY
  aws:
    vault: {kv: secret/aws}
    hosts: [s3.test]
    inject: {aws_sigv4: {}}
    env: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
tools:
  agent:
    use:
      - {preset: python-index, hosts: [index.test, files.test, moved.test]}
      - {preset: npm-registry, hosts: [npm.test]}
      - {preset: cargo-registry, hosts: [cargo.test]}
      - {preset: go-modules, hosts: [go.test]}
      - {preset: apt, hosts: [apt.test], scheme: http}
      - {preset: oci-pull, hosts: [oci.test]}
      - {preset: git-fetch, hosts: [git.test], credential: git}
      - {preset: git-push, hosts: [git.test], credential: git, with: {repository: "acme/*"}}
      - {preset: github-read, hosts: [github.test], credential: github, with: {prefix: /api/v3}}
      - {preset: openai, hosts: [openai.test], credential: openai}
      - {preset: anthropic, hosts: [anthropic.test], credential: anthropic}
    allow:
      - {host: web.test, methods: [GET]}
      - {host: s3.test, methods: [GET, PUT], paths: ["/reports/**"], credential: aws}
      - {host: grpc.test, methods: [POST], paths: ["/test.Echo/*"]}
      - {host: ws.test, methods: [GET], websocket: true}
      - {host: mcp.test, methods: [GET, POST, DELETE], paths: [/mcp], mcp: {tools: [greet]}}
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    pki, repositories, key, mcp_calls = (
        Pki(folder / "pki"),
        GitServer(folder / "git"),
        secrets.token_hex(16),
        [],
    )
    handlers = {
        "web.test": services.greeting,
        "other.test": services.greeting,
        "index.test": registries.python_index("https://files.test"),
        "files.test": registries.python_index(),
        "moved.test": registries.python_index("https://other.test"),
        "npm.test": registries.npm_registry,
        "cargo.test": registries.cargo_registry,
        "go.test": registries.go_proxy,
        "apt.test:80": registries.debian_archive,
        "oci.test": registries.oci_registry,
        "git.test": repositories,
        "github.test": services.github,
        "openai.test": services.openai,
        "anthropic.test": services.anthropic,
        "s3.test": services.Bucket(),
    }
    with ExitStack() as servers:
        origins = {name: Origin(handler) for name, handler in handlers.items()} | {
            "grpc.test": servers.enter_context(services.grpc_echo(pki, "grpc.test")),
            "ws.test": servers.enter_context(services.websocket_echo(pki, "ws.test")),
            "mcp.test": servers.enter_context(services.mcp_tools(pki, "mcp.test", mcp_calls)),
        }
        vault = servers.enter_context(DevVault(folder / "vault"))
        vault.put("secret/aws", access_key=key, secret_key=secrets.token_hex(20))
        settings = {"vault": vault.admit(POLICY)}
        stack = servers.enter_context(Stack(folder, POLICY, origins, settings, {"REAL_KEY": key}, pki))
        yield SimpleNamespace(stack=stack, origins=origins, git=repositories, key=key, mcp_calls=mcp_calls)
