import pytest

from waypost import SequentialAgent, WorkflowStep, open_store, workflow


@pytest.fixture(params=["function", "step"])
def define(request):
    """Makes a workflow of `async def code(ctx)`: as a workflow function, or as the one step of a graph."""

    shared = open_store("memory://")

    def define(code, store=shared, **options):
        if request.param == "function":
            return workflow(name="flow", checkpoint_store=store, **options)(code)
        return SequentialAgent(name="flow", steps=[WorkflowStep("flow", code, **options)], checkpoint_store=store)

    return define


@pytest.fixture
async def memory():
    async with open_store("memory://") as store:
        yield store
