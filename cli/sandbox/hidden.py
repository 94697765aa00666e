"""The files that hold keyhatch's own state and secrets, which no sandbox may see."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from keyhatch.cli.sandbox.workspace.quarantine import quarantine_root
from keyhatch.config.settings import Settings
from keyhatch.config.settings.loader import DEFAULT_FILE

_PUBLIC = {"policy", "upstream_ca", "ca_file"}  # not a certificate of our own: its file can hold the key
_PARAM = re.compile(r"\{\w+\}")


def hidden_paths(config: Path | None, settings: Settings, shown: Sequence[Path]) -> tuple[Path, ...]:
    """`shown` are the folders that the sandbox is given. The settings can hold a database's password."""
    paths = [config or DEFAULT_FILE, quarantine_root(), *_named_in(settings)]
    if shown:
        paths += [*(folder / ".keyhatch" for folder in shown), *_credential_files(settings.policy)]
    return tuple(dict.fromkeys(path.resolve() for path in paths))


def _named_in(value: object) -> Iterator[Path]:
    """Every path in the settings, so that one which is added later is hidden unless it is declared public."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel):
        yield from _named_in([item for name, item in value if name not in _PUBLIC])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_in(item)
    elif isinstance(value, dict):
        yield from _named_in(list(value.values()))


def _credential_files(policy: Path) -> Iterator[Path]:
    from keyhatch.config.loader import load_policy

    if not policy.exists():  # the broker runs elsewhere
        return
    folder = policy if policy.is_dir() else policy.parent
    for credential in load_policy(policy).credentials.values():
        if credential.from_file:
            pattern = str(Path(glob.escape(str(folder)), _PARAM.sub("*", glob.escape(credential.from_file))))
            yield from map(Path, glob.glob(pattern, include_hidden=True))  # noqa: PTH207
