"""How soon the page is usable in Chromium, at 1,000 nodes with 90 days of history.

PYTHONPATH=tests gpuallot demo -- python bench/ui.py [FOLDER FOR SCREENSHOTS]
"""

import asyncio
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from commands import GPUALLOT, NODES, PODS_A_NODE, fill
from targets import Targets
from usage import fill_history

from browsing import WIDE, chromium
from gpuallot.kube.client import Client

DAYS = 90
RUNS = 5
USABLE_TARGET = 2
# Long enough for the server to read the accounts again for each load.
REST_SECONDS = 11
# Playwright's own waits look only twice a second after the first few tries.
PAINTED = """async (selector) => {
    const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const deadline = Date.now() + 60000;
    while (!document.querySelector(selector)) {
        if (Date.now() > deadline) throw new Error(`no ${selector}: ${document.body.innerText}`);
        await frame();
    }
    await frame();
}"""


async def fill_all():
    await fill()
    client = Client.connect(None)
    await fill_history(client, nodes=NODES, days=DAYS)
    await client.close()


def seconds_until(page, selector, began):
    page.evaluate(PAINTED, selector)
    return time.monotonic() - began


def load(page, address):
    """Seconds until the map is drawn, until the chart is, and for a search."""
    began = time.monotonic()
    page.goto(f"{address}#since={DAYS}d")
    usable = seconds_until(page, ".scroller a", began)
    charted = seconds_until(page, ".plot", began)
    began = time.monotonic()
    page.get_by_role("searchbox").fill(f"gpu-node-{NODES - 1:04}")
    return usable, charted, seconds_until(page, "[data-size=large] .card", began)


@contextmanager
def serving():
    """A new server, and its address."""
    command = [GPUALLOT, "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def start(browser):
    """Seconds from the command to its address, and from there to the map and to every list."""
    with browser.new_page(viewport=WIDE) as page:
        began = time.monotonic()
        with serving() as (_, address):
            printed = time.monotonic()
            page.goto(address)
            usable = seconds_until(page, ".line a", printed)
            return printed - began, usable, seconds_until(page, ".reason", printed)


def main():
    asyncio.run(fill_all())
    print(f"With {NODES} nodes, {NODES * PODS_A_NODE} pods and {DAYS} days:")
    with chromium() as browser:
        starts = [start(browser) for _ in range(RUNS)]
        with serving() as (server, address):
            page, runs = browser.new_page(viewport=WIDE), []
            page.goto(address)
            for selector in (".plot", ".reason"):
                page.locator(selector).first.wait_for()
            for folder in sys.argv[1:]:
                page.screenshot(path=Path(folder, "ui.png"))
            for _ in range(RUNS):
                page.close()
                time.sleep(REST_SECONDS)
                page = browser.new_page(viewport=WIDE)
                runs.append(load(page, address))
            print(f"its memory: {psutil.Process(server.pid).memory_info().rss >> 20} MiB")
    printed, first, whole = map(statistics.median, zip(*starts, strict=True))
    print(f"a new server: its address in {printed:.2f} s, and every list {whole:.2f} s later")
    print(f"its map in each start, s: {', '.join(f'{each[1]:.2f}' for each in starts)}")
    usable, charted, searched = map(statistics.median, zip(*runs, strict=True))
    print(f"a search: {searched:.2f} s; from opening the page to its chart: {charted:.2f} s")
    targets = Targets()
    targets.check("from opening the page to the map, s", usable, most=USABLE_TARGET)
    targets.check("the same, opened as a new server prints it", first, most=USABLE_TARGET)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
