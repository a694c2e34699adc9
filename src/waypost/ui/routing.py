"""Routes that answer in msgspec's JSON, which is quick and keeps stored values exactly, and their OpenAPI form."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import msgspec
from fastapi import APIRouter, Response, params

from waypost.inspection.problems import FieldProblem

Handler: TypeAlias = Callable[..., Awaitable[object]]


class Problem(msgspec.Struct):
    """Why a request was refused, in a sentence that can be shown. For an answer, `problems` has each field's."""

    detail: str
    problems: list[FieldProblem] = []


class Routes:
    def __init__(self, guard: params.Depends) -> None:
        self.router = APIRouter(prefix="/api", dependencies=[guard])
        self.schemas: dict[str, Any] = {}

    def add(self, method: str, path: str, guards: Sequence[params.Depends] = ()) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            @functools.wraps(handler)
            async def encoded(**arguments: object) -> Response:
                return Response(msgspec.json.encode(await handler(**arguments)), media_type="application/json")

            self.router.add_api_route(
                path,
                encoded,
                methods=[method],
                dependencies=guards,
                operation_id=handler.__name__,
                response_model=None,
                responses={200: self._described(handler.__annotations__["return"]), "4XX": self._described(Problem)},
            )
            return handler

        return register

    def _described(self, kind: object) -> dict[str, Any]:
        (schema,), parts = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        self.schemas |= parts
        return {"content": {"application/json": {"schema": schema}}}
