"""The stored forms of lists, sets, tuples, mappings and unions."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from waypost.history.attachments import Attachment
from waypost.history.codecs.form import Form
from waypost.history.codecs.scalars import Choice, Primitive
from waypost.history.libraries import in_order
from waypost.history.unfit import Unfit
from waypost.history.values import JsonValue, as_json

TAG, TAGGED = "$type", "$value"
# These also take values of other types: `str` an enum of strings, `float` an int. So a union tries them last.
_BREADTH = {"str": 1, "int": 1, "Decimal": 2, "float": 3, "Any": 4}


class Items(Form):
    """A list, a deque or a tuple of any length."""

    def __init__(self, cls: type, item: Form) -> None:
        self._cls, self._item, self.name = cls, item, f"{cls.__name__}[{item.name}]"
        self.is_plain = cls is list and item.is_plain

    def item(self) -> Form:
        return self._item

    def dump(self, value: Any) -> JsonValue:
        if not isinstance(value, self._cls):
            raise self.mismatch(value)
        if isinstance(value, collections.deque) and value.maxlen is not None:
            raise Unfit("the deque would come back without its maxlen. Use a list.")
        return self._item.dump_all(value)

    def load(self, stored: JsonValue, lax: bool) -> Any:
        if type(stored) is not list:
            raise self.mismatch(stored)
        items = self._item.load_all(stored, lax)
        try:
            return items if self._cls is list else self._cls(items)
        except TypeError as error:
            raise Unfit(f"{error}.") from None

    def is_native(self, stored: JsonValue) -> bool:
        return self._cls is list and type(stored) is list and all(map(self._item.is_native, stored))

    def resembles(self, stored: JsonValue) -> bool:
        return type(stored) is list


class Set(Items):
    """A set or a frozenset, stored as a sorted list."""

    def dump(self, value: Any) -> JsonValue:
        if not isinstance(value, set | frozenset):
            raise self.mismatch(value)
        return in_order(self._item.dump_all(value))


class Row(Form):
    """A tuple with a type for each place."""

    def __init__(self, places: Sequence[Form]) -> None:
        self._places, self.name = places, f"tuple[{', '.join(each.name for each in places)}]"

    def dump(self, value: Any) -> JsonValue:
        self._check(value, tuple)
        return [place.dump_at(index, value[index]) for index, place in enumerate(self._places)]

    def load(self, stored: JsonValue, lax: bool) -> Any:
        self._check(stored, list)
        return tuple(place.load_at(index, stored[index], lax) for index, place in enumerate(self._places))

    def _check(self, items: Any, cls: type[Sequence[Any]]) -> None:
        if not isinstance(items, cls):
            raise self.mismatch(items)
        if len(items) != len(self._places):
            raise Unfit(f"expected {len(self._places)} items, got {len(items)}.")

    def resembles(self, stored: JsonValue) -> bool:
        return type(stored) is list


class Table(Form):
    """A mapping. It is an object if its keys are stored as text or are ints, and else a list of pairs."""

    def __init__(self, cls: type, key: Form, member: Form) -> None:
        self._cls, self._key, self._member = cls, key, member
        self._pair = Row([key, member])
        self.name = f"{cls.__name__}[{key.name}, {member.name}]"
        self.is_plain = cls is dict and key.name == "str" and key.is_plain and member.is_plain

    def dump(self, value: Any) -> JsonValue:
        if not isinstance(value, Mapping) or isinstance(value, Attachment):
            raise self.mismatch(value)
        try:
            keys = self._key.dump_all(value.keys())
        except Unfit as unfit:
            raise Unfit(f"in one of its keys, {unfit}") from None
        try:
            members = self._member.dump_all(value.values())
        except Unfit as unfit:
            unfit.path[-1] = keys[unfit.path[-1]]
            raise
        if self._key.name == "int":
            keys = list(map(str, as_json(keys)))
        if {str}.issuperset(map(type, keys)):
            return dict(zip(keys, members, strict=True))
        return list(map(list, zip(keys, members, strict=True)))

    def load(self, stored: JsonValue, lax: bool) -> Any:
        if type(stored) is dict:
            names = list(stored)
            try:
                keys = self._key.load_all(names, lax or self._key.name == "int")
                pairs = list(zip(keys, self._member.load_all(list(stored.values()), lax), strict=True))
            except Unfit as unfit:
                unfit.path[-1] = names[unfit.path[-1]]
                raise
        elif self.resembles(stored):
            pairs = self._pair.load_all(stored, lax)
        else:
            raise self.mismatch(stored)
        try:
            table = dict(pairs)
        except TypeError as error:
            raise Unfit(f"{error}.") from None
        if len(table) < len(pairs):
            raise Unfit("two of its keys are equal.")
        return table if self._cls is dict else self._cls(table)

    def is_native(self, stored: JsonValue) -> bool:
        if self._cls is not dict or type(stored) is not dict:
            return False
        return all(map(self._key.is_native, stored)) and all(map(self._member.is_native, stored.values()))

    def resembles(self, stored: JsonValue) -> bool:
        return type(stored) is dict or (type(stored) is list and bool(stored) and self._key.name not in ("str", "int"))


class Union(Form):
    """One of several types.

    A value is stored as its own type stores it. Only if another member could read that too does it get a tag, as in
    `{"$type": "Cat", "name": "Tom"}` or `{"$type": "date", "$value": "2030-01-31"}`. So the order of the members
    never matters, and a deploy may change it.
    """

    def __init__(self, members: Sequence[Form]) -> None:
        self.members = members
        self._narrowest_first = sorted(members, key=lambda each: _BREADTH.get(each.name, 0))
        self.name = " | ".join(each.name for each in members)
        self._not_none = [each for each in members if each.name != "None"]
        self.is_plain = all(isinstance(each, Primitive | Choice) and each.is_plain for each in members)

    def item(self) -> Form | None:
        return self._not_none[0].item() if len(self._not_none) == 1 else None

    def dump(self, value: Any) -> JsonValue:
        member, stored = self._dump_as_a_member(value)
        has_tag = type(stored) is dict and (TAG in stored or TAGGED in stored)
        if not has_tag and self._is_plainly(member, stored):
            return stored
        if sum(each.name == member.name for each in self.members) > 1:
            raise Unfit(f"two types of its union are named {member.name}, and look alike when stored. Rename one.")
        if type(stored) is dict and not has_tag:
            return {TAG: member.name, **stored}
        return {TAG: member.name, TAGGED: stored}

    def _dump_as_a_member(self, value: Any) -> tuple[Form, JsonValue]:
        faults = []
        for member in self._narrowest_first:
            try:
                return member, member.dump(value)
            except Unfit as unfit:
                faults.append(unfit)
        raise self._likeliest(faults, value)

    def _is_plainly(self, member: Form, stored: JsonValue) -> bool:
        rivals = [each for each in self.members if each is not member and each.resembles(stored)]
        if not rivals or member.is_native(stored):
            return True
        if any(each.has_fields for each in rivals):  # Loading those would take exponential time in a tree of them.
            return False
        for rival in rivals:
            with contextlib.suppress(Unfit):
                rival.load(stored, False)
                return False
        return True

    def load(self, stored: JsonValue, lax: bool) -> Any:
        if type(stored) is dict and TAG in stored:
            for member in self.members:
                if member.name == stored[TAG]:
                    untagged = {key: each for key, each in stored.items() if key != TAG}
                    return member.load(untagged.get(TAGGED, untagged), lax)
            raise Unfit(f"its {TAG} is {stored[TAG]!r}, which is not in {self.name}.")
        likely = [each for each in self.members if each.resembles(stored)]
        if len(likely) > 1:
            likely.sort(key=lambda each: not each.is_native(stored))
            if type(stored) is dict and not lax and not likely[0].is_native(stored):
                self._check_one_fits(likely, stored)
        faults = []
        # A person's "5" resembles no member of `int | None`, and their object may have a key that none knows.
        is_loose = lax and not (likely and type(stored) is dict)
        for member in likely + [each for each in self.members if is_loose and each not in likely]:
            try:
                return member.load(stored, lax and not member.is_native(stored))
            except Unfit as unfit:
                faults.append(unfit)
        raise self._likeliest(faults, stored)

    def _check_one_fits(self, members: list[Form], stored: JsonValue) -> None:
        """An object that `dump` did not write, such as an engine's, may lack the tag that it needs."""
        names = []
        for member in members:
            with contextlib.suppress(Unfit):
                member.load(stored, False)
                names.append(member.name)
        if len(names) > 1:
            raise Unfit(f'it could be a {" or a ".join(names)}. Say which, as in "{TAG}": "{names[0]}".')

    def _likeliest(self, faults: list[Unfit], value: object) -> Unfit:
        """The fault of the member that got furthest, unless each of them expected another type altogether."""
        telling = [each for each in faults if each.path or not str(each).startswith("expected ")]
        return max(telling, key=lambda each: len(each.path)) if telling else self.mismatch(value)

    def is_native(self, stored: JsonValue) -> bool:
        is_tagged = type(stored) is dict and TAG in stored
        return not is_tagged and any(each.is_native(stored) for each in self.members)


class AnyCollection(Union):
    """`Sequence`, `Collection` or `Iterable`. A list is stored plainly, and a tuple or a set with a tag."""

    def __init__(self, item: Form, *, with_sets: bool) -> None:
        super().__init__([Items(list, item), Items(tuple, item), *[Set(frozenset, item)] * with_sets])

    def item(self) -> Form | None:
        return self.members[0].item()

    def _is_plainly(self, member: Form, stored: JsonValue) -> bool:
        return member is self.members[0]

    def resembles(self, stored: JsonValue) -> bool:
        return type(stored) is list or (type(stored) is dict and TAG in stored)
