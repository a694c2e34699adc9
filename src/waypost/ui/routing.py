"""Routes that answer in msgspec's JSON, which is quick and keeps stored values exactly, and their OpenAPI form."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import msgspec
from fastapi import APIRouter, Response, params

Handler: TypeAlias = Callable[..., Awaitable[object]]

_REFERENCE = "#/components/schemas/{name}"


class Routes:
    def __init__(self, guard: params.Depends) -> None:
        self.router = APIRouter(prefix="/api", dependencies=[guard])
        self.schemas: dict[str, Any] = {}

    def add(self, method: str, path: str, guards: Sequence[params.Depends] = ()) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            @functools.wraps(handler)
            async def encoded(**arguments: object) -> Response:
                return Response(msgspec.json.encode(await handler(**arguments)), media_type="application/json")

            (schema,), parts = msgspec.json.schema_components(
                [handler.__annotations__["return"]], ref_template=_REFERENCE
            )
            self.schemas |= parts
            self.router.add_api_route(
                path,
                encoded,
                methods=[method],
                dependencies=guards,
                operation_id=handler.__name__,
                response_model=None,
                responses={200: {"content": {"application/json": {"schema": schema}}}},
            )
            return handler

        return register
