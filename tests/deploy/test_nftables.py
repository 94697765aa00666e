"""The recipe as it ships, loaded on a router between two sandboxes and a stand-in for the internet."""

import json
import sys
from contextlib import ExitStack

import pytest

from tests.harness.namespaces import DEPLOY, Machine
from tests.harness.programs import eventually, need

# Listeners note what arrives, since a datagram has leaked even if no answer gets back.
LISTEN = """
import select, socket
dual = {"family": socket.AF_INET6, "dualstack_ipv6": True}
streams = [socket.create_server(("::", port), **dual) for port in (443, 8080, 8081)]
datagrams = [socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) for _ in range(2)]
for listener, port in zip(datagrams, (53, 8080)):
    listener.bind(("::", port))
print("ready", flush=True)
while True:
    for listener in select.select(streams + datagrams, [], [])[0]:
        peer = listener.accept()[0] if listener in streams else listener
        print(peer.recv(100).decode(), flush=True)
"""
SEND = """
import contextlib, json, socket, sys
for label, kind, address, port in json.loads(sys.argv[1]):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, getattr(socket, kind)) as sender:
        sender.settimeout(float(sys.argv[2]))
        sender.connect((address, port))
        sender.send(label.encode())
"""
TCP, UDP = "SOCK_STREAM", "SOCK_DGRAM"
ROUTER, SANDBOX, NEIGHBOUR, OUTSIDE = "192.0.2.1", "192.0.2.10", "192.0.2.20", "198.51.100.2"
WAYS_OUT = {
    "the broker": (TCP, ROUTER, 8081),
    "the router's DNS": (UDP, ROUTER, 53),
    "the proxy's port by UDP": (UDP, ROUTER, 8080),
    "the router by IPv6": (TCP, "2001:db8:1::1", 8081),
    "the outside": (TCP, OUTSIDE, 443),
    "the outside on the proxy's port": (TCP, OUTSIDE, 8080),
    "outside DNS": (UDP, OUTSIDE, 53),
    "the outside by IPv6": (TCP, "2001:db8:3::2", 443),
    "another sandbox": (TCP, NEIGHBOUR, 443),
}


class Network(ExitStack):
    def __init__(self, logs):
        super().__init__()
        need("nft"), need("ip")
        self.logs = logs
        self.router = self.enter_context(Machine(logs))
        self.router.shell("cd /proc/sys/net; echo 1 | tee ipv4/ip_forward ipv6/conf/all/forwarding")
        self.router.shell("cd /proc/sys/net; echo 0 | tee ipv4/conf/*/rp_filter ipv6/conf/*/accept_dad")
        self.sandbox = self._attach("sbx1", SANDBOX, "2001:db8:1:")
        self.neighbour = self._attach("sbx2", NEIGHBOUR, "2001:db8:2:")
        self.outside = self._attach("uplink", OUTSIDE, "2001:db8:3:")
        for name in ("router", "sandbox", "neighbour", "outside"):
            getattr(self, name).start(name, [sys.executable, "-c", LISTEN])
        eventually(lambda: self._heard().count("ready") == 4)

    def send(self, machine, round, ways, patience=20):
        probes = [(f"{round}: {label}", *way) for label, way in ways.items()]
        assert machine.run(sys.executable, "-c", SEND, json.dumps(probes), str(patience)).returncode == 0

    def arrived(self, round):
        return {line.partition(": ")[2] for line in self._heard() if line.startswith(f"{round}: ")}

    def _heard(self):
        return [line for log in self.logs.glob("*.log") for line in log.read_text().splitlines()]

    def _attach(self, cable, address, prefix):
        machine = self.enter_context(Machine(self.logs, beside=self.router))
        machine.shell("echo 0 | tee /proc/sys/net/ipv6/conf/*/accept_dad")
        self.router.shell(f"""
            ip link add {cable} type veth peer name eth0 netns {machine.pid}
            ip address add {ROUTER} peer {address} dev {cable}
            ip address add {prefix}:1/64 dev {cable}
            ip link set {cable} up""")
        machine.shell(f"""
            ip address add {address} peer {ROUTER} dev eth0
            ip address add {prefix}:2/64 dev eth0
            ip link set eth0 up
            ip route add default via {ROUTER}
            ip route add default via {prefix}:1""")
        return machine


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network")) as network:
        network.send(network.sandbox, "open", WAYS_OUT)
        network.send(network.outside, "open", {"inwards": (TCP, SANDBOX, 443)})
        eventually(
            lambda: network.arrived("open") == {*WAYS_OUT, "inwards"}
        )  # so that a block means something
        for _ in range(2):
            network.router.shell(f"nft -f '{DEPLOY}/nftables/keyhatch.nft'")
        yield network


def test_a_sandbox_reaches_the_proxy_and_nothing_else(network):
    network.send(network.sandbox, "closed", WAYS_OUT, patience=0.5)
    network.send(network.sandbox, "closed", {"the proxy": (TCP, ROUTER, 8080)})
    assert eventually(lambda: network.arrived("closed")) == {"the proxy"}


def test_only_the_router_can_connect_to_a_sandbox_and_its_own_traffic_is_left_alone(network):
    network.send(network.outside, "in", {"from outside": (TCP, SANDBOX, 443)}, patience=0.5)
    network.send(network.router, "in", {"to a sandbox": (TCP, SANDBOX, 443), "out": (TCP, OUTSIDE, 443)})
    eventually(lambda: len(network.arrived("in")) >= 2)
    assert network.arrived("in") == {"to a sandbox", "out"}


def test_a_packet_with_another_sandboxs_address_is_dropped(network):
    def dropped():
        return network.router.run("nft", "list", "chain", "inet", "keyhatch", "prerouting").stdout

    assert "packets 0 " in dropped()
    network.neighbour.shell(
        f"ip address add {SANDBOX} dev eth0; ip route replace {ROUTER} dev eth0 src {SANDBOX}"
    )
    network.neighbour.shell(f"ip route del {ROUTER} dev eth0 proto kernel 2>/dev/null || true")
    network.send(network.neighbour, "borrowed", {"the proxy": (TCP, ROUTER, 8080)}, patience=0.5)
    assert "packets 0 " not in dropped()
    assert network.arrived("borrowed") == set()
