from pathlib import Path

import pytest

from tests.cli.kit import waypost  # noqa: F401

SAGA = str(Path(__file__).parents[2] / "examples" / "order_saga.py")
LARGE = 'order={"id": "A1", "cents": 90000, "city": "Oslo"}'


@pytest.mark.parametrize(("options", "status"), [((), "running"), (("--no-undo",), "cancelled")])
def test_a_cancel_leaves_the_undos_to_whoever_has_the_code(waypost, options, status):  # noqa: F811
    run_id = waypost.json("run", SAGA, "--set", LARGE)["run_id"]
    assert waypost.json("cancel", run_id, *options)["status"] == status
    resumed = waypost("resume", run_id, SAGA, code=4)
    told = resumed.out + resumed.err
    assert ("refunded" in told, "undo charge  completed" in told) == (status == "running",) * 2


def test_a_run_that_was_undone_is_offered_a_fork_that_works(waypost):  # noqa: F811
    failed = waypost("run", SAGA, "--set", 'order={"id": "A1", "cents": 5, "city": "Atlantis"}', code=1)
    command = (failed.out + failed.err).partition("fork it: waypost ")[2].split()
    mended = waypost(*command, "--set", 'order={"id": "A1", "cents": 5, "city": "Oslo"}', code=0)
    assert "charged 5 cents" in mended.out + mended.err
