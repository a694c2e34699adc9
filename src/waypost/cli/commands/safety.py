"""The commands that keep a store's data safe: backups, checks and keys."""

import time
from pathlib import Path
from typing import Annotated, Literal

from rich.filesize import decimal
from typer import Argument, Option

from waypost.cli import options as opt
from waypost.cli.session import Session
from waypost.cli.terminal import Exit, Terminal, counted, short
from waypost.errors import ValidationError
from waypost.stores import presence
from waypost.stores.resealing import Resealed, own_keyring, reseal
from waypost.stores.sealing.keys import KEY_VARIABLE, new_key

_PROGRESS_SECONDS = 5

Force = Annotated[bool, Option("--force", help="Even if live workers lack the key, and will be refused.")]


async def backup(
    file: Annotated[str, Argument(metavar="FILE", help="A new file to write.")],
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> None:
    """Copy a SQLite store as of one moment, while it is in use."""
    async with Session.open(store, as_json) as session:
        await session.client.backup(file)
        size = Path(file).expanduser().stat().st_size
        if as_json:
            session.terminal.json({"file": file, "bytes": size})
        session.terminal.say(f"Copied {session.client.store.database.label} to {file} ({decimal(size)}).")


async def verify(store: opt.StoreUrl = None, as_json: opt.Json = False) -> Exit:
    """Read every run's records, and name the damaged ones. Exits with 1 if there are any."""
    async with Session.open(store, as_json) as session:
        found, terminal = await session.client.verify(), session.terminal
        if as_json:
            terminal.json(found)
        for problem in found.problems:
            terminal.say(("The database: ", "red"), problem)
        for run_id, reason in found.damaged.items():
            terminal.say((f"{short(run_id)}: ", "red"), reason)
        terminal.say(f"Checked {counted(found.runs, 'run')}: {len(found.damaged) or 'none'} damaged.")
        return Exit.OK if found.is_sound else Exit.FAILED


async def encrypt(force: Force = False, store: opt.StoreUrl = None, as_json: opt.Json = False) -> Exit:
    """Encrypt an existing store with the key in WAYPOST_KEY. If it is stopped, run it again."""
    async with Session.open(store, as_json) as session:
        return await _reseal(session, force)


async def key(
    action: Annotated[
        Literal["new", "rotate"],
        Argument(metavar="new|rotate", help="Print a new key; or move the store to the first of WAYPOST_KEY=NEW,OLD."),
    ],
    force: Force = False,
    store: opt.StoreUrl = None,
    as_json: opt.Json = False,
) -> Exit:
    """Make a key for encrypting a store, or change a store's key while workers run."""
    if action == "new":
        terminal = Terminal(as_json=as_json)
        terminal.json({"key": new_key()}) if as_json else terminal.datum(new_key())
        return Exit.OK
    async with Session.open(store, as_json) as session:
        if len(own_keyring(session.client.store).keys) < 2:
            raise ValidationError(f"Rotating needs both keys, the new one first: {KEY_VARIABLE}=NEW,OLD")
        return await _reseal(session, force)


async def _reseal(session: Session, force: bool) -> Exit:
    store, terminal = session.client.store, session.terminal
    keyring = own_keyring(store)
    keyring.encrypts_existing, key_id = True, next(iter(keyring.keys))
    workers = await store.database.read(lambda tx: presence.live_workers(tx, store.namespace))
    if not force and (lacking := [worker for worker in workers if key_id not in worker.key_ids]):
        raise ValidationError(
            f"Key {key_id} is missing from {counted(len(lacking), 'live worker')}, such as process {lacking[0].pid} on "
            f"{lacking[0].host}, which could then no longer work. Stop or restart them first, or add --force."
        )
    said = time.monotonic()

    def say_progress(done: Resealed) -> None:
        nonlocal said
        if time.monotonic() - said > _PROGRESS_SECONDS:
            said = time.monotonic()
            terminal.say((f"{counted(done.rows, 'row')} so far.", "dim"))

    done = await reseal(store, say_progress)
    if terminal.as_json:
        terminal.json(done)
    terminal.say(f"Rewrote {counted(done.rows, 'row')}. {store.database.label} now needs only key {done.key_id}.")
    if done.in_the_clear:
        terminal.say(("Its other namespaces are still in the clear: ", "yellow"), ", ".join(done.in_the_clear))
    if done.damaged:
        terminal.say((f"{counted(len(done.damaged), 'row')} did not open. See which runs are damaged: ", "red"))
        terminal.say(f"  {session.command('verify')}")
    return Exit.FAILED if done.damaged else Exit.OK
