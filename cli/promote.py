"""`keyhatch promote`: review a sandbox's edits and bring them back."""

import sys
import termios
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from keyhatch.broker.protocol.audit import Promotion
from keyhatch.broker.protocol.base import Message
from keyhatch.cli.connect import pairs
from keyhatch.cli.options import ConfigOption, JsonOption, new_app
from keyhatch.cli.output import print_json, print_table, say, warn
from keyhatch.cli.sandbox.attend import unwind_on_signals
from keyhatch.cli.sandbox.bubblewrap import check_available
from keyhatch.cli.sandbox.hatch import Line, Order, open_hatch
from keyhatch.cli.sandbox.launch import Launch
from keyhatch.cli.sandbox.limits import Limits
from keyhatch.cli.sandbox.options import ParamOption
from keyhatch.cli.sandbox.private import any_broker
from keyhatch.cli.sandbox.workspace.apply import staged
from keyhatch.cli.sandbox.workspace.changes import Remark
from keyhatch.cli.sandbox.workspace.quarantine import Quarantine, quarantined
from keyhatch.cli.sandbox.workspace.reading import acceptable, diff, new_secrets
from keyhatch.cli.sandbox.workspace.review import Review, review
from keyhatch.config.printable import printable
from keyhatch.config.problem import Problem
from keyhatch.config.settings.loader import load_settings

app = new_app()

_COLOURS = {"+": "green", "-": "red", "@": "cyan", "=": "yellow", "!": "magenta"}


@dataclass(frozen=True, slots=True)
class _Terms:
    """What the user asked of one promotion."""

    skip: Sequence[Path]
    check: str | None
    check_as: Order | None
    allow_secrets: bool
    yes: bool
    as_json: bool
    config: Path | None


@app.command()
def promote(
    task: Annotated[
        str | None,
        typer.Argument(metavar="[TASK]", help="By default, the latest that worked on this folder."),
    ] = None,
    check: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Must succeed, in a sandbox, on the result.")
    ] = None,
    tool: Annotated[
        str | None, typer.Option(metavar="NAME", help="The check's tool. Without one, it has no network.")
    ] = None,
    param: ParamOption = None,
    skip: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Leave out a path of the workspace.")
    ] = None,
    allow_secrets: Annotated[
        bool, typer.Option("--allow-secrets", help="Go on although something looks like a secret.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Apply without asking.")] = False,
    discard: Annotated[bool, typer.Option("--discard", help="Delete the sandbox's copy instead.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List the copies that are waiting.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Show what a sandbox changed in its workspace, and apply it to your folder if you say yes."""
    unwind_on_signals()
    if listing:
        _list(as_json)
        return
    if tool and not check:
        raise typer.BadParameter("it is for --check", param_hint="--tool")
    quarantine = _find(task)
    with quarantine.locked():
        if discard:
            warn(f"Discarding the edits of {quarantine.provenance.task}.")
            quarantine.discard()
            return
        order = Order(tool, pairs("--param", param)) if tool else None
        _promote(quarantine, _Terms(skip or [], check, order, allow_secrets, yes, as_json, config))


def _promote(quarantine: Quarantine, terms: _Terms) -> None:
    result = review(quarantine, terms.skip)
    secrets = [remark for change in acceptable(result) for remark in new_secrets(result, change)]
    (_print_json if terms.as_json else _show)(result, secrets)
    result.require_fit()
    if secrets and not terms.allow_secrets:
        raise Problem(
            "Nothing was applied, because of what looks secret. Use --skip PATH or --allow-secrets."
        )
    if not result.changes:
        warn("There is nothing to bring back. --discard deletes the copy.")
        return
    with any_broker(terms.config, load_settings(terms.config)) as line:
        if terms.check:
            _check(quarantine, result, terms.check, line, terms.check_as)
        _confirm(result, terms)
        if review(quarantine, terms.skip) != result:
            raise Problem("Nothing was applied: your folder changed during the review. Promote again.")
        with staged(result, result.workspace) as ready:
            path = f"/v1/tasks/{quarantine.provenance.task}/promotions"
            line.client.call("POST", path, Message, _record(result, terms.check, len(secrets)))
            ready.apply()
    warn(f"Applied to {result.workspace}: {_tally(result)}.")
    if not terms.skip:
        quarantine.discard()


def _check(quarantine: Quarantine, result: Review, command: str, line: Line, order: Order | None) -> None:
    """On a fresh copy of the user's folder, so that what the sandbox did to ignored files has no say."""
    check_available()
    view = quarantine.provenance.view
    with ExitStack() as stack:
        trial = stack.enter_context(quarantined(result.workspace, view.hidden))
        with staged(result, trial.copy) as ready:
            ready.apply()
        hatch = stack.enter_context(open_hatch(line, order)) if order else None
        ending = Launch(["/bin/sh", "-c", command], Limits(), aside=True).isolated(view, trial.copy, hatch)
        if hatch:
            hatch.end(ending.reason)
    if ending.status or ending.reason != "exit":
        raise Problem(f"Nothing was applied: the check ended with status {ending.status}.")


def _confirm(result: Review, terms: _Terms) -> None:
    if terms.yes:
        return
    if not sys.stdin.isatty():
        raise Problem("Nothing was applied. With no terminal to ask on, it takes --yes.")
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # only what is typed after the question can answer it
    question = printable(f"Apply to {result.workspace} ({_tally(result)})?")
    if not typer.confirm(question, err=True):
        raise Problem("Nothing was applied.")


def _record(result: Review, check: str | None, findings: int) -> Promotion:
    return Promotion(
        workspace=printable(str(result.workspace))[:4096],
        digest=result.digest,
        added=result.count("added"),
        changed=result.count("changed"),
        deleted=result.count("deleted"),
        paths=[printable(str(change.path))[:1024] for change in result.changes[:200]],
        check=check and printable(check)[:4096],
        findings=findings,
    )


def _find(task: str | None) -> Quarantine:
    for quarantine in Quarantine.waiting():
        provenance = quarantine.provenance
        if provenance.task == task.strip() if task else Path.cwd().is_relative_to(provenance.workspace):
            return quarantine
    raise Problem(f"No edits are waiting for {task or 'this folder'}. `keyhatch promote --list` shows all.")


def _list(as_json: bool) -> None:
    rows = [(each.provenance.task, each.provenance.workspace, each.copy) for each in Quarantine.waiting()]
    if as_json:
        print_json({"waiting": [dict(zip(("task", "workspace", "copy"), row, strict=True)) for row in rows]})
    elif rows:
        print_table(("TASK", "WORKSPACE", "COPY"), rows)
    else:
        say("No edits are waiting.")


def _show(result: Review, secrets: Sequence[Remark]) -> None:
    for change in acceptable(result):
        for line in diff(result, change):
            typer.secho(line, fg=_COLOURS.get(line[:1]))
    for heading, remarks in _remarks(result, secrets).items():
        for remark in remarks:
            say(printable(f"{heading.replace('_', ' ')}: {remark.path}: {remark.reason}"))


def _print_json(result: Review, secrets: Sequence[Remark]) -> None:
    changes = [{"path": printable(str(change.path)), "change": change.verb} for change in result.changes]
    remarks = {
        heading: [{"path": printable(str(remark.path)), "reason": remark.reason} for remark in remarks]
        for heading, remarks in _remarks(result, secrets).items()
    }
    print_json({"workspace": result.workspace, "digest": result.digest, "changes": changes, **remarks})


def _remarks(result: Review, secrets: Sequence[Remark]) -> dict[str, Sequence[Remark]]:
    return {"left_out": result.left_out, "refused": result.refusals, "secrets": secrets}


def _tally(result: Review) -> str:
    return ", ".join(f"{result.count(verb)} {verb}" for verb in ("added", "changed", "deleted"))
