"""For tests that are about more than one worker. `/readyz` waits only for the first."""

import psutil

from tests.harness.programs import eventually


def wait_for_workers(stack):
    def listening(worker):
        return any(it.status == psutil.CONN_LISTEN for it in worker.net_connections())

    eventually(lambda: sum(map(listening, stack.children("worker"))) == stack.settings["proxy"]["workers"])
