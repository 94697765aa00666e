"""The broker's own Vault token."""

import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from keyhatch.broker.vault.transport import Answer, Transport, VaultError
from keyhatch.config.secret import Secret
from keyhatch.config.settings.vault import AppRoleAuth, KubernetesAuth, TokenAuth

_RETRY_PAUSE = 1.0  # a failed login is not repeated sooner: Vault locks out a role after a few
_LONGEST_TOKEN = 64 * 1024


@dataclass(frozen=True, slots=True)
class _Session:
    token: Secret
    ttl: int  # as first granted; 0 if it never expires
    renew_at: float

    @classmethod
    def of(cls, token: Secret, ttl: int) -> "_Session":
        return cls(token, ttl, time.monotonic() + ttl / 2 if ttl else math.inf)


class Login:
    """Logs in when first needed, renews at half the TTL, and logs in again when Vault says that it must."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._auth = transport.settings.auth
        self._lock = threading.Lock()
        self._session: _Session | None = None
        self._failure: tuple[float, VaultError] | None = None
        self._unwrapped: dict[Secret, Secret] = {}  # a wrapping token can be used only once

    def token(self) -> Secret:
        with self._lock:
            if isinstance(self._auth, TokenAuth) and self._session:
                with suppress(VaultError):  # Vault Agent may be in the middle of writing it
                    if read_token(self._auth.token_file) != self._session.token:
                        self._session = None
            if self._session is None:
                self._session = self._log_in_politely()
            return self._session.token

    def keep(self) -> None:
        """Call often. A secret ID may have been good for one login only, so renewing comes first."""
        session = self._session
        if session is None or time.monotonic() < session.renew_at:
            return
        self._replace(session, replace(session, renew_at=time.monotonic() + _RETRY_PAUSE))
        try:
            granted = self._call("auth/token/renew-self", token=session.token).token().lease_duration
        except VaultError as error:
            if error.status not in {400, 403}:
                raise
            granted = 0
        if granted >= session.ttl / 2:
            self._replace(session, replace(_Session.of(session.token, granted), ttl=session.ttl))
        else:
            self._replace(session, None)
            self.token()

    def lapsed(self, token: Secret) -> bool:
        """After a 403: whether the token is dead, and not merely short of a permission. If so, forget it."""
        try:
            self._call("auth/token/lookup-self", token=token)
        except VaultError as error:
            if error.status != 403:
                raise
            self._replace(_Session.of(token, 0), None)
            return True
        return False

    def close(self) -> None:
        """Give up a token that we made. The tasks' tokens are orphans, and live on."""
        if self._session and not isinstance(self._auth, TokenAuth):
            with suppress(VaultError):
                self._call("auth/token/revoke-self", token=self._session.token)
        self._session = None

    def _replace(self, old: _Session, new: _Session | None) -> None:
        with self._lock:
            if self._session and self._session.token == old.token:
                self._session = new

    def _log_in_politely(self) -> _Session:
        if self._failure and time.monotonic() < self._failure[0]:
            raise VaultError(str(self._failure[1]))
        try:
            return self._log_in()
        except VaultError as error:
            failure = VaultError(f"The broker cannot log in to Vault: {error}")
            self._failure = time.monotonic() + _RETRY_PAUSE, failure
            raise failure from None

    def _log_in(self) -> _Session:
        match self._auth:
            case TokenAuth() as auth:
                token = read_token(auth.token_file)
                found = self._call("auth/token/lookup-self", token=token)
                return _Session.of(token, found.field("ttl") if found.field("renewable") else 0)
            case AppRoleAuth() as auth:
                body = {"role_id": auth.role_id, "secret_id": self._secret_id(auth).reveal()}
            case KubernetesAuth() as auth:
                body = {"role": auth.role, "jwt": read_token(auth.token_file).reveal()}
        granted = self._call(f"auth/{auth.mount}/login", body).token()
        return _Session.of(Secret(granted.client_token), granted.lease_duration)

    def _secret_id(self, auth: AppRoleAuth) -> Secret:
        if not auth.wrapped:
            return read_token(auth.secret_id_file)
        if self._unwrapped and not auth.secret_id_file.exists():
            return next(iter(self._unwrapped.values()))
        wrapper = read_token(auth.secret_id_file)
        if wrapper not in self._unwrapped:
            self._unwrapped = {wrapper: self._unwrap(wrapper, auth)}
        return self._unwrapped[wrapper]

    def _unwrap(self, wrapper: Secret, auth: AppRoleAuth) -> Secret:
        try:
            origin = self._call("sys/wrapping/lookup", {"token": wrapper.reveal()}).field("creation_path")
        except VaultError as error:
            if error.status not in {400, 403}:
                raise
            raise VaultError(
                f"the wrapping token in {auth.secret_id_file} has expired or was already used. "
                "If no broker used it, someone else holds the secret ID"
            ) from None
        # Whoever intercepts a wrapped value can wrap it again, but not under the same path.
        if not (str(origin).startswith(f"auth/{auth.mount}/role/") and str(origin).endswith("secret-id")):
            raise VaultError(f"the wrapping token in {auth.secret_id_file} was made by {origin}, not AppRole")
        return Secret(self._call("sys/wrapping/unwrap", token=wrapper).field("secret_id"))

    def _call(self, path: str, body: dict[str, str] | None = None, *, token: Secret | None = None) -> Answer:
        method = "GET" if path.endswith("lookup-self") else "POST"
        namespace = self._transport.settings.login_namespace
        return self._transport.call(method, path, body, token=token, namespace=namespace)


def read_token(path: Path) -> Secret:
    try:
        with path.open("rb") as file:
            return parse_token(file.read(_LONGEST_TOKEN).decode("utf-8-sig", "replace"), str(path))
    except OSError as error:
        raise VaultError(f"cannot read {path}: {error.strerror}") from None


def parse_token(text: str, origin: str) -> Secret:
    """Checked here, because requests quotes a bad header whole in its error."""
    text = text.strip()
    if not (text and text.isascii() and text.isprintable() and " " not in text):
        raise VaultError(f"{origin} must hold one token and nothing else")
    return Secret(text)
