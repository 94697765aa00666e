"""A task's environment, in the forms that `task start` prints."""

import shlex
from enum import StrEnum
from pathlib import Path

from keyhatch.broker.client import StartedTask, ca_bundle
from keyhatch.config.problem import Problem


class Format(StrEnum):
    SHELL = "shell"
    DOCKER = "docker"
    JSON = "json"


def render(task: StartedTask, first: str, form: Format) -> str:
    """Only the first tool takes effect, so that no sandbox is handed a token that was meant for another."""
    lines = [
        assign(name, value, form)
        for name, value in {"KEYHATCH_TASK": task.id, **task.tools[first].env}.items()
    ]
    for tool, access in task.tools.items():
        if tool != first:
            lines += [
                f"# Tool {tool}",
                *(f"# {assign(name, value, form)}" for name, value in access.env.items()),
            ]
    return "\n".join(lines)


def write_bundle(path: Path, ca_pem: str) -> None:
    """In place, because a container may have the file mounted, and only if it has changed."""
    bundle = ca_bundle(ca_pem).encode()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not path.exists() or path.read_bytes() != bundle:
            path.write_bytes(bundle)
    except OSError as error:
        raise Problem(
            f"cannot write the CA bundle to {path}: {error.strerror}. Name a file with --ca-file."
        ) from None


def assign(name: str, value: str, form: Format) -> str:
    """Docker takes all after the `=` as it stands, quotes included."""
    return f"export {name}={shlex.quote(value)}" if form is Format.SHELL else f"{name}={value}"
