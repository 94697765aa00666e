"""Putting things on a broker's record as a worker or a feature would, and reading them back."""

import secrets
from datetime import UTC, datetime

from keyhatch.broker.audit import signatures
from keyhatch.broker.audit.store import append
from keyhatch.broker.protocol.audit import Report


def allowed(task=None, **fields):
    usual = {"decision": "allow", "outcome": "completed", "rule": "reader/allow[0]", "status": 200}
    return _report(task, usual | fields)


def refused(task=None, **fields):
    return _report(task, {"code": "host_not_allowed", "rule": "builtin/default-deny", "status": 403} | fields)


def ship(broker, *reports):
    text = b"\n".join(report.encode() for report in reports).decode()
    batch = {"spool": secrets.token_hex(16), "start": 0, "end": len(text), "reports": text}
    broker.api("proxy").post("/v1/worker/audit", json=batch).raise_for_status()


def event(broker, kind, task=None, **fields):
    with broker.core.database.write() as connection:
        append(connection, kind, task=task and task.id, actor="broker", **fields)


def records(api, **query):
    """Through every page."""
    page = api.get("/v1/audit", params={"limit": 1000, **query}).raise_for_status().json()
    return page["records"] + (records(api, **query | {"after": page["next"]}) if page["next"] else [])


def exported(api, **query):
    return api.get("/v1/audit/export", params=query).raise_for_status().content.splitlines()


def trusted(api):
    return signatures.from_pem("".join(api.get("/v1/audit/keys").json()["keys"].values()))


def _report(task, fields):
    usual = {
        "time": datetime.now(UTC),
        "request_id": secrets.token_hex(12),
        "task": task and task.id,
        "tool": task and next(iter(task.tools)),
        "source": "127.0.0.1",
        "method": "GET",
        "host": "api.test",
        "port": 443,
        "path": "/",
    }
    return Report(**usual | fields)
