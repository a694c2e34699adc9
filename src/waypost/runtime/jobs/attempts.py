"""Running one step in this process, and turning whatever it does into an outcome."""

import asyncio
import importlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from waypost.calls.context import WorkflowFunctionContext, running_step
from waypost.calls.user_code import PassThrough as PassThrough
from waypost.calls.user_code import call, has_threads, is_async, outlast_threads
from waypost.definition.agents import AgentRunResult, library_of
from waypost.definition.plan import Vertex
from waypost.definition.steps import Replace, WorkflowFunctionResult, WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.errors import ValidationError
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Reply
from waypost.history.usage import WorkflowUsage, checked_usage
from waypost.history.values import JsonObject, JsonValue, to_json, to_json_object
from waypost.scheduler.jobs import Completed, Failed, Outcome, Refused, Waiting
from waypost.scheduler.queries import text_of, timed_out

logger = logging.getLogger("waypost")

Body = Callable[[Vertex, WorkflowFunctionContext], Awaitable[Completed]]


async def attempt(
    vertex: Vertex, context: WorkflowFunctionContext, spent_ms: int, body: Body
) -> tuple[Outcome, Exception | None]:
    """Return the outcome, and the original exception if it is a failure or a refusal."""
    execution, step = context.execution, vertex.step
    if has_threads(execution.key):
        await outlast_threads(execution.key)
    running_step.set(context)
    began = time.monotonic()
    try:
        if step.timeout_ms is None:
            completed = await _to_the_end(vertex, context, body)
        else:
            completed = await _in_time(vertex, context, step.timeout_ms - spent_ms, body)
    except Exception as error:
        return await _failed(step, context, error), error
    finally:
        execution.close()
    return completed or Waiting(execution.asks, int((time.monotonic() - began) * 1000)), None


async def _in_time(vertex: Vertex, context: WorkflowFunctionContext, left_ms: int, body: Body) -> Completed | None:
    limit = asyncio.timeout(left_ms / 1000)
    try:
        async with limit:
            completed = await _to_the_end(vertex, context, body)
    except Exception:
        if not limit.expired():
            raise
    if limit.expired():  # Also if the step swallowed the cancellation.
        raise TimeoutError(timed_out(context.execution.path, vertex.step.timeout_ms).message)
    return completed


async def _to_the_end(vertex: Vertex, context: WorkflowFunctionContext, body: Body) -> Completed | None:
    """None if the step must wait, or was cut short. Unless it completes, its effects in flight are recorded first."""
    execution = context.execution
    try:
        completed = await body(vertex, context)
        execution.check_use()
        if not (execution.asks or execution.cut_short):
            await execution.note_caught_refusals()
            return completed
    except (asyncio.CancelledError, KeyboardInterrupt, SystemExit, PassThrough):
        raise
    except BaseException as error:
        waiting = execution.cut_short or (execution.asks and not _misuse(error))
        if not (waiting or execution.clash):
            await execution.finish_effects()
            if not execution.is_refusal(error):
                await execution.note_caught_refusals()
            raise
    await execution.finish_effects()
    if execution.clash:
        raise execution.clash
    return None


def _misuse(error: BaseException) -> bool:
    return isinstance(error, ValidationError) or (
        isinstance(error, BaseExceptionGroup) and error.subgroup(ValidationError) is not None
    )


async def _failed(step: WorkflowStep, context: WorkflowFunctionContext, error: Exception) -> Failed | Refused:
    context.execution.close()
    failure = WorkflowFailure.of(error)
    if context.execution.is_refusal(error):
        return Refused(failure)
    policy = step.retry_policy
    retry = policy is not None and context.attempt < policy.max_attempts and not (failure.permanent or _misuse(error))
    if retry and policy and policy.retry_if:
        try:
            retry = bool(await call(policy.retry_if, error))
        except Exception:
            logger.exception("The retry_if of step %r raised, so the step is not retried.", step.name)
            retry = False
    return Failed(failure, retry)


async def run_here(vertex: Vertex, context: WorkflowFunctionContext, types: StepTypes | None = None) -> Completed:
    step, execution, given = vertex.step, context.execution, context.input
    if vertex.function:
        if types and types.input.is_typed:
            context.input = types.input.load(given, f"The item of step {step.name!r}")
        if is_async(vertex.function):
            returned = await vertex.function(context)
        else:
            execution.on_thread = True
            returned = await call(vertex.function, context, key=execution.key)
    elif library := library_of(step.agent):
        completed: Completed = await importlib.import_module(library.integration).run_step(step, context, types)
        return completed
    elif step.agent is not None:
        await execution.check_budget()
        returned = await call(step.agent.respond, context, key=execution.key)
    else:
        raise ValidationError(f"Step {step.name!r} has only an executor_ref, so the workflow needs an adapter=.")
    return Completed() if execution.asks else as_completed(step, given, returned, types)


def as_completed(step: WorkflowStep, given: JsonValue, returned: object, types: StepTypes | None) -> Completed:
    what = f"The output of step {step.name!r}"
    if isinstance(returned, AgentRunResult):
        completed = _from_agent(step, returned, what, types)
    elif isinstance(returned, WorkflowFunctionResult):
        completed = Completed() if returned.output is None else _from_output(returned.output, what, types)
        completed.writes = _writes(step, returned, types)
        completed.metadata = to_json_object(returned.metadata, f"The metadata of step {step.name!r}") or None
    else:
        completed = _from_output(returned, what, types)
    if step.history_key:
        asked = [] if given is None else [{"role": "user", "content": to_json(given)}]
        completed.messages = [*asked, {"role": "assistant", "content": text_of(completed.output, completed.reply)}]
    return completed


def _from_output(output: object, what: str, types: StepTypes | None) -> Completed:
    value, replaces = (output.value, True) if isinstance(output, Replace) else (output, False)
    stored = types.output(value, what, replaces=replaces) if types else to_json(value, what)
    return Completed(stored, replace_output=replaces)


def _writes(step: WorkflowStep, result: WorkflowFunctionResult, types: StepTypes | None) -> JsonObject:
    what = f"The state_patch of step {step.name!r}"
    if not isinstance(result.state_patch, Mapping):
        raise ValidationError(f"{what} must be a mapping, not {type(result.state_patch).__name__}.")
    bare = {key: value.value if isinstance(value, Replace) else value for key, value in result.state_patch.items()}
    if types:
        replaced = {key for key, value in result.state_patch.items() if isinstance(value, Replace)}
        bare = {key: types.write(key, value, what, replaces=key in replaced) for key, value in bare.items()}
    writes = to_json_object(bare, what)
    return {
        key: Replace(value) if isinstance(result.state_patch[key], Replace) else value for key, value in writes.items()
    }


def _from_agent(step: WorkflowStep, result: AgentRunResult, what: str, types: StepTypes | None) -> Completed:
    text, run_id, name = to_json(
        [result.text, result.run_id, result.agent_name or getattr(step.agent, "name", None)], what
    )
    if not all(isinstance(each, str | None) for each in (text, run_id, name)):
        raise ValidationError(
            f"{what} must have strings for text, run_id and agent_name. Structured data goes in output=."
        )
    completed = _from_output(text if result.output is None else result.output, what, types)
    completed.reply = Reply(name, None if result.output is None else text)
    completed.child_run_id, completed.usage = run_id, _usage(result.usage, what)
    return completed


def _usage(usage: Any, what: str) -> WorkflowUsage | None:
    if usage is None:
        return None
    given = (
        usage if isinstance(usage, Mapping) else {name: getattr(usage, name, None) for name in WorkflowUsage.__slots__}
    )
    try:
        counted = msgspec.convert(
            {key: value for key, value in given.items() if value is not None}, WorkflowUsage, strict=False
        )
    except msgspec.ValidationError as error:
        raise ValidationError(f"{what} has a usage that is no WorkflowUsage: {error}") from None
    return checked_usage(counted, what)
