"""Approvals: one human's yes to exactly one request.

A worker that holds a request asks about its fingerprint (`asking`). That opens a `pending` approval, which
an approver turns into `approved` or `denied` (`deciding`); the next ask turns `approved` into `used`, in the
transaction that answers yes. Whatever is left open expires, or is cancelled with its task (`store`).
"""
