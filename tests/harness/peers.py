"""The proxies that keyhatch is measured against. Each gives its process id, its port and its CA."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.harness.programs import eventually, free_port, listening, running

SQUID = shutil.which("squid", path=f"{os.environ['PATH']}:/usr/sbin")
_CERTGEN = Path("/usr/lib/squid/security_file_certgen")  # only in a build with OpenSSL
_SQUID_CONF = """
http_port 127.0.0.1:{port} ssl-bump tls-cert={folder}/ca.pem tls-key={folder}/ca.key
sslcrtd_program {certgen}
sslcrtd_children 1
acl first at_step SslBump1
ssl_bump peek first
ssl_bump bump all
tls_outgoing_options cafile={folder}/origins.pem
acl origin dstdomain -n localhost
http_access allow origin
http_access deny all
cache deny all
access_log stdio:{folder}/access.log
cache_log {folder}/cache.log
pid_filename none
pinger_enable off
dns_nameservers 127.0.0.1
hosts_file {folder}/hosts
visible_hostname localhost
shutdown_lifetime 0 seconds
"""


def has_squid():
    return bool(SQUID) and _CERTGEN.exists()


@contextmanager
def mitmdump(folder, pki):
    """With no addon and no policy. It streams large bodies, which it otherwise holds whole."""
    folder.mkdir()
    port = free_port()
    options = {"confdir": folder, "ssl_verify_upstream_trusted_ca": pki.ca_file, "stream_large_bodies": "64k"}
    command = [
        Path(sys.executable).with_name("mitmdump"),
        "-q",
        "--listen-host=127.0.0.1",
        f"--listen-port={port}",
    ]
    with running(
        [*command, *(f"--set={key}={value}" for key, value in options.items())], folder / "log"
    ) as process:
        _await(process, port, folder)
        yield process.pid, port, folder / "mitmproxy-ca-cert.pem"


@contextmanager
def squid(folder, pki):
    """With ssl-bump, one allowed host and an access log."""
    folder.mkdir()
    port = free_port()
    new_key = "-noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout ca.key"
    new_ca = f"req -x509 {new_key} -subj /CN=Squid -out ca.pem"
    subprocess.run(["openssl", *new_ca.split()], cwd=folder, check=True, capture_output=True)
    shutil.copy(pki.ca_file, folder / "origins.pem")
    (folder / "hosts").write_text("127.0.0.1 localhost\n")
    (folder / "squid.conf").write_text(_SQUID_CONF.format(port=port, folder=folder, certgen=_CERTGEN))
    if os.geteuid() == 0:  # Squid gives up root
        folder.parent.chmod(0o711)
        for path in (folder, *folder.iterdir()):
            shutil.chown(path, "proxy")
    with running([SQUID, "-N", "-n", f"bench{port}", "-f", folder / "squid.conf"], folder / "log") as process:
        _await(process, port, folder)
        yield process.pid, port, folder / "ca.pem"


def _await(process, port, folder):
    eventually(lambda: process.poll() is not None or listening(port))
    assert process.poll() is None, (folder / "log").read_text()
