"""Tools that note their calls."""

import datetime

from pydantic import BaseModel, Field

from waypost import current_step
from waypost.calls.context import running_step
from waypost.testing import note_effect


class Parcel(BaseModel):
    order_id: int = Field(serialization_alias="orderId")
    sent: datetime.date


class Desk:
    def __init__(self):
        self.calls = []

        def look_up(order: int) -> Parcel:
            self.note("look_up", order)
            return Parcel(order_id=order, sent=datetime.date(2026, 1, 2))

        def refund(amount: int, note: str = "") -> str:
            self.note("refund", amount)
            return f"Refunded {amount}."

        self.look_up, self.refund = look_up, refund

    def note(self, tool, argument):
        self.calls.append((tool, argument))
        note_effect(f"{tool} {argument}", key=running_step.get() and current_step().effect_key)

    def clerk(self, library, server, **options):
        return library.agent(server.url, [self.look_up], guarded=[self.refund], instructions="Be brief.", **options)


def heard(request):
    return [message.get("content") for message in request["messages"]]
