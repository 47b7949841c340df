"""Control as its kube-scheduler sees it, and with its line to the API server in our hands."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


def extender(cluster, verb, body):
    cluster.path("/run/cluster/request.json").write_text(json.dumps(body))
    return json.loads(cluster.fetch(f"--post-file $CLUSTER/request.json 127.0.0.1:9444/{verb}"))


@contextmanager
def relayed(cluster):
    """Put a relay between control and the API server. Yields a function that sets its mode."""
    kubeconfig = cluster.path("/run/cluster/gpuallot-control.kubeconfig")
    direct = kubeconfig.read_text()
    command = cluster.enter(sys.executable, str(Path(__file__).parent / "cluster/tools/relay.py"))
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as relay:

        def set_mode(mode):
            print(mode, file=relay.stdin, flush=True)
            assert relay.stdout.readline() == f"{mode}\n"

        set_mode("pass")
        kubeconfig.write_text(direct.replace("https://10.99.0.1", "https://127.0.0.1:8443"))
        try:
            cluster.restart("control")
            yield set_mode
        finally:
            kubeconfig.write_text(direct)
            cluster.restart("control")
