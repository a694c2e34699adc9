"""A step's name may look like an edge, a gate, a suspension or a record. An upgrade treats it like any other."""

import pytest

from tests.graphs.kit import Steps, answer, graph
from tests.stores.own import OwnStore
from waypost import InMemoryWorkflowCheckpointStore, WorkflowEdge, WorkflowStep, resume_workflow, upgrade_workflow

NAMES = ["en->fr", "->", "send->send", "before:send", "after:send", "step:send", "send#1", "a:b", "wfi_1", "two\nlines"]


@pytest.fixture(params=[InMemoryWorkflowCheckpointStore, OwnStore])
def store(request):
    """A store of the user's own does not keep the old definition."""
    return request.param()


def translating(step, store, first, send, *, nested, edge_name=None):
    def once_only(ctx):
        step.ran.append("asked")
        return True

    def answers(ctx):
        return {name: ctx.resume_values.get(name) for name in (first, send)}

    steps = [step(first, output_key="first"), step(send, answers, output_key="answers")]
    edge = WorkflowEdge(first, send, once_only, name=edge_name)
    flow = graph(steps, edge, interrupt_before=[first, send], checkpoint_store=store)
    return graph([WorkflowStep("inner", flow)], checkpoint_store=store) if nested else flow


async def check_rename(store, old_names, new_names, **options):
    step, prefix = Steps(), "inner/" if options["nested"] else ""
    old, new = (translating(step, store, *names, **options) for names in (old_names, new_names))
    waiting = await answer(old, await old.run(), resume_value=1)
    renamed = {prefix + was: name for was, name in zip(old_names, new_names, strict=True) if was != name}
    upgraded = await upgrade_workflow(new, waiting.run_id, renamed=renamed)
    assert [each.interrupt_id for each in upgraded.interrupts] == [waiting.interrupts[0].interrupt_id]
    done = await answer(new, upgraded, resume_value=2)
    assert (done.status, step.ran) == ("completed", [old_names[0], "asked", new_names[1]])
    assert done.state["answers"] == dict(zip(new_names, (1, 2), strict=True))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", NAMES)
async def test_decisions_approvals_and_answers_survive_a_rename(store, name, nested):
    await check_rename(store, (name, "send"), ("plain", "send"), nested=nested)
    await check_rename(store, ("plain", "send"), (name, "send"), nested=nested)
    await check_rename(store, (name, "send"), (name, "post"), nested=nested)


@pytest.mark.parametrize("edge_name", ["draft->send", "draft[0]"])
async def test_an_edge_with_a_name_of_its_own_keeps_it(store, edge_name):
    await check_rename(store, ("draft", "send"), ("write", "post"), nested=False, edge_name=edge_name)


async def test_an_edge_named_like_an_item_of_a_finished_step_is_still_decided_again(store):
    def flow(revision):
        edge = WorkflowEdge("a", "b", lambda ctx: revision == "1", name="a[0]", definition_revision=revision)
        return graph(step.each("ab"), edge, interrupt_before=["b"], checkpoint_store=store)

    step = Steps()
    waiting = await flow("1").run()
    await upgrade_workflow(flow("2"), waiting.run_id)
    assert ((await resume_workflow(flow("2"), waiting.run_id)).status, step.ran) == ("completed", ["a"])
