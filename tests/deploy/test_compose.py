"""The file is read by Compose itself, and its containers are run in namespaces. No engine is involved."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.harness.namespaces import CHECKOUT, DEPLOY, Machine, container
from tests.harness.programs import need


@pytest.fixture(scope="module")
def project():
    command = [need("docker-compose"), "-f", DEPLOY / "compose/compose.yaml", "config", "--format", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_the_sandbox_has_one_closed_network_and_shares_it_only_with_its_sidecar(project):
    services = project["services"]
    (name,) = services["sandbox"]["networks"]
    assert {service for service in services if name in services[service]["networks"]} == {
        "sandbox",
        "sidecar",
    }
    assert all(project["networks"][network]["internal"] for network in services["sidecar"]["networks"])
    assert [(v["source"], v["read_only"]) for v in services["sandbox"]["volumes"]] == [("shared", True)]


def test_the_image_is_built_from_the_package_alone_and_does_not_run_as_root(project):
    build = project["services"]["broker"]["build"]
    dockerfile = CHECKOUT / build["dockerfile"]
    rules = [
        line for line in dockerfile.with_suffix(".dockerignore").read_text().splitlines() if line[0] != "#"
    ]
    packaged = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"][
        "only-include"
    ]
    assert (Path(build["context"]), rules[0]) == (CHECKOUT, "*")
    assert {rule[1:] for rule in rules if rule[0] == "!"} == {
        *packaged,
        "README.md",
        "constraints.txt",
        "pyproject.toml",
    }
    assert re.findall(r"^USER (.*)", dockerfile.read_text(), re.MULTILINE) == ["10001:10001"]


def test_the_containers_work_together(project, tmp_path):
    (tmp_path / "hosts").write_text(f"127.0.0.1 localhost {' '.join(project['services'])}\n")
    for volume in project["volumes"]:
        (tmp_path / volume).mkdir()

    def inside(service, command):
        mounts = [
            (
                tmp_path / v["source"] / v.get("volume", {}).get("subpath", ""),
                v["target"],
                not v.get("read_only"),
            )
            for v in service["volumes"]
        ]
        return container([word.replace("$$", "$") for word in command], {}, mounts, tmp_path / "hosts")

    with Machine(tmp_path) as host:
        for name in ("broker", "proxy", "sidecar"):
            service = project["services"][name]
            check = inside(service, service["healthcheck"]["test"][1:])
            host.start(name, inside(service, ["keyhatch", *service["command"]]), check)
        sandbox = project["services"]["sandbox"]
        done = host.run(*inside(sandbox, [*sandbox["entrypoint"], *sandbox["command"], "--json"]))
    assert done.stdout, done.stderr
    results = {check["check"]: check["result"] for check in json.loads(done.stdout)["checks"]}
    assert (results["unlisted host refused"], results["no secret inside"]) == ("pass", "pass"), done.stdout
