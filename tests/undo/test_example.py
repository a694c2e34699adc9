import runpy
from pathlib import Path

SAGA = Path(__file__).parents[2] / "examples" / "order_saga.py"


def test_the_order_saga_is_undone_on_a_failure_a_refusal_and_a_cancel(capsys):
    runpy.run_path(SAGA, run_name="__main__")
    words = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    undone = ["reserved", "charged", "refunded", "released"]
    assert words == ["reserved", "charged", "shipped", "completed", *undone, "failed", *[*undone, "cancelled"] * 2]
