"""Random workflow functions, as trees of plain values, and the code that runs one.

A program is its own proof. Each call's arguments hold its place in the tree and a hash of all that its branch has seen,
so a replay that took another branch, or got another call's result, would make a call that is not on record.
"""

import asyncio
import collections
import itertools
import random
import zlib

from waypost import WorkflowRetryPolicy, current_step, task, workflow

LEAVES = ["call", "call", "call", "roll", "roll", "once", "flaky", "ask", "sleep", "signal"]
BRANCHES = ["sequence", "sequence", "branch", "loop", "gather", "group", "race", "first_come", "timeout", "wait_for"]
BRANCHES += ["catch", "workflow", "in_a_task", "child"]


class Broken(Exception):
    pass


def generate(seed, depth=3, kinds=BRANCHES):
    draw, numbers = random.Random(seed), itertools.count()

    def node(depth):
        if not depth or draw.random() < 0.15:
            return draw.choice(LEAVES), next(numbers)
        return draw.choice(kinds), next(numbers), *(node(depth - 1) for _ in range(draw.randint(2, 3)))

    return "sequence", next(numbers), node(depth), node(1)


def digest(*values):
    return zlib.crc32(repr(values).encode())


class Shop:
    """The tasks. Their latencies and their results differ on every call."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.began = collections.defaultdict(list)  # By key: the place of each execution.
        self.results = collections.defaultdict(list)  # By place.
        self.seen = collections.defaultdict(set)  # By place: what a pass got there.
        self.on_call = None
        self.call = task(name="call")(self.act)
        self.roll = task(name="roll")(self._roll)
        self.flaky = task(name="flaky", retry_policy=WorkflowRetryPolicy(2, 1))(self._flaky)
        self.broken = task(name="broken")(self._broken)
        self.inside = task(name="inside")(self._inside)
        self.called = workflow(name="called")(self._called)
        self.child = workflow(name="child", lease_ttl_ms=1000)(self._child)

    async def act(self, place: str, seen: int) -> int:
        self.began[current_step().effect_key].append(place)
        if self.on_call:
            await self.on_call(place)
        for _ in range(self.random.choice([0, 0, 3, 20])):
            await asyncio.sleep(0)
        if self.random.random() < 0.2:
            await asyncio.sleep(0.002)
        self.results[place].append(self.random.randrange(10**9))
        return self.results[place][-1]

    async def _roll(self) -> int:
        return await self.act("roll", 0)

    async def _flaky(self, place: str, seen: int) -> int:
        if current_step().attempt == 1:
            raise ConnectionError
        return await self.act(place, seen)

    async def _broken(self, place: str, seen: int) -> int:
        raise Broken(await self.act(place, seen))

    async def _inside(self, place: str, seen: int) -> int:
        first = await self.call(f"{place}/a", seen)
        return await self.call(f"{place}/b", digest(first, await current_step().interrupt("inside", place)))

    async def _called(self, ctx, tree: list, place: str, seen: int) -> int:
        return await self.run(ctx, ["sequence", *tree[1:]], place, seen)

    async def _child(self, ctx, place: str, seen: int) -> int:
        return await self.call(f"{place}/b", await self.call(f"{place}/a", seen))

    def workflow(self, tree, **options):
        async def program(ctx) -> int:
            seen = await self.run(ctx, tree, "", 0)
            await ctx.interrupt("end", seen)  # One more replay, which asks anew if it gets to another value.
            return seen

        return workflow(**options)(program)

    async def run(self, ctx, tree, place, seen):
        """Return `seen`, with all that this part of the tree got mixed in."""
        kind, number, *parts = tree
        place = f"{place}/{number}"

        def part(index, lap=""):
            return self.run(ctx, parts[index], f"{place}{lap}", seen)

        everything = range(len(parts))
        match kind:
            case "call" | "flaky":
                got = await getattr(self, kind)(place, seen)
            case "roll":
                got = await self.roll()
            case "once":
                got = await ctx.once("once", self.act, place, seen)
            case "ask":
                got = await ctx.interrupt("ask", [place, seen])
            case "sleep":
                got = await ctx.sleep("nap", 1)
            case "signal":
                got = await ctx.wait_for_signal("go")
            case "sequence":
                for index in everything:
                    seen = await part(index)
                got = seen
            case "branch":
                got = await part(await self.call(place, seen) % len(parts))
            case "loop":
                for lap in range(1 + await self.call(place, seen) % 2):
                    seen = await part(0, f"[{lap}]")
                got = seen
            case "gather":
                got = await asyncio.gather(*map(part, everything))
            case "group":
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(part(index)) for index in everything]
                got = [each.result() for each in tasks]
            case "race":
                tasks = [asyncio.create_task(part(index)) for index in everything]
                try:
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for each in tasks:
                        each.cancel()
                got = [each.result() for each in tasks if each in done]
            case "first_come":
                tasks = [asyncio.create_task(part(index)) for index in everything]
                try:
                    got = [await each for each in asyncio.as_completed(tasks)]
                finally:
                    for each in tasks:
                        each.cancel()
            case "timeout":
                try:
                    async with ctx.timeout("limit", 1 + number % 4):
                        got = await part(0)
                except TimeoutError:
                    got = await part(1)
            case "wait_for":
                try:
                    got = await asyncio.wait_for(part(0), (1 + number % 4) / 1000)
                except TimeoutError:
                    got = await part(1)
            case "catch":
                try:
                    async with asyncio.TaskGroup() as group:
                        group.create_task(self.broken(place, seen))
                        group.create_task(part(0))
                except* Broken as errors:
                    seen = digest(seen, errors.exceptions[0].args)
                got = await part(1)
            case "workflow":
                got = await self.called(listed(tree), place, seen)
            case "child":
                child = await ctx.start(self.child.with_args(place, seen))
                got = [await part(0), await child.result()]
            case "in_a_task":
                got = await self.inside(place, seen)
        self.seen[place].add(digest(got))
        return digest(seen, got)


def listed(tree):
    return [listed(each) if isinstance(each, list | tuple) else each for each in tree]
