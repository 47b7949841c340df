"""A TCP relay to the sandbox's API server, with a mode for each line of standard input.

pass: relay new connections.  mute: existing and new ones go silent for good.  drop: close them.
Its one argument is its port, by default 8443.
"""

import asyncio
import sys
from contextlib import suppress


class Relay:
    def __init__(self):
        self.mode = "pass"
        self.live = set()

    async def connect(self, reader, writer):
        if self.mode == "drop":
            writer.close()
            return
        try:
            upstream, to_upstream = await asyncio.open_connection("10.99.0.1", 443)
        except OSError:
            writer.close()
            return
        if self.mode == "pass":
            self.live |= {writer, to_upstream}
        await asyncio.gather(self.copy(reader, to_upstream), self.copy(upstream, writer))

    async def copy(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer in self.live:
                    writer.write(data)
        if writer in self.live:
            writer.close()

    async def run(self):
        await asyncio.start_server(self.connect, "127.0.0.1", int([*sys.argv, 8443][1]))
        while line := await asyncio.to_thread(sys.stdin.readline):
            self.mode = line.strip()
            for writer in self.live if self.mode == "drop" else ():
                writer.close()
            if self.mode != "pass":
                self.live = set()
            print(self.mode, flush=True)


asyncio.run(Relay().run())
