"""The fault test at any length: `PYTHONPATH=tests python -m faults --help`."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from faults.gangs import GangRun, gang_cluster
from faults.schedule import make_schedule
from faults.storm import Storm, stormy_cluster
from faults.summary import gang_table, table
from faults.teams import make_script
from gpuallot.model.config import Tickets

_SIZES = {"seed": 1, "pods": 1000, "faults": 100, "cards": 24, "kills": 12, "jobs": 40}


def main():
    parser = argparse.ArgumentParser(prog="faults", description="Pods and faults, under a checker.")
    for name, default in _SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--only", choices=_PARTS, help="default: both parts")
    parser.add_argument("--tickets", choices=list(map(str, Tickets)), help="default: gpuallot's")
    parser.add_argument("--logs", type=Path, help="a folder for the logs; default: a new one")
    given = parser.parse_args()
    if given.cards < 4 or given.pods < 1 or min(given.faults, given.kills, given.jobs) < 0:
        parser.error("it needs at least 4 cards and 1 pod, and no count below 0")
    folder = (given.logs or Path(tempfile.mkdtemp(prefix="gpuallot-faults-"))).absolute()
    settings = {"claims": {"tickets": given.tickets}} if given.tickets else {}
    failed = False
    for name, run in _PARTS.items():
        if given.only in (None, name):
            own = folder / name if name == "gangs" else folder
            own.mkdir(parents=True, exist_ok=True)
            print(f"The logs go to {own}; follow storm.log.", file=sys.stderr)
            with (own / "storm.log").open("w") as log:
                failed |= run(given, own, log, settings)
    return int(failed)


def _run_node(given, folder, log, settings):
    schedule = make_schedule(given.seed, given.pods, given.faults, given.cards)
    with stormy_cluster(folder, given.cards, **settings) as (cluster, relays):
        return _told(folder, table, *Storm(cluster, relays, log).run(schedule))


def _run_gangs(given, folder, log, settings):
    script = make_script(given.seed, given.kills, given.jobs)
    with gang_cluster(folder, **settings) as cluster:
        return _told(folder, gang_table, *GangRun(cluster, log).run(script))


def _told(folder, draw, figures, violations):
    """Before the cluster is taken down, so that nothing there can cost the result."""
    found = [": ".join([*key, words]) for key, words in violations.items()]
    (folder / "figures.json").write_text(json.dumps(figures | {"violations": found}, indent=2))
    print(*found, draw(figures, violations), "", sep="\n", flush=True)
    return bool(found)


_PARTS = {"node": _run_node, "gangs": _run_gangs}

sys.exit(main())
