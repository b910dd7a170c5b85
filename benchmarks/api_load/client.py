"""An HTTP client light enough for thousands of nodes in one process."""

import asyncio
import json
import random
import re
import ssl
from urllib.parse import urlencode

import h11

_VERSION = re.compile(rb'"resourceVersion":"(\d+)"')


class Traffic:
    """What all the clients of one server share."""

    def __init__(self, cluster):
        self.port, self.tls = cluster.port, ssl.create_default_context(cafile=cluster.ca)
        self.requests = self.bytes = self.refused = 0
        # Below the server's own limit, and first come first served, so all advance together.
        self.turn = asyncio.Semaphore(48)
        self.chance = random.Random(0)


class Client:
    """Keeps its connections alive and takes one for each open watch, as imexd does."""

    def __init__(self, traffic, token):
        self._traffic, self._token = traffic, token
        self._idle, self._writers, self._watches = [], [], []

    async def call(self, method, path, body=None, **query):
        while True:
            async with self._traffic.turn:
                link, status = await self._send(method, path, body, query)
                data = b"".join([chunk async for chunk in self._body(link)])
            if status not in (429, 504):
                assert status < 300, (method, path, data)
                return data
            self._traffic.refused += 1
            await asyncio.sleep(1)

    async def list(self, path, **query):
        """The list's version. The server sorts the keys of a custom resource's list."""
        data = await self.call("GET", path, **query)
        return _VERSION.findall(data)[0 if data.startswith(b'{"kind"') else -1].decode()

    async def watch(self, path, seconds, share=1, **query):
        """Open it, and renew it in the background. The first lasts `share` of its time."""

        async def begin(share=1):
            timeout = max(1, round(share * self._traffic.chance.randint(*seconds)))
            asked = query | {"watch": "true", "allowWatchBookmarks": "true"}
            async with self._traffic.turn:
                return await self._send("GET", path, None, asked | {"timeoutSeconds": timeout})

        async def follow(link, status):
            while True:
                async for chunk in self._body(link):
                    if b'"type":"ERROR"' in chunk[:20] or status != 200:
                        self._traffic.refused += 1
                        query["resourceVersion"] = "0"
                    elif found := _VERSION.search(chunk):
                        query["resourceVersion"] = found[1].decode()
                link, status = await begin()

        self._watches.append(asyncio.create_task(follow(*await begin(share))))

    def close(self):
        for watch in self._watches:
            if watch.done():
                watch.result()  # a watch that failed would flatter the figures
            watch.cancel()
        for writer in self._writers:
            writer.transport.abort()
        self._idle, self._writers, self._watches = [], [], []

    async def _send(self, method, path, body, query):
        self._idle = [link for link in self._idle if not link[0].at_eof()]
        link = reader, writer, http = self._idle.pop() if self._idle else await self._connect()
        data = b"" if body is None else json.dumps(body).encode()
        headers = {
            "Host": "127.0.0.1",
            "Authorization": f"Bearer {self._token}",
            "Content-Type": f"application/{'merge-patch+json' if method == 'PATCH' else 'json'}",
            "Content-Length": str(len(data)),
        }
        target = f"{path}?{urlencode(query)}" if query else path
        request = h11.Request(method=method, target=target, headers=list(headers.items()))
        writer.write(b"".join(map(http.send, (request, h11.Data(data), h11.EndOfMessage()))))
        self._traffic.requests += 1
        return link, (await self._next(reader, http)).status_code

    async def _connect(self):
        traffic = self._traffic
        reader, writer = await asyncio.open_connection("127.0.0.1", traffic.port, ssl=traffic.tls)
        self._writers.append(writer)
        return reader, writer, h11.Connection(h11.CLIENT)

    async def _body(self, link):
        reader, _, http = link
        while isinstance(event := await self._next(reader, http), h11.Data):
            yield bytes(event.data)
        if http.their_state is h11.DONE:
            http.start_next_cycle()
            self._idle.append(link)

    async def _next(self, reader, http):
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(data := await reader.read(2**18))
            self._traffic.bytes += len(data)
        return event
