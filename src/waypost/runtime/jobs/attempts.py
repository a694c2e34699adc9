"""Running one step in this process, and turning whatever it does into an outcome."""

import contextlib
import dataclasses
import importlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from waypost.calls.bodies import Body
from waypost.calls.budgets import check_budget
from waypost.calls.call import Suspended
from waypost.calls.context import WorkflowFunctionContext, running_step
from waypost.calls.dead_ends import dead_end
from waypost.calls.execution import Execution
from waypost.calls.failures import with_pushback
from waypost.calls.frame import Frame, Timeout
from waypost.calls.journal import Journal
from waypost.calls.pending import check_awaited
from waypost.calls.places import Place, estimate_tokens, report_usage
from waypost.calls.retries import should_retry
from waypost.calls.returns import Replace, WorkflowFunctionResult
from waypost.calls.step_frame import StepFrame
from waypost.calls.undos import has_lost_result, storing_result
from waypost.calls.user_code import has_threads, outlast_threads
from waypost.calls.workflow_frame import Restart, WorkflowFrame
from waypost.definition.agents import AgentRunResult, library_of
from waypost.definition.plan import Vertex
from waypost.definition.steps import WorkflowStep
from waypost.definition.typed_state import StepTypes
from waypost.errors import ValidationError
from waypost.history.failure import WorkflowFailure
from waypost.history.records import Reply
from waypost.history.run import Run
from waypost.history.usage import WorkflowUsage, checked_usage
from waypost.history.values import JsonObject, JsonValue, to_json, to_json_object
from waypost.scheduler.jobs import Completed, Execute, Failed, Outcome, Refused, Restarted, Waiting
from waypost.scheduler.queries import text_of, timed_out

StepCode = Callable[[Any], Awaitable[Outcome]]  # It is given the step's frame.
_NO_UNDO = contextlib.nullcontext()


async def attempt(
    step: WorkflowStep, execution: Execution, context: WorkflowFunctionContext, spent_ms: int | None, code: StepCode
) -> tuple[Outcome, Exception | None]:
    """Return the outcome, and the original exception if it is a failure or a refusal.

    `spent_ms` is how much of the step's timeout is gone, or None if another process keeps that time.
    """
    journal, timeout = execution.journal, None
    if has_threads(journal.key):
        await outlast_threads(journal.key)
    running_step.set(context)
    if step.timeout_ms is not None and spent_ms is not None:
        timeout = Timeout(step.timeout_ms - spent_ms, timed_out(journal.path, step.timeout_ms).message)
    try:
        return await execution.run(code, timeout), None
    except Suspended:
        return Waiting(execution.asks, execution.take_spent_ms()), None
    except Restart as restart:
        return Restarted(restart.arguments), None
    except Exception as error:
        return await _failed(step, journal, error), error


async def _failed(step: WorkflowStep, journal: Journal, error: Exception) -> Failed | Refused:
    failure = with_pushback(WorkflowFailure.of(error), error)
    if has_lost_result(error):
        failure = replace(failure, in_doubt=True)
    if journal.is_refusal(error):
        return Refused(failure)
    if reason := dead_end(error, journal, ""):
        failure = replace(failure, dead_end=reason)
        error.add_note(reason)
    return Failed(
        failure, await should_retry(step.retry_policy, journal.attempt, error, failure, f"step {step.name!r}")
    )


async def within_limits(job: Execute, code: StepCode, frame: StepFrame) -> Outcome:
    step = job.place.vertex.step
    must_finish = job.again and step.undo is not None
    async with Place(frame, step.limits).held(estimate_tokens(job.input), must_finish=must_finish) as place:
        outcome = await code(frame)
        if isinstance(outcome, Completed):
            report_usage(outcome.usage)
        elif isinstance(outcome, Failed):
            place.failure = outcome.failure
        return outcome


def arguments_of(run: Run, job: Execute) -> JsonObject:
    """Where a workflow function finds its arguments. Once it has continued as new, `item` too is the one it gave."""
    vertex = job.place.vertex
    takes_item = vertex.body and vertex.step.for_each and job.place.path not in run.generations
    return {**job.state, "item": job.input} if takes_item else job.state


async def run_here(
    vertex: Vertex, context: WorkflowFunctionContext, arguments: JsonObject, types: StepTypes | None, frame: Frame
) -> Completed:
    step, given = vertex.step, context.input
    if vertex.function and types and types.input.is_typed:
        context.input = types.input.load(given, f"The item of step {step.name!r}")
    if vertex.body:
        assert isinstance(frame, WorkflowFrame)
        if types:
            arguments = types.recode_arguments(arguments, vertex.body.signature.codecs)
        returned = await vertex.body.run(context, arguments, frame)
        return as_completed(step, given, _as_declared(vertex.body, returned, types), types)
    assert isinstance(frame, StepFrame)
    if vertex.function:
        returned = await frame.call(vertex.function, context)
    elif library := library_of(step.agent):
        completed: Completed = await importlib.import_module(library.integration).run_step(step, context, types)
        return completed
    elif step.agent is not None:
        await check_budget(frame)
        returned = await frame.call(step.agent.respond, context)
    else:
        raise ValidationError(f"Step {step.name!r} has only an executor_ref, so the workflow needs an adapter=.")
    check_awaited(returned)
    with _NO_UNDO if step.undo is None else storing_result():
        return as_completed(step, given, returned, types)


def _as_declared(body: Body, returned: object, types: StepTypes | None) -> object:
    """A workflow function's result in the stored form of its return type, unless the state's type will store it."""
    codec, what = body.signature.result, f"The result of {body.name}"
    if not codec.is_typed:
        return returned
    if isinstance(returned, WorkflowFunctionResult):
        return dataclasses.replace(returned, output=_as_declared(body, returned.output, types))
    if isinstance(returned, Replace):
        return Replace(_as_declared(body, returned.value, types))
    stored = codec.dump(returned, what)
    return returned if types and types.takes_output(returned) else stored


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
