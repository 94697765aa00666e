"""Text from a sandbox, made fit to show to a person."""


def printable(text: str, *, keep: str = "") -> str:
    """Spell out control and direction characters, so that they cannot move the cursor or reorder a line."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
