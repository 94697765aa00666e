"""What a worker does with a request, one concern to a file.

The engine hands each request to `gate.py` through the interfaces of `wire.py`. `passage.py` then takes it
through these steps, in this order:

    identity      the task and tool behind the token; is the task alive, and is this its address?
    allowlist     one name, one parsed request, and the policy's verdict
    limits        rates, concurrency and budgets
    redaction     secrets in the head and in a small body
    approvals     a person's yes, where the verdict asks for one
    (routing)     the first DNS query, and the address check
    credentials   the first call that can reach Vault
    audit         the record, written before anything is dialled

Each step takes what an earlier one returned, and raises `Refused` to stop. Nothing leaves unless the last
line is reached, so there is no default to fall back to. Bodies then stream through `transit.py`.
Whatever a step reads of a body ahead of that takes a share of the worker's `room.py`.

No step asks the broker about a steady request. `link.py` keeps one event stream open to it, and when that
says that a task has ended or the policy has changed, or falls silent, `streams.py` cuts what is open.
"""
