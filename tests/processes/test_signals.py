"""A caller of `run` in a real process, which is killed, paused or interrupted."""

import collections
import json
import signal

import pytest

from tests.graphs.kit import until
from tests.workers.processes import Fleet

LOG = [f"review[{lap}]/{name}" for lap in (1, 2, 3) for name in ("draft", "check")]
ONCE = dict.fromkeys(["left", "right", *LOG, "each[0]", "each[1]", "each[2]"], 1)
WAITING = {"status": "suspended", "log": LOG}


async def held_at(fleet, path):
    (fleet.folder / "hold").write_text(path)
    process = fleet.start()
    await until(lambda: fleet.notes(path=path))
    return process


async def end_of(fleet, process=None):
    (fleet.folder / "hold").write_text("")
    process = process or fleet.start()
    await until(lambda: process.poll() is not None)
    return json.loads(fleet.log().splitlines()[-1])


def calls(fleet):
    return collections.Counter(each.path for each in fleet.notes())


@pytest.mark.parametrize("path", ["review[3]/check", "each[1]"])
async def test_after_sigkill_only_the_step_in_flight_repeats_with_its_key(tmp_path, store_url, path):
    with Fleet("tests.processes.program", tmp_path, store_url, 1000) as fleet:
        (await held_at(fleet, path)).kill()
        assert await end_of(fleet) == WAITING
        assert calls(fleet) == ONCE | {path: 2}
        assert len({each.key for each in fleet.notes(path=path)}) == 1


async def test_on_sqlite_a_dead_owners_run_continues_without_waiting_for_its_lease(tmp_path):
    with Fleet("tests.processes.program", tmp_path, tmp_path / "waypost.db", 3_600_000) as fleet:
        owner = await held_at(fleet, "review[1]/draft")
        owner.kill()
        owner.wait()
        assert await end_of(fleet) == WAITING
        assert not (tmp_path / "had to wait").exists()


async def test_ctrl_c_releases_the_lease(tmp_path, store_url):
    with Fleet("tests.processes.program", tmp_path, store_url, 3_600_000) as fleet:
        owner = await held_at(fleet, "each[2]")
        owner.send_signal(signal.SIGINT)
        await until(lambda: owner.poll() is not None)
        assert await end_of(fleet) == WAITING
        assert calls(fleet) == ONCE | {"each[2]": 2}


async def test_an_owner_that_was_paused_past_its_lease_is_refused_and_stops(tmp_path, store_url):
    with Fleet("tests.processes.program", tmp_path, store_url, 1500) as fleet:
        owner = await held_at(fleet, "review[2]/draft")
        owner.send_signal(signal.SIGSTOP)
        assert await end_of(fleet) == WAITING
        owner.send_signal(signal.SIGCONT)
        assert await end_of(fleet, owner) == {"error": "WorkflowLeaseLostError"}
        assert calls(fleet) == ONCE | {"review[2]/draft": 2}
        assert await end_of(fleet) == WAITING
