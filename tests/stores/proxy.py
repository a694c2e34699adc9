"""A proxy on loopback, in front of a test's Postgres, that can lose the reply to a commit."""

import asyncio
import contextlib


class Proxy:
    """After `lose(n)`, the nth transaction from then on is committed, and its connection cut before the reply."""

    def __init__(self, postgres):
        self._postgres = postgres
        self._links = set()
        self.until_loss = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.dsn = self._postgres.dsn.replace(f":{self._postgres.port}/", f":{port}/")
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links)

    def lose(self, nth):
        self.until_loss = nth

    async def _link(self, from_client, to_client):
        self._links.add(asyncio.current_task())
        with contextlib.closing(to_client), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._postgres.port)
            requests = asyncio.create_task(_pass_on(from_client, to_server))
            try:
                await self._pass_replies(from_server, to_client)
            finally:
                requests.cancel()

    async def _pass_replies(self, from_server, to_client):
        to_client.write(await from_server.readexactly(1))  # The answer to the request for TLS.
        held = b""
        while True:
            head = await from_server.readexactly(5)
            message = head + await from_server.readexactly(int.from_bytes(head[1:]) - 4)
            if message.startswith(b"C"):  # A statement is complete; the next message tells whether it committed.
                held += message
                continue
            if held and message == b"Z\0\0\0\5I" and self.until_loss:
                self.until_loss -= 1
                if not self.until_loss:
                    return
            to_client.write(held + message)
            held = b""


async def _pass_on(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
