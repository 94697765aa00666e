"""Machines and containers made of Linux namespaces. They need no root, and reach no real network."""

import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from tests.harness.programs import KEYHATCH, clean_environment, eventually, need, running

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
_PATH = os.pathsep.join([str(Path(KEYHATCH).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])


class Machine(ExitStack):
    """A network namespace. Those made `beside` another can be joined to it by a cable."""

    def __init__(self, logs, beside=None):
        super().__init__()
        self.logs = logs
        unshare = [*beside.prefix, "unshare"] if beside else [need("unshare"), "--map-root-user"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(
            subprocess.Popen([*unshare, "--net", "sh", "-c", "echo; read _"], **pipes)
        )
        assert holder.stdout.readline(), "this kernel does not let a user make namespaces"
        self.pid = holder.pid
        self.prefix = [need("nsenter"), f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        self.shell("ip link set lo up")

    def run(self, *command):
        env = clean_environment(PATH=_PATH)
        return subprocess.run([*self.prefix, *command], env=env, capture_output=True, text=True, timeout=120)

    def shell(self, script):
        done = self.run("sh", "-ec", script)
        assert done.returncode == 0, done.stderr

    def start(self, name, command, probe=("true",)):
        """Leave it running, once the command `probe` succeeds."""
        log, env = self.logs / f"{name}.log", clean_environment(PATH=_PATH)
        process = self.enter_context(running([*self.prefix, *command], log, env=env))

        def ready():
            assert process.poll() is None, log.read_text()
            return self.run(*probe).returncode == 0 or time.sleep(1)  # a probe is a whole program

        eventually(ready, timeout=120)


def container(command, env, mounts, hosts):
    """A command that sees what it would in the image: a read-only root, and none of this machine's settings.

    `mounts` are (source, target, writable). `hosts` is the file that stands for /etc/hosts.
    """
    image = {"PATH": _PATH, "HOME": "/var/lib/keyhatch", "KEYHATCH_STATE_DIR": "/var/lib/keyhatch"}
    emptied = ["/etc", "/run", "/var/lib"]
    arguments = [
        need("bwrap"),
        "--die-with-parent",
        "--cap-drop",
        "ALL",
        "--ro-bind",
        "/",
        "/",
        "--dev",
        "/dev",
    ]
    for folder in emptied:
        arguments += ["--tmpfs", folder]
    arguments += ["--ro-bind", hosts, "/etc/hosts", "--ro-bind", CHECKOUT, CHECKOUT, "--dir", "/etc/keyhatch"]
    for source, target, writable in mounts:
        arguments += ["--bind" if writable else "--ro-bind", source, target]
    for folder in emptied:
        arguments += ["--remount-ro", folder]
    for name, value in (image | env).items():
        arguments += ["--setenv", name, value]
    return [*arguments, "--chdir", "/etc/keyhatch", *command]
