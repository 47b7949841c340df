"""Pods of every kind, each with a note of what it asks for in the checker's own terms."""

import json

from builders import GPU, container, deployment, pod, share, uuid
from faults.checker.containers import ENDS
from faults.checker.jobs import GANG, GANG_SIZE
from faults.checker.pods import ASKS, OPTED_IN

# A profile of the stock scheduler, which knows nothing of cards.
OTHER_SCHEDULER = "other"
# A program has this card open throughout, so it can't be reset.
BUSY_CARD = 1
CHURNER = "resident-churner"
# The demand of a container with no GPU.
NOTHING = {}, None

_GLIBC = {"image": "localhost/glibc:1"}
_ENDS = {"env": [{"name": ENDS, "value": "1"}]}
_BRIEF = _ENDS | {"command": ["sleep", "1"]}
_NEVER = {"restartPolicy": "Never"}


def whole(cards):
    return {GPU: cards}, [cards, None, 100]


def _share(rng, dialect="ours", cards=1):
    gib, compute = rng.choice((1, 2, 3, 5, 7)), rng.choice((10, 20, 35))
    mib = gib * 1024
    limits, compute = {
        "ours": (share(mib, compute, cards), compute),
        "memory": (share(mib), 0),
        "hami": ({GPU: 1, "nvidia.com/gpumem": mib, "nvidia.com/gpucores": compute}, compute),
        "tkestack": (
            {"tencent.com/vcuda-core": compute, "tencent.com/vcuda-memory": gib * 4},
            compute,
        ),
        "volcano": ({"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": mib}, 0),
        "aliyun": ({"aliyun.com/gpu-mem": gib}, 0),
    }[dialect]
    return limits, [cards, mib, compute]


def make_pod(name, main, *, init=(), others=(), annotations=None, fields=None, **spec):
    """A demand is (limits, ASKS' form). `init` and `others` are (name, demand, fields)."""
    mains = [("main", main, fields or {}), *others]
    asks = {name: asked for name, (_, asked), _ in (*init, *mains) if asked}
    for key, listed in (("containers", mains), ("initContainers", init)):
        spec[key] = [container(name, limits, **more) for name, (limits, _), more in listed]
    return pod(name, annotations={ASKS: json.dumps(asks), **(annotations or {})}, **spec)


def pinned(name, card, mib, **keywords):
    annotations = {"nvidia.com/use-gpuuuid": uuid(card)}
    return make_pod(name, (share(mib), [1, mib, 0]), annotations=annotations, **keywords)


def all_cards(name, count):
    return make_pod(name, whole(count))


def residents():
    """They run from before the first fault until after the last."""
    steps = "churn plain 3000 0 take plain 5000 sleep"
    first = {"nvidia.com/use-gpuuuid": uuid(0)}
    return [
        make_pod("resident-whole", whole(1), annotations=first),
        pinned(CHURNER, BUSY_CARD, 4096, fields=_GLIBC | {"command": ["cuda-try", *steps.split()]}),
        pinned("resident-share", BUSY_CARD, 2048),
        make_pod("resident-plain", NOTHING),
    ]


def deployments(cards):
    """They stay for the long form. Only `fixed` has not agreed to be moved from a sound card."""

    def made(name, mib, opt_in, fields):
        annotations = {f"gpuallot.io/{key}": value for key, value in opt_in.items()}
        annotations |= {OPTED_IN: "true"} if opt_in else {}
        template = make_pod(name, (share(mib), [1, mib, 0]), annotations=annotations, fields=fields)
        return deployment(template, replicas=max(1, cards // 8))

    cuda = _GLIBC | {"command": ["cuda-try", "take", "plain", "1000", "sleep"]}
    return [
        made("fixed", 9216, {}, {}),
        made("movable", 2048, {"movable": "true", "policy": "spread"}, _ENDS),
        made("idle", 9216, {"idle-timeout": "20s"}, _ENDS),
        made("background", 6144, {"background": "true"}, _ENDS | cuda),
    ]


def crowd(name, cards):
    """A pod for each of so many whole cards."""
    return [make_pod(f"{name}-{number}", whole(1)) for number in range(cards)]


def _kai(name, rng):
    _, asked = _share(rng, "memory")
    return make_pod(name, ({}, asked), annotations={"gpu-memory": str(asked[1])})


def _cuda(name, rng):
    demand = _, (_, mib, _) = _share(rng)
    steps = f"take plain {mib + 1} take plain {mib // 2} sleep"
    fields = _GLIBC | {"command": ["cuda-try", *steps.split()]}
    return make_pod(name, demand, fields=fields, **_perhaps_never(rng))


def _perhaps_never(rng):
    return _NEVER if rng.random() < 0.5 else {}


def _restarting(name, rng):
    script = "[ -e /work/ran ] && exec sleep inf; touch /work/ran; sleep 2; exit 1"
    mounts = [{"name": "work", "mountPath": "/work"}]
    fields = _ENDS | {"command": ["sh", "-c", script], "volumeMounts": mounts}
    return make_pod(name, _either(rng), fields=fields, volumes=[{"name": "work", "emptyDir": {}}])


def _either(rng):
    return whole(1) if rng.random() < 0.3 else _share(rng)


def _dialect(dialect):
    return lambda name, rng: make_pod(name, _share(rng, dialect))


# No pod has a controller, so one that fails or is evicted is lost.
KINDS = {
    "whole": lambda name, rng: make_pod(name, whole(rng.choice((1, 1, 2))), **_perhaps_never(rng)),
    **{
        each: _dialect(each) for each in ("ours", "memory", "hami", "tkestack", "volcano", "aliyun")
    },
    "kai": _kai,
    "two-cards": lambda name, rng: make_pod(name, _share(rng, cards=2)),
    "pair": lambda name, rng: make_pod(name, _share(rng), others=[("other", _either(rng), {})]),
    "init": lambda name, rng: make_pod(
        name, _either(rng), init=[("init", _either(rng), _BRIEF)], **_perhaps_never(rng)
    ),
    "sidecar": lambda name, rng: make_pod(
        name, NOTHING, init=[("side", _share(rng), {"restartPolicy": "Always"})]
    ),
    "job": lambda name, rng: make_pod(
        name, _either(rng), fields=_BRIEF, restartPolicy=rng.choice(("OnFailure", "Never"))
    ),
    "restarting": _restarting,
    "cuda": _cuda,
    # These ask for shares. `nvidia.com/gpu` is counted on the Node, and as with CPU the kubelet
    # rejects a pod that comes when none is left, or that two schedulers give the last.
    "node-name": lambda name, rng: make_pod(
        name, _share(rng), nodeName="node1", **_perhaps_never(rng)
    ),
    "other-scheduler": lambda name, rng: make_pod(
        name, _share(rng, "memory"), schedulerName=OTHER_SCHEDULER, **_perhaps_never(rng)
    ),
    # What the same faults do to pods that owe us nothing.
    "no-gpu": lambda name, _: make_pod(name, NOTHING, **_NEVER),
    "no-gpu-init": lambda name, rng: make_pod(
        name, NOTHING, init=[("init", NOTHING, _BRIEF)], **_perhaps_never(rng)
    ),
}


def make_gang(name, demands, *, annotations=None, **keywords):
    """A member for each demand, named NAME-0 and so on."""
    sized = {GANG_SIZE: str(len(demands)), **(annotations or {})}
    members = [
        make_pod(f"{name}-{rank}", demand, annotations=sized, **keywords)
        for rank, demand in enumerate(demands)
    ]
    for member in members:
        member["metadata"]["labels"] = {GANG: name}
    return members


GANGS = {
    "whole-gang": lambda name, rng: make_gang(name, [whole(1)] * rng.choice((2, 3))),
    "share-gang": lambda name, rng: make_gang(name, [_share(rng)] * rng.choice((2, 4))),
    "launcher-gang": lambda name, rng: make_gang(name, [NOTHING, _either(rng), _either(rng)]),
}


def has_run(body):
    status = body["status"]
    if status["phase"] != "Running":
        return status["phase"] != "Pending"
    kind = body["metadata"]["name"].partition("-")[2]
    restarts = int(kind == "restarting")
    return kind != "job" and all(
        "running" in each["state"] and each["restartCount"] >= restarts
        for each in status["containerStatuses"]
    )
