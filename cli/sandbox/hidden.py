"""keyhatch's own files: those that no sandbox may see, and those that none may change."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel, SecretStr

from keyhatch.cli.sandbox.paths import all_that_decides
from keyhatch.cli.sandbox.workspace.quarantine import quarantine_root
from keyhatch.config.files.text import read_text
from keyhatch.config.settings import Settings
from keyhatch.config.settings.loader import DEFAULT_FILE

_PUBLIC = {"policy", "upstream_ca", "ca_file"}  # not a certificate of our own: its file can hold the key
_OTHER_STATE = (".keyhatch", "*/.keyhatch")  # of this project under other settings, and of its neighbours
_PARAM = re.compile(r"\{\w+\}")


def hidden_paths(config: Path | None, settings: Settings, shown: Sequence[Path]) -> tuple[Path, ...]:
    """`shown` are the folders that the sandbox is given."""
    values = list(_values(settings))
    paths = [quarantine_root(), *(value for value in values if isinstance(value, Path))]
    if any(isinstance(value, SecretStr) for value in values):
        paths.append(config or DEFAULT_FILE)
    if shown:
        paths += [state for folder in shown for pattern in _OTHER_STATE for state in folder.glob(pattern)]
        paths += _credential_files(settings.policy)
    return tuple(dict.fromkeys(path.resolve() for path in paths))


def guarded_paths(config: Path | None, settings: Settings) -> tuple[Path, ...]:
    """By changing one of these, a sandbox would widen what the next may do."""
    return all_that_decides([config or DEFAULT_FILE, settings.policy, *settings.proxy.upstream_ca])


def _values(value: object) -> Iterator[object]:
    """Every value in the settings, so that a path which is added later is hidden unless it is public."""
    if isinstance(value, BaseModel):
        yield from _values([item for name, item in value if name not in _PUBLIC])
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    else:
        yield value


def _credential_files(policy: Path) -> Iterator[Path]:
    if not policy.exists():  # the broker runs elsewhere
        return
    if policy.is_file() and "from_file" not in read_text(policy):  # loading it would slow every start
        return
    from keyhatch.config.loader import load_policy

    folder = policy if policy.is_dir() else policy.parent
    for credential in load_policy(policy).credentials.values():
        if credential.from_file:
            pattern = str(Path(glob.escape(str(folder)), _PARAM.sub("*", glob.escape(credential.from_file))))
            yield from map(Path, glob.glob(pattern, include_hidden=True))  # noqa: PTH207
