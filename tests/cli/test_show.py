import re

FUNCTION = """
from waypost import WorkflowRetryPolicy, current_step, task, workflow

@task(retry_policy=WorkflowRetryPolicy(2, 1))
async def charge(cents: int) -> str:
    if current_step().attempt == 1:
        raise ConnectionError("away")
    return "receipt"

@task
async def ship(to: str) -> str:
    return to

@workflow
async def checkout(ctx, to: str):
    return [await charge(5), await ship(to)]
"""

CYCLE = """
from waypost import WorkflowBuilder

def poll(ctx):
    return "poll" if ctx.iteration < 3 else None

flow = WorkflowBuilder("polling").add_step(poll, entrypoint=True).add_route("poll", ["poll"]).build()
"""


def test_a_functions_calls_are_shown_each_with_the_checkpoint_to_fork_it_from(waypost, tmp_path):
    (code := tmp_path / "shop.py").write_text(FUNCTION)
    run_id = waypost.json("run", str(code), "--set", "to=Oslo")["run_id"]
    shown = waypost.ok("show", run_id)
    assert re.search(r'charge\(cents=5\) +completed .* 2 attempts, .* of backoff +"receipt"', shown)
    assert "charge(cents=5) raised ConnectionError in attempt 1: away" in waypost.ok("history", run_id)

    before_shipping = re.search(r'(@\d+) +ship\(to="Oslo"\)', shown)[1]
    fork_id = waypost.json("fork", run_id + before_shipping, str(code), "--set", "to=Lima")["run_id"]
    assert re.search(r'kept +charge.*\n +@\d+ +ship\(to="Lima"\)', waypost.ok("show", fork_id))
    assert re.search(rf"Retries and forks\n +{fork_id[:11]} +completed", waypost.ok("show", run_id))


def test_a_step_on_a_cycle_counts_its_visits_and_lists_them_when_asked(waypost, tmp_path):
    (code := tmp_path / "cycle.py").write_text(CYCLE)
    run_id = waypost.json("run", str(code))["run_id"]
    assert re.search(r"poll +3 visits\n +poll\[3\] +completed", waypost.ok("show", run_id))
    assert re.findall(r"poll\[\d\]", waypost.ok("show", run_id, "--step", "poll")) == ["poll[1]", "poll[2]", "poll[3]"]


def test_what_a_failure_has_undone_is_listed(waypost, tmp_path):
    undo = "@charge.undo\nasync def refund(receipt: str, cents: int) -> None: ...\n"
    (code := tmp_path / "saga.py").write_text(FUNCTION.replace("return to", "raise LookupError(to)") + undo)
    waypost("run", str(code), "--set", "to=Nowhere")
    shown = waypost.ok("show", waypost.json("runs")[0]["run_id"])
    assert shown.startswith("checkout failed: step checkout raised LookupError: Nowhere")
    assert re.search(r"Undo\n +charge\(cents=5\) +undone", shown)
