from tests.harness.fault_run import fault_run


def test_nothing_is_left_and_every_report_was_true(tmp_path):
    """`python -m tests.bench.vault_faults` is the same run with 200 tasks."""
    final = fault_run(tmp_path, 30)
    assert final["revoked"] >= 20
    assert final.keys() <= {"revoked", "unconfirmed", "expires"}
