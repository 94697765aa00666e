"""What a sandbox changed, less what is never brought back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from keyhatch.cli.sandbox.view import within
from keyhatch.cli.sandbox.workspace import git
from keyhatch.cli.sandbox.workspace.quarantine import Quarantine
from keyhatch.cli.sandbox.workspace.tree import Entry, read_entry, reclaim


@dataclass(frozen=True, slots=True)
class Change:
    path: Path  # relative to the workspace
    before: Entry | None
    after: Entry | None

    @property
    def verb(self) -> Literal["added", "changed", "deleted"]:
        return "added" if self.before is None else "deleted" if self.after is None else "changed"


@dataclass(frozen=True, slots=True)
class Remark:
    path: Path
    reason: str


def find_changes(quarantine: Quarantine, skip: Sequence[Path]) -> tuple[list[Change], list[Remark]]:
    """The changes, and those that were left out. What git ignores is not even mentioned."""
    reclaim(quarantine.copy)
    workspace = quarantine.provenance.workspace
    baseline, present = quarantine.baseline(), set(quarantine.files())
    paths = present | baseline.keys()
    untracked = paths - git.tracked(workspace)
    paths -= git.ignored(workspace, untracked, trusted=True)
    if all(_is_readable(quarantine.copy / path) for path in present if path.name == ".gitignore"):
        paths -= git.ignored(quarantine.copy, paths - baseline.keys(), trusted=False)

    fences = {
        "git's hooks and configuration": (*git.also_obeyed(workspace), *_repositories(workspace, present)),
        "keyhatch's own files": quarantine.provenance.view.hidden,
        "--skip": tuple(workspace / path for path in skip),
    }
    changes, left_out = [], []
    for path in sorted(paths):
        after = read_entry(quarantine.copy / path) if path in present else None
        if after == baseline.get(path):
            continue
        if reason := _fenced(workspace, path, fences):
            left_out.append(Remark(path, reason))
        else:
            changes.append(Change(path, baseline.get(path), after))
    return changes, left_out


def _fenced(workspace: Path, path: Path, fences: dict[str, tuple[Path, ...]]) -> str | None:
    if git.is_obeyed(path):
        return "git's hooks and configuration"
    if ".keyhatch" in path.parts:
        return "keyhatch's own files"
    return next((reason for reason, places in fences.items() if within(workspace / path, places)), None)


def _repositories(workspace: Path, files: set[Path]) -> Iterator[Path]:
    """git takes a folder with a HEAD for a bare repository, and would obey the configuration in it."""
    everything = files | {folder for path in files for folder in path.parents}
    for head in (path for path in files if path.name == "HEAD"):
        marks = (head.with_name(name) for name in ("objects", "commondir"))
        if any(mark in everything or (workspace / mark).exists() for mark in marks):
            yield from (workspace / head.with_name(name) for name in ("HEAD", "config", "commondir", "hooks"))


def _is_readable(path: Path) -> bool:
    """git would wait for ever on a pipe that is named .gitignore."""
    entry = read_entry(path)
    return entry is not None and entry.is_file
