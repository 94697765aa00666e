"""The states of a lease."""

from enum import StrEnum


class State(StrEnum):
    MINTING = "minting"
    ACTIVE = "active"
    REVOKING = "revoking"  # the first attempt has not finished
    PENDING = "pending"  # an attempt has failed
    REVOKED = "revoked"  # Vault or the provider confirmed it
    UNCONFIRMED = "unconfirmed"  # the lease id was lost, so only its token could be revoked
    EXPIRES = "expires"  # nothing can revoke it
    WITHDRAWN = "withdrawn"  # a static secret, no longer attached
    FAILED = "failed"  # no secret was obtained


OUTCOMES = frozenset({State.REVOKED, State.UNCONFIRMED, State.EXPIRES, State.WITHDRAWN, State.FAILED})
OPEN = (State.MINTING, State.ACTIVE, State.REVOKING, State.PENDING)

# A broker that was taken for dead can come back with a lease id that nobody else knew, so an outcome can be
# reopened. Nothing leads back to `active`.
TRANSITIONS: dict[State, frozenset[State]] = {
    State.MINTING: frozenset({State.ACTIVE, State.REVOKING}),
    State.ACTIVE: frozenset({State.REVOKING}),
    State.REVOKING: OUTCOMES | {State.PENDING},
    State.PENDING: OUTCOMES | {State.REVOKING},
    **dict.fromkeys(OUTCOMES, frozenset({State.REVOKING})),
}


def reported(state: State) -> str:
    """To the outside, a revocation is pending until it is confirmed."""
    return State.PENDING.value if state is State.REVOKING else state.value
