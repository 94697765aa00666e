"""The record: one append-only chain of JSON lines, which anyone with the public key can check.

Each line holds the hash of the line before it, and ends with its own (`chain`). The database keeps the very
bytes that were hashed, beside a few columns to search by (`store`, `search`). Workers' reports arrive in
batches (`ingest`); the broker's own events are appended in the transaction that causes them. A checkpoint is
a record like any other, whose signature vouches for all that came before it (`checkpoints`). `verify` and
`receipt` need neither the database nor the broker.
"""
