from pathlib import Path

import pytest

from tests.cli.kit import FLOWS


def test_an_approval_is_recorded_with_who_and_why_and_counts_once(waypost, each_store):
    run_id = waypost.run("refund")
    [answer] = waypost.json("approve", run_id, "--by", "finance", "--reason", "small")["answers"]
    assert (answer["approved"], answer["by"], answer["reason"]) == (True, "finance", "small")
    assert "already approved by finance" in waypost.mistake("reject", run_id)
    assert waypost.json("resume", run_id, FLOWS)["text"] == "paid 180"


def test_a_rejection_keeps_the_step_from_running(waypost, each_store):
    run_id = waypost.run("refund")
    output = waypost("reject", run_id, "--by", "ana", "--reason", "fraud", "--continue", FLOWS, code=4).out
    assert "was rejected by ana (fraud)" in output
    assert "pay" not in waypost.json("show", run_id)["state"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [(["answer", "no"], "approve or reject"), (["approve", "--value", "false"], "waypost reject")],
)
def test_a_no_never_passes_as_an_approval(waypost, arguments, advice):
    assert advice in waypost.mistake(arguments[0], waypost.run("refund"), *arguments[1:])
    assert len(waypost.json("inbox")) == 1


def test_one_of_several_questions_is_named_by_its_step_or_its_id(waypost):
    run_id = waypost.run("two")
    assert "several open questions" in waypost.mistake("approve", run_id)
    assert "no open question 'nope'" in waypost.mistake("approve", run_id, "-q", "nope")
    [left] = waypost.json("approve", run_id, "-q", "other")["interrupts"]
    assert left["node_name"] == "score"
    assert waypost.json("approve", run_id, "-q", left["interrupt_id"][:12])["interrupts"] == []


def test_an_answer_must_fit_its_schema(waypost, each_store):
    run_id = waypost.run("ship")
    sketch = '{"city": string, "floor": integer, "speed": "fast" | "slow", "insured"?: boolean}'
    assert f"VALUE is {sketch}" in waypost.ok("show", run_id)
    assert sketch in waypost.mistake("approve", run_id)
    assert "'floor' is a required property" in waypost.mistake("answer", run_id, '{"city": "Oslo"}')
    assert "not JSON" in waypost.mistake("answer", run_id, '{"city": ')
    address = b'{"city": "Oslo", "floor": 2, "speed": "fast"}'
    assert waypost.json("answer", run_id, "-", "--continue", FLOWS, stdin=address)["state"]["result"]["floor"] == 2


@pytest.mark.parametrize(("typed", "value"), [("123", "123"), ("[draft", "[draft"), ('"quoted"', "quoted")])
def test_a_question_that_wants_text_gets_text(waypost, typed, value):
    assert waypost.json("answer", waypost.run("name"), typed, "--continue", FLOWS)["state"]["result"] == value


def test_a_signal_is_sent_once_for_a_key(waypost, each_store):
    run_id = waypost.run("listen")
    assert "waits for the signal 'paid'" in waypost.ok("show", run_id)
    assert "Sent 'paid'" in waypost.ok("signal", run_id, "paid", "--key", "k", "--", "-5")
    assert "none was sent" in waypost.ok("signal", run_id, "paid", "6", "--key", "k")
    assert waypost.json("resume", run_id, FLOWS)["state"]["result"] == -5


def test_cancelling_closes_the_questions_and_spares_a_finished_run(waypost, each_store):
    assert "was cancelled: not needed" in waypost.ok("cancel", waypost.run("refund"), "--reason", "not needed")
    assert waypost.json("inbox") == []
    assert "has already completed" in waypost.mistake("cancel", waypost.run("echo"))


@pytest.mark.parametrize("nullable", ["false", "true"])
@pytest.mark.parametrize(("words", "value"), [("approve", True), ("answer yes", True), ("answer No", False)])
def test_a_boolean_question_takes_a_yes_a_no_or_an_approval(waypost, nullable, words, value):
    command, *typed = words.split()
    run_id = waypost.run("confirm", "--set", f"nullable={nullable}")
    assert waypost.json(command, run_id, *typed, "--continue", FLOWS)["state"]["result"] is value


def test_a_question_without_a_reason_goes_by_its_name(waypost):
    run_id = waypost.run("confirm")
    for command in ["inbox"], ["show", run_id], ["approve", run_id]:
        assert "Step confirm asks: send?" in waypost.ok(*command)


def test_a_run_is_found_in_whichever_store_of_the_file_has_it(waypost):
    lines = [f"{name} = refunding('{name}').build().with_store('{name}.db')" for name in ("unused", "one", "two")]
    Path("stores.py").write_text("\n".join(["from tests.cli.flows import refunding", *lines]))
    first, second = (waypost.json("run", f"stores.py:{name}")["run_id"] for name in ("one", "two"))
    assert "several stores" in waypost.mistake("approve", "wf_", "--continue", "stores.py")
    assert "two.db" in waypost.mistake("resume", "nope", "stores.py")
    for run_id in second, first:
        assert waypost.json("approve", run_id, "--continue", "stores.py")["text"] == "paid 180"
    assert not Path("unused.db").exists()


def test_a_bare_no_does_not_pass_a_question_without_a_schema(waypost):
    run_id = waypost.run("book")
    assert "waypost approve" in waypost.ok("show", run_id)
    refused = waypost("answer", run_id, "No")
    assert (refused.code, "waypost reject" in refused.err) == (2, True)

    waypost.ok("answer", run_id, '"No"', "--continue", f"{FLOWS}:book")
    assert waypost.json("show", run_id)["text"] == "No"
