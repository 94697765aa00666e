"""The commands: one thin module for each, named in `main`."""

import sys

# httpx would import its own command line, for 5 MB and a tenth of a second. It skips that on an ImportError.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
