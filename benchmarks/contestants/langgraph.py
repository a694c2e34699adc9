"""LangGraph, with a checkpoint synced before each next step."""

import asyncio
import operator
import uuid
from contextlib import asynccontextmanager
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from benchmarks import inputs


@asynccontextmanager
async def connect(store):
    if store.path:
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver as Saver
    else:
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver as Saver
    async with Saver.from_conn_string(store.path or store.url) as saver:
        await saver.setup()
        yield saver


@asynccontextmanager
async def pooled(store, saver):
    """A saver for work in parallel."""
    if store.path:
        yield saver
        return
    from psycopg_pool import AsyncConnectionPool

    options = {"autocommit": True, "prepare_threshold": 0}
    async with AsyncConnectionPool(store.url, min_size=20, kwargs=options, open=False) as pool:
        await pool.wait()
        yield type(saver)(pool)


def schema(**keys):
    return TypedDict("State", keys)


def new_thread(**options):
    return {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": 100_000, **options}


def in_line(state, **chains):
    graph = StateGraph(state)
    for name, functions in chains.items():
        graph.add_sequence([(f"{name}_{i}", function) for i, function in enumerate(functions)])
        graph.add_edge(START, f"{name}_0")
    return graph


def in_loop(state, step, again, then=END):
    async def route(state):
        return "step" if again(state) else then

    graph = StateGraph(state).add_node("step", step).add_edge(START, "step")
    return graph.add_conditional_edges("step", route, ["step", then])


async def final(app, key, **state):
    return (await app.ainvoke(state, new_thread(), durability="sync"))[key]


def plain_increment(state):
    return {"count": state["count"] + 1}


async def increment(state):
    return {"count": state["count"] + 1}


async def add_up(state):
    return {"count": sum(state["parts"])}


async def chain(bench, saver):
    app = in_line(schema(count=int), step=[increment] * bench.size).compile(saver)
    await bench.measure(lambda: final(app, "count", count=0))


async def plain_chain(bench, _):
    if bench.store.path:
        from langgraph.checkpoint.sqlite import SqliteSaver as Saver
    else:
        from langgraph.checkpoint.postgres import PostgresSaver as Saver
    with Saver.from_conn_string(bench.store.path or bench.store.url) as saver:
        app = in_line(schema(count=int), step=[plain_increment] * bench.size).compile(saver)

        async def run():
            return app.invoke({"count": 0}, new_thread(), durability="sync")["count"]

        await bench.measure(run)


async def conversation(bench, saver, delta=False):
    script = inputs.messages(bench.size)

    def extend(messages, writes):
        return messages + [message for write in writes for message in write]

    async def say(state):
        return {"messages": [script[len(state["messages"])]]}

    channel = DeltaChannel(extend) if delta else operator.add
    await talk(bench, saver, schema(messages=Annotated[list, channel]), say)


async def whole_list(bench, saver):
    script = inputs.messages(bench.size)

    async def say(state):
        return {"messages": [*state["messages"], script[len(state["messages"])]]}

    await talk(bench, saver, schema(messages=list), say)


async def talk(bench, saver, state, say):
    app = in_loop(state, say, again=lambda state: len(state["messages"]) < bench.size).compile(saver)
    await bench.measure(lambda: final(app, "messages", messages=[]))


def map_reduce(items_of):
    """One step, then `multiply` for each item, then a sum."""

    async def choose_factor(state):
        return {"factor": 2}

    async def scatter(state):
        return [Send("multiply", (state["factor"], item)) for item in items_of(state)]

    async def multiply(pair):
        return {"parts": [operator.mul(*pair)]}

    graph = StateGraph(schema(items=list, factor=int, parts=Annotated[list, operator.add], count=int))
    graph.add_node(choose_factor).add_node(multiply).add_node("finish", add_up)
    graph.add_edge(START, "choose_factor").add_conditional_edges("choose_factor", scatter, ["multiply"])
    return graph.add_edge("multiply", "finish")


async def fan_out(bench, saver):
    async with pooled(bench.store, saver) as saver:
        app = map_reduce(lambda _: range(bench.size)).compile(saver)
        await bench.measure(lambda: final(app, "count", parts=[]))


async def concurrent(bench, saver):
    async with pooled(bench.store, saver) as saver:
        app = in_line(schema(count=int), step=[increment] * inputs.STEPS_PER_RUN).compile(saver)
        starts = range(bench.size)
        await bench.measure(lambda: asyncio.gather(*(final(app, "count", count=n) for n in starts)))


async def out_of_phase(bench, saver, subgraphs=False):
    def nap(key, seconds):
        async def step(state):
            await asyncio.sleep(seconds)
            return {key: state[key] + 1}

        return step

    chains = {key: [nap(key, seconds) for seconds in naps] for key, naps in inputs.naps(bench.size).items()}
    if subgraphs:
        chains = {key: [in_line(schema(**{key: int}), step=steps).compile()] for key, steps in chains.items()}
    app = in_line(schema(left=int, right=int), **chains).compile(saver)
    await bench.measure(lambda: app.ainvoke({"left": 0, "right": 0}, new_thread(), durability="sync"))


async def for_each(bench, saver):
    async with pooled(bench.store, saver) as saver:
        graph = map_reduce(operator.itemgetter("items"))
        await measure_with_gate(bench, saver, graph, items=list(range(bench.size)))


async def loop(bench, saver):
    graph = in_loop(schema(count=int), increment, lambda state: state["count"] < bench.size, then="finish")
    await measure_with_gate(bench, saver, graph.add_node("finish", increment), count=0)


async def hops(bench, saver, states):
    names = [f"state_{number:02}" for number in range(states)]

    async def hop(state):
        count = state["count"] + 1
        return Command(update={"count": count}, goto=names[count % states] if count < bench.size else END)

    graph = StateGraph(schema(count=int)).add_edge(START, names[0])
    for name in names:
        graph.add_node(name, hop, destinations=(*names, END))
    app = graph.compile(saver)
    await bench.measure(lambda: final(app, "count", count=0))


async def measure_with_gate(bench, saver, graph, **state):
    app = graph.compile(saver, interrupt_before=["finish"])

    async def reach_gate():
        thread = new_thread(max_concurrency=inputs.ITEMS_AT_ONCE)
        await app.ainvoke(state, thread, durability="sync")
        return thread

    async def resume(thread):
        return (await app.ainvoke(None, thread, durability="sync"))["count"]

    await bench.measure(reach_gate, resume)


async def large_state(bench, saver, delta=False):
    async def add_length(state):
        return {"count": state["count"] + len(state["document"])}

    channel = Annotated[str, DeltaChannel(lambda old, writes: "".join([old, *writes]))] if delta else str
    steps = [increment] * inputs.STEPS_BESIDE_DOCUMENT + [add_length]
    app = in_line(schema(count=int, document=channel), step=steps).compile(saver)
    document = inputs.document(bench.size)
    await bench.measure(lambda: final(app, "count", count=0, document=document))
