"""Runs the benchmarks named, or all of them, one after another and each in a process of its own."""

import subprocess
import sys
from pathlib import Path

ALL = sorted(
    path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef main(" in path.read_text()
)

names = sys.argv[1:] or ALL
if unknown := set(names) - set(ALL):
    sys.exit(f"There is no benchmark {', '.join(sorted(unknown))}. There are: {', '.join(ALL)}.")
failed = []
for name in names:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"tests.bench.{name}"]).returncode:
        failed.append(name)
sys.exit(f"\nThese did not finish: {', '.join(failed)}" if failed else 0)
