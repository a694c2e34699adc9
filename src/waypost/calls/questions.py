"""`ctx.interrupt`: a question for a person, whose answer may have a type."""

from typing import Any

from waypost.calls import schemas, waits
from waypost.calls.pending import CallSite, check_awaited
from waypost.calls.schema_times import with_times
from waypost.errors import ValidationError
from waypost.history.paths import check_label
from waypost.history.values import to_json


def ask(site: CallSite, name: str, payload: object, reason: str | None, schema: Any, timeout_ms: int | None) -> Any:
    name = check_label(name, "The name of a question")
    check_awaited(payload)
    shown = to_json(payload, f"The payload of question {name!r}")
    reason = to_json(reason, "The reason")
    if not isinstance(reason, str | None):
        raise ValidationError(f"The reason of question {name!r} must be a string.")
    described = None if schema is None else schemas.json_schema(schema)
    for_forms = {} if described is None else {"schema": with_times(described, schema)}
    first = waits.question(name, shown, reason=reason, schema=described, timeout_ms=timeout_ms, metadata=for_forms)
    if site.frame.has_effects:  # Its tasks may come in another order on a replay, and take each other's approvals.
        site.frame.clashes.claim("ask", name, first.digest)

    async def until_it_fits() -> Any:
        question = first
        while True:
            answer = await site.make(question)
            try:
                return answer if schema is None else schemas.typed(answer, schema)
            except ValueError as error:  # A type can be stricter than its JSON Schema.
                refused = {"value": answer, "problems": schemas.problems(error), "reason": reason}
                question = waits.question(
                    name,
                    shown,
                    reason=f"{reason or ''} The last answer did not fit: {error}".strip(),
                    schema=described,
                    timeout_ms=timeout_ms,
                    metadata={**for_forms, "refused": refused},
                )

    return site.dispatch(f"ctx.interrupt({name!r})", until_it_fits())
