"""Credentials, from the first request that needs one to the proof that it is gone.

Each mint is a *lease*: a row in the `ledger` with all that is needed to undo it, written before the step that
it describes, and never the secret. The secret is in a `loan`, in the memory of the broker that minted it.

That broker, the lease's *holder*, is the only one to lend and renew it. Any broker can revoke it, and does so
when the task ends or the holder's heartbeat stops. With no broker left, the lease's Vault token lapses.

    lending    answers workers
    keeping    renews loans, and retires them
    minting    the crash-safe order of steps
    sources    what each kind of source gives, and how that ends
    exchanges  OAuth2 and GitHub App tokens
    revoking   the end of a lease, retried until it is confirmed
    states     every state and transition
    doctor     a trial of all this, for the admin
"""
