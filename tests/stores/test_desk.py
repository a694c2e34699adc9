"""The rules of limits, with tickets alone and a clock that is moved by hand."""

import random
import uuid

import pytest

from tests.workers.kit import chain, draft
from waypost import Limit, open_store, start_workflow
from waypost.stores.limits import desk, tickets
from waypost.stores.limits.desk import Release, Settle, Take
from waypost.stores.limits.meter import Meter, Rate, Share
from waypost.stores.limits.tickets import Ticket
from waypost.testing import SkippingClock

A, B = Limit("a", concurrency=1), Limit("b", concurrency=1)


class Counter:
    """All its tickets belong to one run, which has a lease."""

    async def open(self, store):
        self.store, self.takes = store, {}
        self.run_id = await start_workflow(chain(store, draft))
        self.lease = await store.leases.acquire(self.run_id, owner_id=store.database.owner_id, ttl_ms=600_000)
        return self

    def take(self, name, *limits, tokens=0, tenant=""):
        shares = [Share(limit.name, "", 1, tokens) for limit in limits]
        self.takes[name] = Take(Ticket(name, self.run_id, 0, tenant, shares), limits, self.lease)
        return self.takes[name]

    async def __call__(self, *errands):
        """Those who get their places, having come for them at once if they were called."""
        hold = lambda errands: self.store.database.write(lambda tx: desk.hold(tx, self.store.namespace, errands))  # noqa: E731
        self.receipt = receipt = await hold(errands)
        called = await hold([self.takes[name] for name in receipt.called]) if receipt.called else receipt
        return {**receipt.held, **called.held}


@pytest.fixture
def clock():
    with SkippingClock(auto=False) as clock:
        yield clock


@pytest.fixture
async def counter(store):
    return await Counter().open(store)


@pytest.mark.parametrize("seed", range(5))
def test_a_backlog_uses_nine_tenths_of_a_rate_and_no_minute_has_more_than_all(seed):
    chance, now_ms, sent = random.Random(seed), 1_000_000, []
    limit = Limit("x", requests_per_minute=chance.choice([30, 500]), tokens_per_minute=chance.choice([50_000, 400_000]))
    meter = Meter(limit, Rate(), Rate())
    while now_ms < 1_600_000:
        share = Share("x", "", 1, chance.randint(100, 3000))
        now_ms = max(now_ms, meter.room_at_ms(share)) + chance.randrange(30)
        meter.charge(1, share.tokens, now_ms, now_ms)
        meter.charge(0, (used := chance.randint(share.tokens // 4, share.tokens)) - share.tokens, now_ms, now_ms)
        sent.append((now_ms + chance.randrange(900), used))  # It takes a while to arrive.
    for start, _ in sent[::3]:
        minute = [used for at, used in sent if start <= at < start + 60_000]
        assert len(minute) <= limit.requests_per_minute and sum(minute) <= limit.tokens_per_minute
    assert max(len(sent) / limit.requests_per_minute, sum(used for _, used in sent) / limit.tokens_per_minute) > 9


async def test_small_requests_do_not_overtake_a_large_one(counter, clock):
    model, other = Limit("model", tokens_per_minute=1000), Limit("other", concurrency=9)
    first = await counter(counter.take("first", model, tokens=500))
    clock.advance(35_000)
    assert not await counter(counter.take("large", model, tokens=900))
    assert not await counter(counter.take("small", model, tokens=1), counter.take("aside", model, other, tokens=1))
    assert list(await counter(Settle(first["first"], 100, 0))) == ["large"]


async def test_a_request_for_two_limits_gets_both_though_they_are_never_free_together(counter):
    assert len(await counter(counter.take("a0", A), counter.take("b0", B))) == 2
    assert not await counter(counter.take("both", A, B))
    assert not await counter(*(counter.take(f"{limit.name}{n}", limit) for n in range(1, 9) for limit in (A, B)))
    holders, served = {"a": "a0", "b": "b0"}, []
    for name in "baba":
        served += (got := await counter(Release(holders[name], counter.lease)))
        holders |= {each[0]: each for each in got if each != "both"}
        if "both" in got:
            break
    assert "both" in served


async def test_a_place_comes_free_with_its_lease_and_room_that_nobody_comes_for_goes_on(counter, store, clock):
    other = await Counter().open(store)
    await other(other.take("dead", A))
    assert not await counter(counter.take("absent", A), counter.take("next", A))
    await store.leases.release(other.run_id, token=other.lease.token)
    receipt = await store.database.write(lambda tx: desk.hold(tx, store.namespace, []))
    assert receipt.called == {"absent"} and not await counter()
    clock.advance(10_000)
    assert not await counter()  # Its run has an owner, whose step may be on its way.
    clock.advance(45_000)
    assert list(await counter()) == ["next"]


async def test_calling_one_of_a_long_line_takes_little_work(store_url):
    ticks = []
    if on_postgres := store_url.startswith("postgres"):
        store_url += f"&table_prefix=t{uuid.uuid4().hex[:16]}"

    async def work_done(tx):
        """Rows that were read, or hundreds of SQLite's instructions."""
        if on_postgres:
            sql = "SELECT sum(seq_tup_read + COALESCE(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables"
            return (await tx.rows(sql))[0][0]
        tx.raw.set_progress_handler(lambda: ticks.append(1), 100)
        return len(ticks)

    async def serve(tx, number):
        before = await work_done(tx)
        assert (await desk.hold(tx, store.namespace, [counter.take(f"new {number}", A, tenant=str(number))])).held == {}
        [name] = (await desk.hold(tx, store.namespace, [Release(holder[0], counter.lease)])).called
        await desk.hold(tx, store.namespace, [counter.takes[name]])
        holder[0] = name
        await tickets.called(tx, store.namespace)
        await tickets.remove_waiting_of(tx, store.namespace, "another run")
        return await work_done(tx) - before

    async with open_store(store_url) as store:
        counter = await Counter().open(store)
        holder = list(await counter(counter.take("holder", A), *(counter.take(str(n), A) for n in range(20))))
        sql = """WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < 500)
                 INSERT INTO waypost_tickets SELECT namespace, id || '-' || n, id || n, line, priority, tenant,
                     turn + 100 * n, asked_at_ms, state, lease_token, data
                 FROM waypost_tickets, copies WHERE state = 'waiting'"""
        await store.database.write(lambda tx: tx.execute(sql))
        reads = []
        for number in range(16):
            if number == 8 and on_postgres:  # As its autovacuum will. Nothing analyses a SQLite file.
                await store.database.write(lambda tx: tx.execute("ANALYZE waypost_tickets"))
            reads.append(await store.database.write(lambda tx, number=number: serve(tx, number)))
    assert 0 < max(reads) < 200


async def test_an_owner_that_was_replaced_cannot_take_away_the_next_ones_ticket(store, counter):
    other, stale_take, stale_lease = await Counter().open(store), counter.take("mine", A), counter.lease
    await store.leases.release(counter.run_id, token=stale_lease.token)
    counter.lease = await store.leases.acquire(counter.run_id, owner_id=store.database.owner_id, ttl_ms=600_000)
    await other(other.take("first", A))
    assert not await counter(counter.take("mine", A))
    await counter(Release("mine", stale_lease))
    assert list(await counter(Release("first", other.lease), stale_take)) == ["mine"]
    assert counter.receipt.called == {"mine"}


@pytest.mark.parametrize("also", [(), (B,)])
async def test_work_under_way_takes_the_place_of_a_called_ticket_which_keeps_its_turn(store, counter, also):
    async def hold(*errands):
        return await store.database.write(lambda tx: desk.hold(tx, store.namespace, errands))

    await hold(*(counter.take(name, A) for name in ("holder", "first", "second")))
    assert (await hold(Release("holder", counter.lease))).called == {"first"}
    (begun := counter.take("begun", A, *also)).ticket.priority = tickets.UNDER_WAY
    assert list((await hold(begun)).held) == ["begun"]
    assert (await hold(counter.takes["first"])).held == {}
    assert list(await counter(Release("begun", counter.lease))) == ["first"]
