"""Write docs/ui.png: the page of `gpuallot demo --ui`, once its teams have worked for a while.

As root: PYTHONPATH=tests .venv/bin/python scripts/screenshot.py
"""

import subprocess
import sys
import time
from pathlib import Path

from browsing import chromium

PICTURE = Path(__file__).parents[1] / "docs/ui.png"
SIZE = {"width": 1360, "height": 860}
WORK_SECONDS = 100

command = [sys.executable, "-m", "gpuallot", "demo", "--ui", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
    try:
        said = []
        while not said or "http://" not in said[-1]:
            said.append(demo.stderr.readline() or sys.exit("".join(said)))
        time.sleep(WORK_SECONDS)
        with chromium() as browser:
            page = browser.new_page(viewport=SIZE)
            page.goto(said[-1].split()[-1])
            page.locator(".plot").wait_for()
            page.screenshot(path=PICTURE, full_page=True)
    finally:
        demo.terminate()
