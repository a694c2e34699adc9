import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waypost.adapters import WorkflowStepOutcome, WorkflowStepRequest
from waypost.errors import ValidationError

SAMPLES = json.loads((Path(__file__).parents[1] / "samples" / "step-envelopes.json").read_text())
REQUEST = WorkflowStepRequest("refund", "1", "d1", "run-1", "pay", "payments.pay", input="x", state={"amount": 180})

both = pytest.mark.parametrize(
    ("kind", "sample"),
    [(WorkflowStepRequest, SAMPLES["request"]), (WorkflowStepOutcome, SAMPLES["outcome"])],
    ids=["request", "outcome"],
)
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def nested(leaves, keys):
    return st.recursive(
        st.none() | st.booleans() | st.integers() | leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=6,
    )


any_text = st.text(st.characters(), max_size=5) | st.just("\ud800")
json_values = nested(st.text() | st.floats(allow_nan=False, allow_infinity=False), st.text())
junk = nested(any_text | st.floats() | st.binary(max_size=3), any_text | st.integers())


def test_the_samples_are_written_and_read_as_they_stand():
    outcome = WorkflowStepOutcome.for_request(REQUEST, status="completed", output="paid")
    assert REQUEST.to_dict() == json.loads(REQUEST.to_json()) == SAMPLES["request"]
    assert outcome.to_dict() == json.loads(outcome.to_json()) == SAMPLES["outcome"]
    assert WorkflowStepRequest.from_dict(SAMPLES["request"]) == REQUEST
    assert WorkflowStepOutcome.from_json(json.dumps(SAMPLES["outcome"])) == outcome


def test_the_key_names_the_step_and_not_the_attempt():
    key = REQUEST.step_idempotency_key
    assert replace(REQUEST, attempt=2, input="y", state_revision=9).step_idempotency_key == key
    for name in ("definition_digest", "workflow_run_id", "node_id"):
        assert replace(REQUEST, **{name: "é"}).step_idempotency_key != key
    assert replace(REQUEST, activation_index=1).step_idempotency_key != key


def test_a_request_whose_key_does_not_fit_is_refused():
    with pytest.raises(ValidationError, match="step_idempotency_key"):
        WorkflowStepRequest.from_dict(SAMPLES["request"] | {"node_id": "refund"})


@both
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"surprise": 1}, "surprise"),
        ({"schema_version": 2, "surprise": 1}, "schema_version 2"),
        ({"schema_version": True}, "schema_version True"),
        ({"activation_index": "0"}, "activation_index"),
        ({"activation_index": -1}, "activation_index"),
        ({"node_id": " "}, "node_id"),
        ({"metadata": []}, "metadata"),
        ({"metadata": {"score": float("nan")}}, "score"),
    ],
)
def test_a_wrong_field_is_refused_by_name(kind, sample, change, named):
    with pytest.raises(ValidationError, match=named):
        kind.from_dict(sample | change)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"status": "done"}, "status"),
        ({"status": "failed"}, "error"),
        ({"status": "failed", "error": {}}, "message"),
        ({"status": "failed", "error": "boom"}, "error"),
        ({"status": "completed", "error": {"message": "boom"}}, "error"),
        ({"status": "suspended"}, "suspension"),
        ({"status": "completed", "suspension": {}}, "suspension"),
        ({"status": "completed", "state_patch": [1]}, "state_patch"),
    ],
)
def test_an_outcome_that_contradicts_itself_is_refused(arguments, named):
    with pytest.raises(ValidationError, match=named):
        WorkflowStepOutcome.for_request(REQUEST, **arguments)


@pytest.mark.parametrize(
    "change",
    [{"workflow_run_id": "2"}, {"node_id": "2"}, {"activation_index": 2}, {"definition_digest": "2"}],
)
def test_an_outcome_answers_only_its_own_step(change):
    outcome = WorkflowStepOutcome.for_request(REQUEST, status="completed")
    outcome.check_answers(replace(REQUEST, attempt=2))
    with pytest.raises(ValidationError, match="another step"):
        outcome.check_answers(replace(REQUEST, **change))


def test_a_dict_shares_nothing_with_its_envelope():
    payload = REQUEST.to_dict()
    read = WorkflowStepRequest.from_dict(payload)
    payload["state"]["amount"] = 0
    assert REQUEST.state == read.state == {"amount": 180}


def test_the_deepest_value_that_a_run_can_hold_fits_in_an_envelope():
    request = replace(REQUEST, state={"deep": json.loads("[" * 200 + "]" * 200)})
    assert WorkflowStepRequest.from_json(request.to_json()) == request


@seeded
@given(json_values)
def test_any_json_value_survives_the_trip(value):
    outcome = WorkflowStepOutcome.for_request(REQUEST, status="completed", output=value)
    assert repr(WorkflowStepOutcome.from_json(outcome.to_json()).output) == repr(value)


@both
@seeded
@given(data=st.data())
def test_a_damaged_field_is_read_faithfully_or_refused(kind, sample, data):
    payload = sample | {data.draw(st.sampled_from(sorted(sample))): data.draw(junk)}
    try:
        envelope = kind.from_dict(payload)
    except ValidationError:
        return
    assert envelope.to_dict() == payload


@both
@seeded
@given(junk | st.sampled_from(["[" * 100_000, "1e999", "9" * 5000, '"\\ud800"', b'"\xff"']))
def test_junk_is_refused_with_our_own_error(kind, sample, value):
    for read in (kind.from_dict, kind.from_json):
        with pytest.raises(ValidationError):
            read(value)
