import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waypost.inspection.changes import Difference, differences, marked

values = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "a", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"a": {"b": [1, 2]}}, {"a": {"b": [1, 3]}}, [Difference("a.b[1]", "changed", 2, 3)]),
        ({"a": 1}, {"b": None}, [Difference("a", "removed", before=1), Difference("b", "added")]),
        ([1, 2], [0, 1, 2], [Difference("[0]", "added", after=0)]),
        ([1, 2, 3], [1, 3], [Difference("[1]", "removed", before=2)]),
        ([1, 2], [1, 2, 2], [Difference("[2]", "added", after=2)]),
        ({"a.b": 1}, {"a.b": True}, [Difference('["a.b"]', "changed", 1, True)]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, [Difference("", "reordered", ["a", "b"], ["b", "a"])]),
        (
            [1, 2, {"a": 3}],
            [0, 1, 2, {"a": 4}],
            [Difference("[0]", "added", after=0), Difference("[3].a", "changed", 3, 4, path_before="[2].a")],
        ),
        ("a", ["a"], [Difference("", "changed", "a", ["a"])]),
    ],
)
def test_names_the_innermost_paths_with_their_old_and_new_values(before, after, expected):
    assert differences(before, after) == expected


@settings(max_examples=200, derandomize=True, deadline=None)
@given(values, values)
def test_finds_a_difference_exactly_when_the_json_text_differs(before, after):
    assert bool(differences(before, after)) == (json.dumps(before) != json.dumps(after))
    assert differences(before, json.loads(json.dumps(before))) == []


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("ab \n."), st.text("ab \n."))
def test_the_pieces_of_two_texts_make_up_those_texts(before, after):
    for found in marked(differences(before, after)):
        assert ["".join(side) for side in zip(*found.pieces, strict=True)] == [before, after]
