"""200 tasks through a killed broker, a sealed Vault, a stopped database and ends that race reads."""

import sys
import tempfile
import time
from pathlib import Path

from tests.harness.fault_run import fault_run


def main(size=200):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            final = fault_run(Path(folder), size)
        except AssertionError:
            print("every report true, and nothing left in Vault or PostgreSQL: missed")
            raise
    counts = ", ".join(f"{count} {state}" for state, count in final.most_common())
    print(f"{size} tasks in {time.monotonic() - start:.0f} s; their credentials: {counts}")
    print("every report true, and nothing left in Vault or PostgreSQL: met")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
