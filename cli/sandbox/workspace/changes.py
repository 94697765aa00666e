"""What a sandbox changed, less what is never brought back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from keyhatch.cli.sandbox.paths import all_that_decides, within
from keyhatch.cli.sandbox.workspace import git
from keyhatch.cli.sandbox.workspace.quarantine import Quarantine
from keyhatch.cli.sandbox.workspace.tree import Entry, read_entry, reclaim
from keyhatch.config.problem import Problem

_GITS = "git's hooks and configuration"
_OURS = "keyhatch's own files"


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
    provenance = quarantine.provenance
    workspace = provenance.workspace
    baseline, present = quarantine.baseline(), set(quarantine.files())
    found = [
        Change(path, baseline.get(path), after)
        for path in sorted(_not_ignored(workspace, quarantine.copy, set(baseline), present))
        if (after := read_entry(quarantine.copy / path) if path in present else None) != baseline.get(path)
    ]
    fences = {
        _GITS: (*all_that_decides(git.also_obeyed(workspace)), *_repositories(workspace, present)),
        _OURS: (*provenance.view.hidden, *provenance.guarded),
        "--skip": tuple(_skipped(workspace, path, found) for path in skip),
    }
    reasons = {change.path: _fenced(workspace, change.path, fences) for change in found}
    left_out = [Remark(path, reason) for path, reason in reasons.items() if reason]
    return [change for change in found if not reasons[change.path]], left_out


def _not_ignored(workspace: Path, copy: Path, before: set[Path], present: set[Path]) -> set[Path]:
    """The user's rules always hold. The sandbox's can only keep more of its new files out."""
    paths = before | present
    paths -= git.ignored(workspace, paths - git.tracked(workspace), trusted=True)
    if all(_is_plain(copy / path) for path in present if path.name == ".gitignore"):
        paths -= git.ignored(copy, paths - before, trusted=False)
    return paths


def _skipped(workspace: Path, path: Path, changes: Sequence[Change]) -> Path:
    """A slip of the finger must not bring in what the user meant to keep out."""
    if not any(within(workspace / change.path, [workspace / path]) for change in changes):
        raise Problem(f"--skip: nothing changed at {path}. Give the path as the diff shows it.")
    return workspace / path


def _fenced(workspace: Path, path: Path, fences: dict[str, tuple[Path, ...]]) -> str | None:
    if git.is_obeyed(path):
        return _GITS
    if ".keyhatch" in path.parts:
        return _OURS
    for reason, places in fences.items():
        leads_there = any(within(place, [workspace / path]) for place in places)  # a new link could divert it
        if leads_there or within(workspace / path, places):
            return reason
    return None


def _repositories(workspace: Path, files: set[Path]) -> Iterator[Path]:
    """git takes a folder with a HEAD for a bare repository, and would obey the configuration in it."""
    everything = files | {folder for path in files for folder in path.parents}
    for head in (path for path in files if path.name == "HEAD"):
        marks = (head.with_name(name) for name in ("objects", "commondir"))
        if any(mark in everything or (workspace / mark).exists() for mark in marks):
            yield from (workspace / head.with_name(name) for name in ("HEAD", "config", "commondir", "hooks"))


def _is_plain(path: Path) -> bool:
    """git would wait for ever on a pipe that is named .gitignore."""
    entry = read_entry(path)
    return entry is not None and entry.is_file
