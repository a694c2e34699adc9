"""A proxy on loopback, in front of a test's Postgres, that can lose the reply to a commit, or fall silent."""

import asyncio
import contextlib


class Proxy:
    """After `lose(n)`, the nth transaction from then on is committed, and its connection cut before the reply."""

    def __init__(self, postgres):
        self._postgres = postgres
        self._links = set()
        self.until_loss = 0
        self.silenced = 0
        self._silence = None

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

    def silence(self, words, lost):
        """The next connection to send these words stays open at both ends, and loses that request or its reply."""
        self._silence = words, lost

    async def _link(self, from_client, to_client):
        self._links.add(asyncio.current_task())
        with contextlib.closing(to_client), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._postgres.port)
            silent = asyncio.Event()
            requests = asyncio.create_task(self._pass_requests(from_client, to_server, silent))
            try:
                await self._pass_replies(from_server, to_client, silent)
            finally:
                requests.cancel()

    async def _pass_requests(self, from_client, to_server, silent):
        with contextlib.closing(to_server), contextlib.suppress(OSError):
            while data := await from_client.read(2**16):
                if self._silence and self._silence[0] in data:
                    (_, lost), self._silence = self._silence, None
                    self.silenced += 1
                    silent.set()
                    to_server.write(data if lost == "reply" else b"")
                    await asyncio.Future()
                to_server.write(data)

    async def _pass_replies(self, from_server, to_client, silent):
        to_client.write(await from_server.readexactly(1))  # The answer to the request for TLS.
        held = b""
        while True:
            head = await from_server.readexactly(5)
            message = head + await from_server.readexactly(int.from_bytes(head[1:]) - 4)
            if silent.is_set():
                await asyncio.Future()
            if message.startswith(b"C"):  # A statement is complete; the next message tells whether it committed.
                held += message
                continue
            if held and message == b"Z\0\0\0\5I" and self.until_loss:
                self.until_loss -= 1
                if not self.until_loss:
                    return
            to_client.write(held + message)
            held = b""
