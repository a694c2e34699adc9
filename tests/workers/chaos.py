"""Mixed runs on workers that are killed and paused, and an audit of what their steps did against their histories."""

import asyncio
import collections
import itertools
import random
import signal
from dataclasses import dataclass, field

from tests.workers import chaos_flows, chaos_sagas
from tests.workers.processes import Fleet
from waypost import WorkflowClient, WorkflowConflictError, WorkflowInterruptError, open_store, start_workflow

PAUSE_SECONDS = 1.5 * chaos_flows.LEASE_TTL_MS / 1000


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)
    counts: collections.Counter = field(default_factory=collections.Counter)


async def chaos(url, folder, *, runs, workers, seconds, seed, postgres=None, restarts=(), key=None):
    """Queue the runs over `seconds`, and harm a worker every second meanwhile. Return when all have ended.

    The seed fixes the runs and the order of the harms; what each one hits depends on timing.
    """
    findings, started, ordered = Findings(), {}, []
    async with open_store(url, key=key) as store:
        client, flows = WorkflowClient(store), chaos_flows.build(store)
        sagas = chaos_sagas.build(chaos_flows.options_on(store))
        kinds = random.Random(seed).choices([*flows, *["order", "rounds"] * 2], k=runs)

        async def start(number):
            await asyncio.sleep(seconds * number / runs)
            terms = {"idempotency_key": str(number), "tenant": f"tenant {number % 3}", "priority": number % 2}
            await (start_saga if kinds[number] in sagas else start_count)(number, terms)

        async def start_saga(number, terms):
            chance = random.Random(f"{seed} {number}")
            state = {"fate": chance.choice(chaos_sagas.FATES), "price": f"{number}.10"}
            ordered.append(run_id := await start_workflow(sagas[kinds[number]][0], state=state, **terms))
            if state["fate"] == "cancelled":
                await asyncio.sleep(chance.uniform(0, 5))
                await client.cancel(run_id)

        async def start_count(number, terms):
            workflow, outcome = flows[kinds[number]]
            run_id = await start_workflow(workflow, state={"count": {"n": number}, "items": [1, 2, 3]}, **terms)
            started[run_id] = outcome(number)
            if workflow.name == "signal":
                await asyncio.sleep(number % 3)  # Early for some, and late for others.
                await client.signal(run_id, "more", 10, idempotency_key="only")

        async def restart():
            for mode in restarts:
                await asyncio.sleep(seconds / (len(restarts) + 1))
                await asyncio.to_thread(postgres.restart, mode)
                findings.counts["Restarts of Postgres"] += 1

        with Fleet(chaos_flows.__name__, folder, url, key=key) as fleet:
            await client.runs()
            havoc = Havoc(fleet, workers, random.Random(seed), findings)
            await havoc.wait_for_all()
            async with asyncio.TaskGroup() as group:
                chores = [group.create_task(havoc.keep_staffed()), group.create_task(keep_answering(client))]
                await asyncio.gather(havoc.wreak(seconds), restart(), *map(start, range(runs)))
                await client.schedules.pause("pulse")
                while await client.runs(status=["running", "suspended"], limit=1):
                    await asyncio.sleep(0.1)
                for chore in chores:
                    chore.cancel()

        notes = collections.defaultdict(list)
        for note in fleet.notes():
            notes[note.run_id].append(note)
        started |= dict.fromkeys(await audit_ticks(client, findings), flows["chain"][1](0))
        queued = len(started) + await audit_sagas(client, ordered, sagas, notes, findings)
        if len(listed := await client.runs(limit=queued + 1)) != queued:
            findings.faults.append(f"{queued} runs were queued, and {len(listed)} are stored")
        if any(use.running for use in (await client.status()).limits):
            findings.faults.append("a place at a limit is still held")
        for run_id, expected in started.items():
            audit(await store.list_checkpoints(run_id), notes[run_id], expected, findings)
    return findings


async def audit_sagas(client, run_ids, sagas, notes, findings):
    """Return how many runs they are with their children."""
    count = 0
    for run_id in run_ids:
        parent, children = await client.summary(run_id), await client.runs(parent=run_id)
        laps = 2 if parent.workflow_name == "rounds" else 1
        if len(children) > laps or (len(children) < laps and parent.status != "cancelled"):
            findings.faults.append(f"{run_id} ({parent.workflow_name}) has {len(children)} children")
        for run in (parent, *children):
            history = await client.store.list_checkpoints(run.run_id)
            chaos_sagas.audit(history, notes[run.run_id], sagas[run.workflow_name][1], findings)
        findings.counts["Children"] += len(children)
        count += 1 + len(children)
    return count


async def audit_ticks(client, findings):
    """Each second has had one run. Return their ids."""
    ticks = await client.schedules.ticks("pulse", limit=1000)
    if not ticks or any(later.at_ms - earlier.at_ms != 1000 for later, earlier in itertools.pairwise(ticks)):
        findings.faults.append(f"the schedule doubled or dropped a tick: {ticks}")
    findings.counts["Ticks"] += len(ticks)
    return [tick.run_id for tick in ticks]


async def keep_answering(client):
    async def answer(item):
        try:
            await client.answer(item.run_id, item.interrupt.interrupt_id, 10)
        except (WorkflowConflictError, WorkflowInterruptError):
            if item.workflow_name != "parcel":  # That may have been cancelled with its parent meanwhile.
                raise

    while True:
        await asyncio.gather(*map(answer, await client.inbox()))
        await asyncio.sleep(0.1)


class Havoc:
    def __init__(self, fleet, workers, chance, findings):
        self.fleet, self.chance, self.findings = fleet, chance, findings
        self.staff = [fleet.start() for _ in range(workers)]
        self.paused = set()

    async def wait_for_all(self):
        while not all(map(self.fleet.is_serving, self.staff)):
            assert all(process.poll() is None for process in self.staff), self.fleet.log()
            await asyncio.sleep(0.05)

    async def wreak(self, seconds):
        async with asyncio.TaskGroup() as group:
            for _ in range(seconds):
                await asyncio.sleep(1)
                harm, draw = self.chance.choice([self.kill, self.pause]), self.chance.random()
                awake = [process for process in self.staff if process not in self.paused]
                if victims := [process for process in awake if self.fleet.is_serving(process)] or awake:
                    group.create_task(harm(victims[int(draw * len(victims))]))

    async def kill(self, process):
        self.findings.counts["Kills"] += 1
        process.kill()

    async def pause(self, process):
        self.findings.counts["Pauses"] += 1
        self.paused.add(process)
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(PAUSE_SECONDS)
        process.send_signal(signal.SIGCONT)
        self.paused.remove(process)

    async def keep_staffed(self):
        """As a process manager would. A worker may end by itself only if its store is down when it starts."""
        while True:
            for index, process in enumerate(self.staff):
                if process.poll() is not None:
                    if process.returncode != -signal.SIGKILL and self.fleet.is_serving(process):
                        self.findings.faults.append(f"worker {process.pid} ended with status {process.returncode}")
                    self.staff[index] = self.fleet.start()
            await asyncio.sleep(0.05)


def audit(history, notes, expected, findings):
    """A process may run a step once for each time that the history gave it that step, unfinished.

    The time of a note proves nothing: a worker that was paused may begin a step long after another has finished it.
    """
    final = history[-1]

    def fault(text):
        findings.faults.append(f"{final.run_id} ({final.workflow_name}): {text}")

    if (final.status, final.state["count"]["n"]) != ("completed", expected):
        fault(f"ended {final.status} with {final.state['count']['n']}, not completed with {expected}")

    allowed, recorded, finished = collections.Counter(), set(), {}
    fencing_token, running = 0, set()
    for checkpoint in history:
        lease = checkpoint.metadata.get("execution_lease")
        if not lease:
            continue
        pid = int(lease["owner_id"].split("-")[1])
        if lease["fencing_token"] < fencing_token:
            fault(f"a stale owner wrote sequence {checkpoint.sequence}")
        if lease["fencing_token"] != fencing_token:
            fencing_token, running = lease["fencing_token"], set()
        findings.counts["Waits at a limit"] += checkpoint.transition.detail.get("limits") is not None
        findings.counts["Takeovers"] += checkpoint.transition.type == "workflow-recovered"
        if checkpoint.transition.type == "workflow-effect":
            recorded.add(checkpoint.transition.node_name)
        for path, node in checkpoint.nodes.items():
            if path in finished:
                if node != finished[path]:
                    fault(f"{path} changed after it had finished")
            elif node.status == "completed":
                finished[path] = node
                if any(note.path == path for note in notes) and node.output["pid"] != pid:
                    fault(f"the result of {path} came from process {node.output['pid']}, while {pid} owned the run")
            elif node.status == "running" and path not in running:
                allowed[pid, path, "step"] += 1
                allowed[pid, path, "effect"] += path not in recorded
        running = {path for path, node in checkpoint.nodes.items() if node.status == "running"}

    for pid, path, what in collections.Counter((note.pid, note.path, note.what) for note in notes) - allowed:
        fault(f"process {pid} repeated the {what} at {path}")
    for path in {note.path for note in notes if note.key != final.nodes[note.path].idempotency_key}:
        fault(f"{path} ran with another idempotency key")
    effects = [note.path for note in notes if note.what == "effect"]
    findings.counts["Effects"] += len(set(effects))
    findings.counts["Effects that repeated, cut off before their record"] += len(effects) - len(set(effects))
