"""An attachment as a value, without a store."""

import copy
import dataclasses
import json
import pickle
from typing import Any

import pydantic
import pytest
from pydantic_ai import BinaryContent

from tests.attachments.kit import note
from waypost import Attachment, ValidationError
from waypost.definition.template import render
from waypost.history.attachments import MAX_ATTACHMENT_BYTES
from waypost.history.codecs import codec_for
from waypost.history.values import to_json


async def test_it_is_its_reference_and_cannot_change():
    data = bytearray(b"hello")
    file = Attachment(data, name="a.txt")
    data[0] = 0
    assert json.loads(json.dumps(file)) == {
        "$attachment": "2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824",
        "size": 5,
        "media_type": "text/plain",
        "name": "a.txt",
    }
    for other in file, copy.deepcopy(file), pickle.loads(pickle.dumps(file)), to_json(file):
        assert (other, hash(other), await other.read(), other.read_sync()) == (file, hash(file), b"hello", b"hello")
    with pytest.raises(TypeError, match="cannot be changed"):
        file["name"] = "b.txt"


@pytest.mark.parametrize(
    ("name", "media_type"),
    [("A.JPG", "image/jpeg"), ("a.tgz", "application/octet-stream"), (None, "application/octet-stream")],
)
def test_the_media_type_follows_the_name(name, media_type):
    assert Attachment(b"", name=name).media_type == media_type


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cat.png"], "Attachment.from_file"),
        ([b"", "png"], "looks like 'image/png'"),
        ([b"", "image/png\r\nSet-Cookie: a"], "looks like 'image/png'"),
        ([b"", None, "a" * 513], "at most 512 bytes"),
        ([b"", None, "\udc80"], "must be text"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    with pytest.raises(ValidationError, match=words):
        Attachment(*arguments)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "film.mp4").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(ValidationError, match=r"film.mp4' is over the limit of 256 MiB"):
        Attachment.from_file(path)
    with pytest.raises(ValidationError, match="over the limit of 256 MiB"):
        Attachment(bytes(MAX_ATTACHMENT_BYTES + 1))


def test_other_objects_with_the_key_stay_json():
    for value in {"$attachment": "a.png"}, {**note("a"), "more": 1}, {**note("a"), "size": "1"}:
        assert type(to_json(value)) is dict and to_json(value) == value


@dataclasses.dataclass
class Scan:
    pages: list[Attachment]


class Claim(pydantic.BaseModel):
    receipt: Attachment | None
    extra: dict[str, Any] = {}


@pytest.mark.parametrize(
    ("annotation", "wrap", "unwrap"),
    [
        (Attachment, lambda file: file, lambda value: value),
        (str | dict[str, Any] | Attachment, lambda file: file, lambda value: value),
        (dict[str, Any], lambda file: {"a": [file]}, lambda value: value["a"][0]),
        (set[Attachment], lambda file: {file}, set.pop),
        (Scan, lambda file: Scan([file]), lambda value: value.pages[0]),
        (Claim, lambda file: Claim(receipt=file), lambda value: value.receipt),
        (Claim, lambda file: Claim(receipt=None, extra={"a": file}), lambda value: value.extra["a"]),
        (Any, lambda file: Claim(receipt=file), lambda value: value["receipt"]),
        (Any, lambda file: Claim(receipt=None, extra={"a": file}), lambda value: value["extra"]["a"]),
        (Any, lambda file: dataclasses.asdict(Scan([file])), lambda value: value["pages"][0]),
        (Any, lambda file: Scan([file]), lambda value: value["pages"][0]),
    ],
)
def test_it_keeps_its_bytes_inside_any_type(annotation, wrap, unwrap):
    codec = codec_for(annotation)
    back = unwrap(codec.load(codec.dump(wrap(note("a")), "It"), "It"))
    assert (back, back.read_sync()) == (note("a"), b"a")


def test_a_declared_attachment_takes_nothing_else():
    with pytest.raises(ValidationError, match="expected Attachment, got bytes"):
        codec_for(Attachment).dump(b"a", "It")


def test_a_library_s_own_image_becomes_one():
    [stored] = to_json([BinaryContent(b"gif", media_type="image/gif")])
    assert (stored, stored.read_sync()) == (Attachment(b"gif", "image/gif"), b"gif")


def test_a_template_keeps_attachments_as_parts():
    a, b = note("a"), note("b")
    state = {"one": a, "many": [a, b], "who": "Ada"}
    assert render("Is {one} by {who}?", state) == ["Is ", a, " by Ada?"]
    assert render("{one} {many}", state) == [a, a, b]
    assert render("Rename {one.name}", state) == "Rename note.txt"
