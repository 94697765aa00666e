"""The console: pages for people, rendered on the server, with nothing to build and nothing from elsewhere.

It has no powers of its own. A session stands for an API key (`sessions`), each page asks for the roles of
the API call that it mirrors (`visitor`), and each button calls the same function as that call does. Much of
what it shows was written by a sandbox, so `render` escapes every value and spells out invisible characters,
and the content security policy in `app` would stop a script even if that failed.
"""
