"""Another manager's device plugin, registered until standard input closes."""

import asyncio
import sys
from pathlib import Path

from gpuallot.kubelet.plugin import DevicePlugin, Reply


async def main():
    async def before_start(_resource, _tickets):
        pass

    folder = Path("/var/lib/kubelet/device-plugins")
    resource = "tencent.com/vcuda-memory"
    plugin = DevicePlugin(folder, resource, lambda: Reply({}, ()), before_start, lambda: None)
    plugin.offer([f"unit-{n}" for n in range(8)])
    serving = asyncio.create_task(plugin.run())
    await asyncio.to_thread(sys.stdin.read)
    serving.cancel()


asyncio.run(main())
