"""The fault test at any length: `PYTHONPATH=tests python -m faults --help`."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from faults.schedule import make_schedule
from faults.storm import Storm, stormy_cluster, use_tickets


def main():
    parser = argparse.ArgumentParser(prog="faults", description="Pods and faults, under a checker.")
    for name, default in (("seed", 1), ("pods", 1000), ("faults", 100), ("cards", 24)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--tickets", choices=("plugin", "dra", "both"), default="plugin")
    parser.add_argument("--logs", type=Path, help="a folder for the logs; default: a new one")
    given = parser.parse_args()
    if given.cards < 4 or given.pods < 1 or given.faults < 0:
        parser.error("it needs at least 4 cards and 1 pod, and no fewer than 0 faults")
    folder = (given.logs or Path(tempfile.mkdtemp(prefix="gpuallot-faults-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The logs go to {folder}; follow storm.log.", file=sys.stderr)
    schedule = make_schedule(given.seed, given.pods, given.faults, given.cards, given.tickets)
    with (
        (folder / "storm.log").open("w") as log,
        stormy_cluster(folder, given.cards) as (cluster, relays),
    ):
        use_tickets(cluster, given.tickets)
        figures, violations = Storm(cluster, relays, log).run(schedule)
    found = [": ".join([*key, words]) for key, words in violations.items()]
    print(json.dumps(figures | {"violations": found}, indent=2))
    return 1 if found else 0


sys.exit(main())
