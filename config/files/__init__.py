"""Reads the YAML that people write: the policy, its cases and the settings.

`source` turns a file into plain data and remembers its lines. `place` validates that data against a model,
and words each error with its file, its line and a way to mend it.
"""
