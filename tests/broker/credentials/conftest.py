import pytest

from tests.harness.front import Front
from tests.harness.postgres import Postgres
from tests.harness.vault import DevVault


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with DevVault(tmp_path_factory.mktemp("vault")) as vault:
        yield vault


@pytest.fixture(scope="module")
def postgres(vault):
    """The database whose users Vault makes."""
    with Postgres() as postgres:
        brief, capped = {"default_ttl": "3s"}, {"default_ttl": "3s", "max_ttl": "3s"}
        vault.mount_database(postgres, app={"default_ttl": "10m"}, brief=brief, capped=capped)
        yield postgres


@pytest.fixture(scope="module")
def front(vault):
    with Front(vault.port) as front:
        yield front
