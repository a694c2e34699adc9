"""The usual shapes of an agent, each from the same functions here and in LangGraph. Both must go the same way."""

import operator
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from waypost import WorkflowBuilder, WorkflowFunctionResult, WorkflowStep


class Twins:
    """A node takes the state and returns an update. A chooser takes the state and returns targets, or None."""

    def __init__(self, *nodes, state, appended=()):
        self._state, self._appended = state, appended
        self.our_visits, self.their_visits = [], []
        keys = {key: Annotated[list, operator.add] if key in appended else object for key in state}
        self.ours, self.theirs = WorkflowBuilder("twin"), StateGraph(TypedDict("State", keys))
        self.theirs.add_edge(START, nodes[0].__name__)
        for node in nodes:
            self._add(node, node.__name__)

    def _add(self, node, name):
        async def ours(ctx):
            self.our_visits.append(name)
            return WorkflowFunctionResult(state_patch=node(ctx.state))

        async def theirs(state):
            self.their_visits.append(name)
            return node(state)

        self.ours = self.ours.add_step(WorkflowStep(name, ours))
        self.theirs.add_node(name, theirs)

    def edges(self, *chains):
        for source, target in (chain.split(">") for chain in chains):
            self.ours = self.ours.add_edge(source, target)
            self.theirs.add_edge(source, target)
        return self

    def route(self, source, targets, choose):
        self.ours = self.ours.add_route(source, targets, choose=lambda ctx: choose(ctx.state))
        self.theirs.add_conditional_edges(source, lambda state: choose(state) or END, [*targets, END])
        return self

    async def compare(self):
        """Return the visits and the last state, which both agree on."""
        result = await self.ours.build(reducers=dict.fromkeys(self._appended, operator.add)).run(state=self._state)
        state = await self.theirs.compile().ainvoke(self._state, {"recursion_limit": 100})
        assert (result.status, self.our_visits, result.state) == ("completed", self.their_visits, state)
        return self.our_visits, state


async def test_a_model_and_its_tools():
    def model(state):
        results = [each["result"] for each in state["messages"] if "result" in each]
        return {"messages": [{"call": len(results) + 2} if len(results) < 3 else {"text": sum(results)}]}

    def tools(state):
        return {"messages": [{"result": state["messages"][-1]["call"] ** 2}]}

    twins = Twins(model, tools, state={"messages": []}, appended=["messages"]).edges("tools>model")
    twins.route("model", ["tools"], lambda state: "tools" if "call" in state["messages"][-1] else None)
    visits, state = await twins.compare()
    assert (visits, state["messages"][-1]) == ([*["model", "tools"] * 3, "model"], {"text": 29})


async def test_a_supervisor_that_sends_out_one_worker_or_two():
    def supervisor(state):
        return {"next": state["agenda"][0], "agenda": state["agenda"][1:]}

    def research(state):
        return {"notes": ["fact"]}

    def write(state):
        return {"page": f"{len(state['notes'])} facts"}

    first = {"agenda": ["research", ["research", "write"], "write", None], "next": None, "notes": [], "page": ""}
    twins = Twins(supervisor, research, write, state=first, appended=["notes"])
    twins.edges("research>supervisor", "write>supervisor")
    visits, state = await twins.route("supervisor", ["research", "write"], lambda state: state["next"]).compare()
    assert (visits.count("supervisor"), state["page"]) == (4, "2 facts")


async def test_an_evaluator_and_an_optimiser():
    def optimise(state):
        return {"guess": (state["guess"] + 2 / state["guess"]) / 2}

    def evaluate(state):
        return {"error": abs(state["guess"] ** 2 - 2)}

    def accept(state):
        return {"guess": round(state["guess"], 4)}

    twins = Twins(optimise, evaluate, accept, state={"guess": 5, "error": None}).edges("optimise>evaluate")
    twins.route("evaluate", ["optimise", "accept"], lambda state: "accept" if state["error"] < 1e-6 else "optimise")
    visits, state = await twins.compare()
    assert (visits.count("evaluate"), state["guess"]) == (5, 1.4142)


async def test_plan_act_check_with_two_ways_back():
    def plan(state):
        return {"plans": state["plans"] + 1}

    def act(state):
        return {"acts": [state["plans"]]}

    def check(state):
        return {"verdict": ["act", "plan", "plan", "act", "finish"][len(state["acts"]) - 1]}

    def finish(state):
        return {"verdict": "done"}

    twins = Twins(plan, act, check, finish, state={"plans": 0, "acts": [], "verdict": ""}, appended=["acts"])
    twins.edges("plan>act", "act>check").route("check", ["act", "plan", "finish"], lambda state: state["verdict"])
    visits, state = await twins.compare()
    assert (len(visits), state["acts"]) == (14, [1, 1, 2, 3, 3])


async def test_a_map_inside_a_cycle():
    def expand(state):
        return {"queries": list(range(len(state["found"]), 2 * len(state["found"]) + 1))}

    def judge(state):
        return {"enough": len(state["found"]) > 5}

    async def our_search(ctx):
        twins.our_visits.append(f"search {ctx.input}")
        return ctx.input * 10

    async def their_search(query):
        twins.their_visits.append(f"search {query}")
        return {"found": [query * 10]}

    twins = Twins(expand, judge, state={"queries": [], "found": [], "enough": False}, appended=["found"])
    search = WorkflowStep("search", our_search, for_each="queries", output_key="found")
    twins.ours = twins.ours.add_step(search, after="expand")
    twins.theirs.add_node("search", their_search)
    twins.theirs.add_conditional_edges("expand", lambda state: [Send("search", each) for each in state["queries"]])
    twins.edges("search>judge").route("judge", ["expand"], lambda state: None if state["enough"] else "expand")
    visits, state = await twins.compare()
    assert (visits.count("judge"), state["found"]) == (3, [0, 10, 20, 30, 40, 50, 60])
