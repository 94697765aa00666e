"""Vault, as the broker and its admin use it. Everything here blocks, so it runs in threads.

The broker's own login can read no secret. It can make an orphan token from one token role for each
credential, and renew and revoke what such a token has borrowed. Each token names its task, tool and subject,
so Vault's audit log does too, and lives for a minute at a time, so nothing outlasts the last broker by more.

    transport   one HTTP call: TLS, nodes, retries, and errors that are safe to print
    login       the broker's own token
    paths       where things are
    client      the calls that the broker makes
    plan        the policies and roles that those calls need
"""
