"""Random nodes and pods, and an overbooking check that shares no code with the product."""

from collections import Counter

from hypothesis import strategies as st

from builders import GPU, container, gpu_node, pod, share, sidecar

percents = st.sampled_from([1, 10, 25, 34, 50, 60, 99, 100])
mibs = st.sampled_from([1, 1000, 3000, 4096, 6400, 8192, 11019, 16384])
counts = st.integers(1, 3)

limits = st.one_of(
    st.builds(share, mibs, st.none() | percents, st.none() | counts),
    st.builds(share, st.none(), percents, st.none() | counts),
    st.fixed_dictionaries({GPU: counts}),
    st.fixed_dictionaries(
        {GPU: counts},
        optional={
            "nvidia.com/gpumem": mibs,
            "nvidia.com/gpumem-percentage": percents,
            "nvidia.com/gpucores": percents | st.just(0),
        },
    ),
    st.fixed_dictionaries(
        {
            "tencent.com/vcuda-core": percents | st.just(200),
            "tencent.com/vcuda-memory": st.integers(1, 50),
        }
    ),
)

cards = st.fixed_dictionaries(
    {
        "memoryMiB": st.sampled_from([10997, 11019, 16384, 24576]),
        "model": st.sampled_from(["NVIDIA A10", "NVIDIA A100-SXM4-40GB"]),
        "healthy": st.sampled_from([True] * 7 + [False]),
    }
)


def nodes(name="node1", most=4):
    return st.builds(
        lambda listed, shares: gpu_node(*listed, name=name, sharesPerCard=shares),
        st.lists(cards, min_size=1, max_size=most),
        st.sampled_from([2, 32]),
    )


@st.composite
def pods(draw, name="p"):
    first = draw(limits)
    others = draw(st.lists(limits | st.none(), max_size=2))
    early = draw(st.lists(st.tuples(st.sampled_from([container, sidecar]), limits), max_size=2))
    annotations = {"gpuallot.io/policy": draw(st.sampled_from(["fit", "pack", "spread"]))}
    if draw(st.integers(0, 4)) == 0:
        annotations["gpuallot.io/models"] = "A100"
    return pod(
        name,
        annotations=annotations,
        containers=[container(f"c{n}", asked) for n, asked in enumerate([first, *others])],
        initContainers=[make(f"i{n}", asked) for n, (make, asked) in enumerate(early)],
    )


def peak_use(manifest, grant):
    """By (UUID, measure): the most that this pod ever takes."""

    def use(name):
        total = Counter()
        for part in grant["containers"].get(name, ()):
            for measure in ("memoryMiB", "compute", "whole"):
                total[part["uuid"], measure] += part.get(measure, 0)
            total[part["uuid"], "tenants"] += 1
        return total

    peak, running = Counter(), Counter()
    for init in manifest["spec"].get("initContainers", ()):
        peak |= running + use(init["name"])
        if "restartPolicy" in init:
            running += use(init["name"])
    for main in manifest["spec"]["containers"]:
        running += use(main["name"])
    return peak | running


def overbooked(node, granted):
    """Whether these (manifest, grant) pairs ask more of any card than it has."""
    peaks = [peak_use(manifest, grant) for manifest, grant in granted]
    total = sum(peaks, Counter())
    for card in node["spec"]["cards"]:
        uuid = card["uuid"]
        holders = sum(peak[uuid, "tenants"] > 0 for peak in peaks)
        if (
            total[uuid, "memoryMiB"] > card["memoryMiB"]
            or total[uuid, "compute"] > 100
            or total[uuid, "tenants"] > node["spec"].get("sharesPerCard", 32)
            or (total[uuid, "whole"] and holders > 1)
        ):
            return True
    return False
