"""A real Consul with ACLs, on loopback and TLS, and Vault's engine for it."""

import json
import uuid
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.harness.programs import eventually, free_port, listening, need, running


class Consul:
    """Its HTTPS port is certified for `consul.test`. The key `catalog/answer` is there to be read."""

    def __init__(self, folder, certificate):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port, self.https_port = free_port(), free_port()
        self._certificate = str(certificate)
        self._root = str(uuid.uuid4())

    def __enter__(self):
        unused = dict.fromkeys(("dns", "grpc", "serf_wan"), -1)
        config = {  # in the old keys, which every version reads
            "bind_addr": "127.0.0.1",
            "disable_update_check": True,
            "log_level": "warn",
            "connect": {"enabled": False},
            "ports": {
                "http": self.port,
                "https": self.https_port,
                "server": free_port(),
                "serf_lan": free_port(),
                **unused,
            },
            "cert_file": self._certificate,
            "key_file": self._certificate,
            "acl": {"enabled": True, "default_policy": "deny", "tokens": {"master": self._root}},
        }
        (self.folder / "consul.json").write_text(json.dumps(config))
        command = [need("consul"), "agent", "-dev", f"-config-file={self.folder / 'consul.json'}"]
        with ExitStack() as stack:
            self._http = stack.enter_context(
                httpx.Client(base_url=f"http://127.0.0.1:{self.port}/v1", trust_env=False)
            )
            stack.enter_context(running(command, self.folder / "consul.log"))
            policy = {"Name": "catalog", "Rules": 'key_prefix "catalog/" { policy = "read" }'}
            eventually(lambda: listening(self.port) and self._call("PUT", "/acl/policy", policy).is_success)
            self._call("PUT", "/kv/catalog/answer", 42).raise_for_status()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit.close()

    def mount(self, vault):
        """After this, `consul/creds/readonly` gives tokens that can read `catalog/`."""
        vault.write("sys/mounts/consul", type="consul")
        vault.write("consul/config/access", address=f"127.0.0.1:{self.port}", token=self._root)
        vault.write("consul/roles/readonly", consul_policies=["catalog"], ttl="10m")

    def accepts(self, token):
        return self._call("GET", "/kv/catalog/answer", token=token).is_success

    def tokens(self):
        """The values of those that Vault has made."""
        listed = self._call("GET", "/acl/tokens").json()
        ours = [token["AccessorID"] for token in listed if token["Description"].startswith("Vault")]
        return [self._call("GET", f"/acl/token/{accessor}").json()["SecretID"] for accessor in ours]

    def _call(self, method, path, body=None, *, token=None):
        return self._http.request(method, path, json=body, headers={"X-Consul-Token": token or self._root})
