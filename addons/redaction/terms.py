"""What the policy says about screening one request."""

from collections.abc import Iterable
from dataclasses import dataclass

from keyhatch.config.credential import Inject
from keyhatch.config.patterns import Patterns
from keyhatch.config.policy import Policy
from keyhatch.config.request import Request
from keyhatch.config.verdict import Allow, Grant


@dataclass(frozen=True, slots=True)
class Terms:
    request: Request
    allow: Allow
    patterns: Patterns
    blocks: bool  # a secret refuses the request, even where it could be masked
    scrubs: bool  # the response could hold a credential of the task
    ours: tuple[Inject, ...]  # how the tool's credentials for this host are attached; empty if it has none
    signs: bool  # the body is signed as the sandbox sent it

    @classmethod
    def of(
        cls, policy: Policy, grant: Grant, request: Request, allow: Allow, learnt: Iterable[str]
    ) -> "Terms":
        tool, credentials = policy.tools.get(grant.tool), policy.credentials
        host, port = request.host, request.port
        ours: tuple[Inject, ...] = ()
        if tool and policy.has_credential_on(tool.name, host, port):
            usable = (credentials[name] for name in tool.credentials)
            ours = tuple(each.inject for each in usable if any(name.covers_name(host) for name in each.hosts))
        attached = credentials.get(allow.credential or "")
        held = (credentials[name] for name in learnt if name in credentials)
        return cls(
            request,
            allow,
            policy.patterns,
            blocks=not tool or tool.secrets == "block",
            scrubs=bool(allow.credential or ours) or any(each.goes_to(host, port) for each in held),
            ours=ours,
            signs=bool(attached and attached.inject.aws_sigv4),
        )
