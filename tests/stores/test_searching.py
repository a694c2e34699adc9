from waypost import WorkflowBuilder, WorkflowClient, fork_workflow


async def work(ctx):
    return None


builder = WorkflowBuilder("working").add_step(work)


async def test_a_run_is_found_by_any_part_of_its_key_in_any_case_or_by_the_start_of_its_id(store):
    workflow, keys = builder.build(checkpoint_store=store), ["Ordre-ØST-17", "100%_off!", "ordre-øst-18", None]
    ids = [(await workflow.run(idempotency_key=key)).run_id for key in keys]

    async def found(text):
        return sorted(ids.index(each.run_id) for each in await WorkflowClient(store).runs(containing=text))

    assert await found("øst") == await found("RE-ØS") == [0, 2]
    assert await found("%") == await found("_") == await found("!") == [1]
    assert await found(ids[3][:12].upper()) == await found(ids[3][3:12]) == [3]
    assert await found(ids[3][12:24]) == await found("?") == []


async def test_forks_are_listed_by_their_source_and_questions_counted_by_workflow(store):
    workflow, client = builder.interrupt_before("work").build(checkpoint_store=store), WorkflowClient(store)
    source = await workflow.run()
    fork = await fork_workflow(workflow, source.run_id)
    assert [each.run_id for each in await client.runs(forked_from=source.run_id)] == [fork.run_id]
    assert [await client.count_questions(workflow=name) for name in (None, "working", "other")] == [2, 2, 0]
    first, second = await client.inbox()
    assert await client.inbox(after=first.position) == [second]
