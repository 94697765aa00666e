"""One HTTP call to Vault."""

import time
from collections.abc import Mapping
from contextlib import suppress
from http.cookiejar import DefaultCookiePolicy
from typing import Any, Self
from urllib.parse import quote, urlsplit

import requests
from hvac.adapters import RawAdapter
from pydantic import BaseModel, ConfigDict, ValidationError
from requests.adapters import HTTPAdapter
from urllib3.exceptions import MaxRetryError

from keyhatch.config.problem import Problem
from keyhatch.config.secret import Secret
from keyhatch.config.settings.vault import VaultSettings

_CONNECTIONS = 64
# A standby that has not caught up answers 412, and a quota 429. Neither has acted, so both may be repeated.
_NOT_YET = frozenset({412, 429})
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8)
_REDIRECT, _UNAVAILABLE = 307, 503
_LONGEST_REASON = 300


class VaultError(Problem):
    """Safe to print: unlike those of hvac and requests, it holds no token."""

    def __init__(self, message: str, *, status: int | None = None, in_doubt: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.in_doubt = in_doubt  # Vault may have done what was asked, and only its answer was lost

    @property
    def token_is_gone(self) -> bool:
        return "invalid accessor" in str(self)


class Auth(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    client_token: str = ""
    accessor: str = ""
    lease_duration: int = 0
    renewable: bool = False

    def __repr_args__(self) -> list[tuple[str, object]]:
        return []


class Answer(BaseModel):
    """The envelope that all of Vault's answers share."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    data: dict[str, Any] | None = None
    auth: Auth | None = None
    lease_id: str = ""
    lease_duration: int = 0
    renewable: bool = False

    def __repr_args__(self) -> list[tuple[str, object]]:
        return []

    def field(self, name: str) -> Any:
        return (self.data or {}).get(name)

    def token(self) -> Auth:
        if self.auth is None:
            raise VaultError("Vault's answer holds no token", in_doubt=True)
        return self.auth


class Transport:
    def __init__(self, settings: VaultSettings) -> None:
        self.settings = settings
        self._nodes = (settings.address, *settings.nodes)
        self._current = settings.address
        self._session = _session(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._session.close()

    def call(
        self,
        method: str,
        path: str,
        body: Mapping[str, object] | None = None,
        *,
        token: Secret | None,
        namespace: str = "",
        task: str | None = None,
    ) -> Answer:
        """Raises `VaultError`. Only a call on which Vault is known not to have acted is repeated."""
        node, untried, pauses = self._current, list(self._nodes), list(_PAUSES)
        what = f"{method} {namespace}/{path}" if namespace else f"{method} {path}"
        while True:
            try:
                response = self._send(node, method, path, body, token, namespace, task)
            except VaultError as error:
                untried = [other for other in untried if other != node]
                if error.in_doubt or not untried:
                    self._current = untried[0] if untried else self._current
                    raise VaultError(f"{what}: {error}", in_doubt=error.in_doubt) from None
                node = untried[0]
                continue
            untried = [other for other in untried if other != node]
            if response.status_code in _NOT_YET and pauses:
                time.sleep(pauses.pop(0))
            elif response.status_code == _REDIRECT and _origin(response) in untried:
                node = _origin(response)
            elif response.status_code == _UNAVAILABLE and untried:
                node = untried[0]
            else:
                self._current = node
                return _answer(response, what)

    def _send(
        self,
        node: str,
        method: str,
        path: str,
        body: Mapping[str, object] | None,
        token: Secret | None,
        namespace: str,
        task: str | None,
    ) -> requests.Response:
        # An adapter holds its token, so one shared between threads would use another task's.
        adapter = RawAdapter(
            node,
            token=token.reveal() if token else "",
            namespace=namespace,
            session=self._session,
            timeout=self.settings.timeout.total_seconds(),  # type: ignore[arg-type]
            allow_redirects=False,
            ignore_exceptions=True,
        )
        headers = {"X-Correlation-Id": task} if task else {}
        try:
            return adapter.request(method, f"/v1/{quote(path, safe='/@')}", headers=headers, json=body)
        except OSError as error:
            raise _unreachable(node, error) from None


def _session(settings: VaultSettings) -> requests.Session:
    for path in (settings.ca_file, settings.client_cert, settings.client_key):
        if path and not path.is_file():
            raise Problem(f"The vault section of the settings names {path}, which is not a file.")
    session = requests.Session()
    session.trust_env = False  # or a proxy variable would send secrets through a stranger
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    session.verify = str(settings.ca_file) if settings.ca_file else True
    if settings.client_cert:
        session.cert = str(settings.client_cert), str(settings.client_key or settings.client_cert)
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=_CONNECTIONS))
    return session


def _unreachable(node: str, error: OSError) -> VaultError:
    if isinstance(error, requests.exceptions.SSLError):
        reason = getattr(error.args[0], "reason", error.args[0])
        advice = "Check vault.ca_file and vault.client_cert"
        return VaultError(
            f"TLS with {node} failed: {reason}. {advice}", in_doubt="CERTIFICATE" not in str(reason)
        )
    if error.args and isinstance(error.args[0], MaxRetryError):  # raised only before a request is sent
        return VaultError(f"cannot connect to Vault at {node}")
    if isinstance(error, requests.Timeout):
        return VaultError(f"Vault at {node} did not answer in time", in_doubt=True)
    return VaultError(f"the connection to Vault at {node} broke ({type(error).__name__})", in_doubt=True)


def _origin(response: requests.Response) -> str:
    location = urlsplit(response.headers.get("Location", ""))
    return f"{location.scheme}://{location.netloc}"


def _answer(response: requests.Response, what: str) -> Answer:
    status = response.status_code
    if status == _REDIRECT:
        advice = "add it to vault.nodes if it is one of the cluster's"
        raise VaultError(f"{what}: Vault redirects to {_origin(response)}; {advice}", status=status)
    if status >= 300:
        # 502 and 504 come from a load balancer, which cannot know what Vault did.
        in_doubt = status in {502, 504}
        raise VaultError(
            f"{what}: Vault answered {status}{_reason(response)}", status=status, in_doubt=in_doubt
        )
    try:
        return Answer.model_validate_json(response.content or b"{}")
    except ValidationError:
        raise VaultError(f"{what}: the answer is not Vault's. Check vault.address", in_doubt=True) from None


def _reason(response: requests.Response) -> str:
    with suppress(ValueError, LookupError, TypeError):
        words = " ".join(response.json()["errors"]).split("occurred:")[-1].replace("* ", "").split()
        if words:
            return f" ({' '.join(words)[:_LONGEST_REASON]})"
    return ""
