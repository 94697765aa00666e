from pathlib import Path

import pytest

from keyhatch.cli.sandbox import view
from keyhatch.cli.sandbox.hidden import hidden_paths
from keyhatch.config.settings.loader import load_settings


@pytest.mark.parametrize(("home", "covered"), [("home/me", True), ("sbin", False), (".", False)])
def test_a_persons_home_is_covered_even_under_a_system_folder(tmp_path, monkeypatch, home, covered):
    system = tmp_path.resolve()
    (system / home).mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(view, "_SYSTEM", (system,))
    monkeypatch.setenv("HOME", str(system / home))
    assert view.home() == (system / home if covered else Path("/home/agent"))


def test_another_programs_policy_file_does_not_stop_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yaml").write_text("kind: NetworkPolicy\n")
    assert tmp_path.resolve() / ".keyhatch" in hidden_paths(None, load_settings(None, {}), [tmp_path])
