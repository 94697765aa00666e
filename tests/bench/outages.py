"""Two brokers, two proxies, PostgreSQL and Vault under steady load, each killed in turn.

python -m tests.bench.outages [ROUNDS]
"""

import statistics
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.harness.outages import Outages
from tests.harness.programs import eventually

CUTS = 20


def main():
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 and sys.argv[1].isdigit() else 1
    with tempfile.TemporaryDirectory() as folder, Outages(Path(folder)) as run:
        cluster = run.cluster
        parts = [*cluster.brokers, *cluster.proxies, cluster.postgres, cluster.vault] * rounds
        with run.load():
            for part in parts:
                run.outage(part, 5 if part is cluster.postgres else 1)  # past the proxies' grace
            cuts = [run.cut() * 1000 for _ in range(CUTS)]
        run.wind_up()
        with suppress(AssertionError):
            eventually(lambda: not run.not_recorded_once() and not run.left_in_vault(), timeout=30)

        print(f"{len(parts)} kills; the origin received {len(run.received())} requests")
        answers = Counter(run.answers.values()).most_common()
        print("  answers:", ", ".join(f"{count} {code}" for code, count in answers))
        report("refused requests that reached the origin", run.refused_but_received())
        report("tasks over their limit", run.over_their_limit())
        report("requests not on the record exactly once", run.not_recorded_once())
        report("leases and tokens left in Vault", run.left_in_vault())
        chain = run.verified_chain()
        report(f"faults in the chain of {chain.last} records", chain.history_changed)
        figures = f"median {statistics.median(cuts):.0f} ms, worst of {CUTS} {max(cuts):.0f} ms"
        print(f"  cut on both proxies: {figures}; target 250 ms: {'met' if max(cuts) < 250 else 'missed'}")


def report(what, found):
    print(f"  {what}: {len(found)}; target 0: {'missed' if found else 'met'}")


if __name__ == "__main__":
    main()
