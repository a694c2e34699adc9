"""What a released format stored can be looked at, at every checkpoint."""

import msgspec
import pytest

from tests.formats.kit import FROZEN
from waypost import WorkflowClient, open_store
from waypost.inspection.call_tree import call_rows
from waypost.inspection.reports import checkpoint_report, run_report, step_report
from waypost.inspection.story import Story
from waypost.inspection.timeline import timeline_of


@pytest.mark.parametrize("version", FROZEN)
async def test_every_checkpoint_has_its_account(version, kind, restore):
    calls, awaited = set(), set()
    async with open_store(restore(version)) as store:
        for summary in await WorkflowClient(store).runs():
            log = await store.journal.log(summary.run_id, whole=True)
            for checkpoint in await store.list_checkpoints(summary.run_id):
                story = Story(log, checkpoint.sequence)
                steps = [step_report(story, path) for path in story.run.nodes]
                assert msgspec.json.encode([run_report(story), timeline_of(story), steps])
                assert checkpoint_report(story).state == checkpoint.state
                calls |= {(row.kind, row.status) for row in call_rows(story)}
                awaited |= {each.what.split()[1] for each in checkpoint_report(story).awaited}
    assert (("once", "completed") in calls, "timer" in awaited) == (True, True)
