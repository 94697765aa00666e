"""The broker: the only process that talks to Vault or the database, and that signs task tokens.

Brokers have no leader. All that they share is in the database, where writes take turns (`database`), so a
transaction that reads and then writes is never raced, and rows are numbered in the order they were committed.
News travels through one table of `events`, which every broker tails and every worker polls. A worker's poll
is at once its heartbeat and its acknowledgement, and that is how `tasks` knows that a task has been cut off.

`core.Broker` holds those parts. Each feature is a subpackage that adds its routes, loops and hooks to it, in
the order given in `features`. Programs outside the broker use only `protocol` and `client`.
"""
