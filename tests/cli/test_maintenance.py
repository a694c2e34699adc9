from tests.cli.kit import at_a_terminal


def remaining(waypost):
    return {run["run_id"] for run in waypost.json("runs")}


def test_without_a_terminal_deleting_needs_yes(waypost, each_store):
    run_id = waypost.run("echo")
    for command in ["delete", run_id], ["prune", "--older-than", "0s"]:
        assert "needs --yes" in waypost.mistake(*command, stdin=b"y\n")
        assert waypost.json(*command, "--dry-run", "--yes")["run_ids"] == [run_id]
    assert remaining(waypost) == {run_id}
    assert waypost.ok("delete", run_id, "--yes").startswith("Deleted 1 run")
    assert remaining(waypost) == set()


def test_at_a_terminal_deleting_asks_first(waypost):
    run_id = waypost.run("echo")
    for typed, left in ("", {run_id}), ("y", set()):
        with at_a_terminal("delete", run_id) as screen:
            screen.answer("for good? [y/N]", typed)
            assert screen.wait() == 0
        assert remaining(waypost) == left


def test_an_unfinished_run_is_deleted_only_by_force(waypost):
    run_id = waypost.run("refund")
    assert waypost.mistake("delete", run_id, "--yes").endswith("or add --force.")
    assert waypost.json("delete", run_id, "--yes", "--force")["run_ids"] == [run_id]


def test_prune_spares_what_is_young_unfinished_or_a_threads_state(waypost, each_store):
    done, failed, waiting = (waypost.run(name) for name in ("echo", "brittle", "refund"))
    turn = waypost.run("echo", "--thread", "chat")
    assert "needs --older-than or --status" in waypost.mistake("prune", "--yes")
    assert "No run matches" in waypost.ok("prune", "--older-than", "30d", "--yes")
    assert waypost.json("prune", "--status", "failed", "--yes")["run_ids"] == [failed]
    assert waypost.json("prune", "--older-than", "0s", "--yes")["run_ids"] == [done]
    assert waypost.json("prune", "--older-than", "0s", "--threads", "--yes")["run_ids"] == [turn]
    assert remaining(waypost) == {waiting}
