"""Every spelling of a gang, from the webhook's rules to what the gang needs."""

import copy

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import operators
from builders import pod
from gpuallot.control.webhook.patches import demand_warnings, route_demand, template_warnings
from gpuallot.dialects import BadDemandError
from gpuallot.dialects.gangs import declared_seconds, member_of, queue_name, read_groups, resolve
from gpuallot.dialects.gangs.admission import admitted, is_plain
from gpuallot.model.config import Config
from gpuallot.model.gang import BadGang, Gang, Role
from gpuallot.model.pod import Pod
from operators import CARD, CPU, KAI, Made, member, ours
from peers import peers_config

PEERS = peers_config(schedulerNames=["volcano", KAI, "scheduler-plugins-scheduler"])
ALL_RUNNING = ("Volcano", "KAI", "coscheduling")
DEFAULT = "default-scheduler"
RACK, ZONE = "example.com/rack", "topology.kubernetes.io/zone"
KAI_MINIMUM = "kai.scheduler/batch-min-member"
KAI_REQUIRED = "kai.scheduler/topology-required-placement"
KUEUE_REQUIRED = "kueue.x-k8s.io/podset-required-topology"


def groups_of(made):
    return {key: group for each in made.objects for key, group in read_groups(each).items()}


def stored(made, running=ALL_RUNNING, peers=PEERS):
    """The pods as the webhook leaves them, which a second call must not change."""
    rules = {"groups": groups_of(made), "peers": peers, "running": running}
    pods = [admitted(msgspec.convert(each, Pod), **rules) for each in made.pods]
    assert [admitted(each, **rules) for each in pods] == pods
    return pods


def taken(made, **options):
    return [each.has_gate("gpuallot.io/job") for each in stored(made, **options)]


def gangs(made, **options):
    members = {}
    for each in stored(made, **options):
        if each.has_gate("gpuallot.io/job"):
            assert each.spec.scheduler_name == "gpuallot"
            members.setdefault(member_of(each).key, []).append(each)
    return [resolve(key, pods, groups_of(made)) for key, pods in members.items()]


def gang(made, **options):
    (only,) = gangs(made, **options)
    return only


def minimums(found):
    return {role.name: role.minimum for role in found.roles if role.minimum}


def marked(made, field, marks, pods=slice(None)):
    for each in made.pods[pods]:
        each["metadata"][field] = each["metadata"].get(field, {}) | marks
    return made


WHOLE = {
    "ours": (Made([], [ours("launcher", limits=CPU), ours("w-0"), ours("w-1")]), {}),
    "coscheduling": (operators.coscheduling(), {}),
    "scheduler-plugins": (operators.coscheduling(scheduler="scheduler-plugins-scheduler"), {}),
    "Volcano": (operators.volcano(), {"launcher": 1, "worker": 2}),
    "Kueue": (operators.kueue(), {}),
    "1.35": (operators.kubernetes_1_35(), {}),
    "1.36": (operators.kubernetes_1_36(), {}),
    "Job": (operators.job(annotations={KAI_MINIMUM: "3"}), {}),
    "JobSet": (operators.job_set(), {"driver": 1, "workers": 4}),
    "LeaderWorkerSet": (operators.leader_worker_set(), {"leader": 1, "worker": 2}),
    "PyTorchJob": (operators.kubeflow(), {"master": 1, "worker": 2}),
    "TFJob": (operators.kubeflow("TFJob"), {"master": 1, "worker": 2}),
    "MPIJob": (operators.kubeflow("MPIJob"), {"launcher": 1, "worker": 2}),
    "Ray": (operators.ray(), {"headgroup": 1, "gpus": 4}),
}


@pytest.mark.parametrize("dialect", WHOLE)
def test_each_dialect_makes_one_gang_of_all_its_pods_in_their_order(dialect):
    made, roles = WHOLE[dialect]
    assert all(taken(made))
    assert (gang(made).minimum, minimums(gang(made))) == (len(made.pods), roles)
    members = [member_of(each) for each in stored(made)]
    assert not roles or {each.role for each in members} == set(roles)
    for role in roles or [""]:
        ranks = [each.rank for each in members if each.role == role and each.rank is not None]
        assert ranks == sorted(set(ranks))
    assert members[-1].rank > members[-2].rank


@pytest.mark.parametrize("key", [KAI_MINIMUM, "scheduling.volcano.sh/group-min-member"])
def test_a_job_states_its_minimum(key):
    assert gang(operators.job("volcano", annotations={key: "2"})).minimum == 2


def test_kais_own_group_gives_roles_and_a_queue_and_takes_its_launcher_once_kai_is_gone():
    made = operators.kai_group(topologyConstraint={"requiredTopologyLevel": RACK})
    found = gang(made, running=())
    assert minimums(found) == {"leaders": 1, "workers": 2}
    assert (found.queue, found.required_domain) == ("vision", RACK)
    pods = stored(made)
    split = resolve(found.key, pods, groups_of(made))
    assert 'launcher is left to the scheduler "kai-scheduler"' in split.cause


def test_kais_tree_of_subgroups_is_flattened():
    rack = {"topologyConstraint": {"requiredTopologyLevel": RACK}}
    tree = [
        {"name": "first", **rack},
        {"name": "leaders", "parent": "first", "minMember": 1},
        {"name": "any", "minSubGroup": 1},
        {"name": "workers", "parent": "any", "minMember": 2},
        {"name": "spare", "parent": "any", "minMember": 2},
    ]
    found = gang(operators.kai_group(subGroups=tree, minMember=None), running=())
    assert found.roles == (Role("leaders", 1, RACK), Role("spare"), Role("workers", 2))
    assert found.minimum == 3
    tree[2] |= rack
    assert 'subgroups of "any"' in gang(operators.kai_group(subGroups=tree), running=()).cause
    tree[2] |= {"parent": "spare"}
    assert "don't lead up to it" in gang(operators.kai_group(subGroups=tree), running=()).cause


@pytest.mark.parametrize(
    "made",
    [
        operators.volcano(CPU),
        operators.volcano({"amd.com/gpu": "1"}),
        operators.job_set(limits=CPU),
        operators.ray(limits=CPU),
        operators.coscheduling(CPU, "scheduler-plugins-scheduler"),
    ],
)
def test_a_gang_without_our_cards_stays_with_its_scheduler_while_that_is_installed(made):
    assert stored(made) == [msgspec.convert(each, Pod) for each in made.pods]
    assert all(taken(made, running=()))


def test_a_launcher_follows_its_workers_by_any_name_for_cards():
    renamed = {"a.io/cards": "nvidia.com/gpu"}
    peers = peers_config(schedulerNames=["volcano"], resourceNames=renamed)
    assert all(taken(operators.volcano({"a.io/cards": "1"}), peers=peers))
    assert all(taken(operators.volcano({"volcano.sh/vgpu-number": "1"}, minResources=CPU)))
    hand_written = operators.volcano()
    assert all(taken(Made(hand_written.objects[1:], hand_written.pods)))


@pytest.mark.parametrize("made", [operators.volcano(), operators.ray(), operators.kai_group()])
def test_a_scheduler_that_is_not_listed_keeps_all_its_pods(made):
    assert not any(taken(made, running=(), peers=peers_config()))


@pytest.mark.parametrize(
    "made",
    [
        operators.job(),
        operators.job(DEFAULT),
        operators.job_set(DEFAULT),
        operators.leader_worker_set(DEFAULT),
        operators.kubeflow(scheduler=DEFAULT),
        operators.ray(DEFAULT),
        operators.kueue({"kueue.x-k8s.io/pod-group-fast-admission": "true"}),
        operators.kueue({"kueue.x-k8s.io/pod-suspending-parent": "leaderworkerset"}),
    ],
)
def test_no_gang_is_inferred_unasked(made):
    assert not any(taken(made))


@pytest.mark.parametrize(
    "made",
    [
        operators.ray(DEFAULT, labels={"ray.io/gang-scheduling-enabled": "true"}),
        operators.job_set(DEFAULT, annotations={KAI_MINIMUM: "2"}),
        operators.kubeflow(
            scheduler=DEFAULT, workers=4, runPolicy={"schedulingPolicy": {"minAvailable": 5}}
        ),
    ],
)
def test_where_only_the_owner_asks_its_gpu_pods_are_the_gang(made):
    assert taken(made) == [False, True, True, True, True]
    assert gang(made).minimum == 4


def test_our_label_alone_takes_the_size_from_the_owner_and_each_replica_is_a_gang():
    label = {"gpuallot.io/gang": "any"}
    found = gangs(marked(operators.leader_worker_set(DEFAULT, replicas=2), "labels", label))
    assert [(each.key.name, each.minimum) for each in found] == [("train-0", 3), ("train-1", 3)]
    assert gang(marked(operators.job_set(DEFAULT), "labels", label)).minimum == 5
    with pytest.raises(BadDemandError, match=r"gang-size\]: a gang needs it"):
        stored(marked(operators.job(DEFAULT), "labels", label))


@pytest.mark.parametrize(
    ("made", "sizes"),
    [
        (operators.leader_worker_set(startupPolicy="LeaderReady"), [1, 2]),
        (operators.job_set(workers={"dependsOn": [{"name": "driver", "status": "Ready"}]}), [1, 4]),
        (operators.job_set(spec={"startupPolicy": {"startupPolicyOrder": "InOrder"}}), [1, 4]),
        (operators.job_set(annotations={KAI_MINIMUM: "1"}), [1, 4]),
        (operators.job_set(annotations={"alpha.jobset.sigs.k8s.io/exclusive-topology": RACK}), [1]),
        (operators.kubeflow("MPIJob", launcherCreationPolicy="WaitForWorkersReady"), [1, 2]),
    ],
)
def test_no_pod_waits_for_one_that_is_made_only_once_it_runs(made, sizes):
    assert [each.minimum for each in gangs(made)] == sizes


@pytest.mark.parametrize(
    ("made", "minimum"),
    [
        (operators.ray(workers={"minReplicas": 1}), 3),
        (operators.ray(workers={"maxReplicas": 1}), 3),
        (operators.ray(workers={"maxReplicas": 2**31 - 1}), 5),
        (operators.ray(workers={"suspend": True}), 1),
        (operators.ray(spec={"enableInTreeAutoscaling": True}), 1),
        (operators.kubeflow(workers=8, elasticPolicy={"minReplicas": 2}), 3),
        (operators.kubeflow(workers=8, runPolicy={"schedulingPolicy": {"minAvailable": 4}}), 4),
        (operators.volcano(minMember=2), 2),
        (operators.kubernetes_1_36(schedulingPolicy={"basic": {}}), 1),
    ],
)
def test_an_elastic_job_needs_only_its_minimum(made, minimum):
    assert gang(made).minimum == minimum


def test_a_replica_keeps_its_size_while_another_rolls_out():
    made = operators.leader_worker_set()
    made.objects[0]["spec"]["leaderWorkerTemplate"]["size"] = 8
    assert gang(made).minimum == 3


def test_a_domain_is_the_gangs_or_that_of_the_role_that_asks():
    def domains(made):
        found = gang(made)
        roles = {r.name: r.required_domain for r in found.roles if r.required_domain}
        return found.required_domain, found.preferred_domain, roles

    both = {"gpuallot.io/require-domain": ZONE, "gpuallot.io/prefer-domain": RACK}
    assert domains(marked(operators.volcano(), "annotations", both, slice(1))) == (ZONE, RACK, {})
    assert domains(operators.kueue({KUEUE_REQUIRED: RACK})) == (RACK, "", {})
    assert domains(operators.ray(annotations={KAI_REQUIRED: RACK})) == (RACK, "", {})
    preferring = operators.ray(annotations={"kai.scheduler/topology-preferred-placement": RACK})
    assert domains(preferring) == ("", RACK, {})
    keys = {"topology": [{"key": RACK}]}
    assert domains(operators.kubernetes_1_36(schedulingConstraints=keys)) == (RACK, "", {})
    workers = marked(operators.job_set(), "annotations", {KUEUE_REQUIRED: RACK}, slice(1, None))
    assert domains(workers) == ("", "", {"workers": RACK})
    every = marked(operators.job_set(), "annotations", {KUEUE_REQUIRED: RACK})
    assert domains(every) == ("", "", {"driver": RACK, "workers": RACK})
    joined = marked(every, "annotations", {"kueue.x-k8s.io/podset-group-name": "all"})
    assert domains(joined) == (RACK, "", {})
    copies = operators.job_set()
    jobs = copies.objects[0]["spec"]["replicatedJobs"]
    jobs[1]["template"]["metadata"] = {"annotations": {KAI_REQUIRED: RACK}}
    assert domains(copies) == ("", "", {"workers/0": RACK, "workers/1": RACK})
    assert [member_of(each).role for each in stored(copies)][2:4] == ["workers/0", "workers/1"]


def test_volcanos_tiers_are_never_dropped_in_silence():
    made = operators.volcano(networkTopology={"mode": "hard", "highestTierAllowed": 1})
    assert "HyperNodes, which gpuallot doesn't read; name a node label" in gang(made).cause
    named = marked(made, "annotations", {"gpuallot.io/require-domain": RACK})
    assert gang(named).required_domain == RACK
    assert isinstance(gang(operators.volcano(networkTopology={"mode": "soft"})), Gang)


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        (Made([], [ours("a", "2"), ours("b", "3")]), "gang-size: a says 2, and b says 3"),
        (Made([], operators.coscheduling().pods), "its coscheduling PodGroup train doesn't exist"),
        (Made([], operators.kubernetes_1_35().pods), "its Workload train/all doesn't exist"),
        (operators.volcano(minMember="3"), "train-1 can't be read: Expected `int`, got `str`"),
        (operators.job(annotations={KAI_MINIMUM: "all"}), '"all", which is not a number of pods'),
        (
            Made([], [ours(n, annotations={"gpuallot.io/require-domain": n}) for n in "ab"]),
            'different domains, "a" and "b"',
        ),
    ],
)
def test_a_bad_group_waits_with_its_cause(made, cause):
    assert cause in gang(made).cause


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        *((ours("a", size), "is not a number of pods") for size in ("", "0", "-1", "1.5", "٣")),
        (ours("a", "150001"), "from 1 to 150000"),
        (operators.kueue({"kueue.x-k8s.io/pod-group-total-count": "x"}).pods[1], "total-count"),
        (ours("a", nodeName="node1"), "spec.nodeName: a member of the gang"),
        (ours("a", annotations={"gpuallot.io/prefer-domain": "rack=7"}), "not the key of a node"),
    ],
)
def test_a_bad_member_is_refused(manifest, words):
    with pytest.raises(BadDemandError, match=words):
        stored(Made([], [manifest]))


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (pod("a", CARD, annotations={"gpuallot.io/gang-size": "2"}), "has no label gpuallot.io/g"),
        (pod("a", CARD, annotations={"gpuallot.io/gang": "x"}), "it is a label"),
        (member("a", labels={"gpuallot.io/gang-size": "2"}), "it is an annotation"),
        (member("a", labels={"gpuallot.io/qeue": "x"}), "the label gpuallot.io/queue?"),
        (ours("a", schedulerName="other"), 'stays with the scheduler "other"'),
        (ours("a", annotations={"kueue.x-k8s.io/podset-slice-required-topology": RACK}), "whole"),
        (
            ours("a", annotations={"kai.scheduler/segment-topology-required-placement": RACK}),
            "role",
        ),
    ],
)
def test_what_is_asked_in_vain_gets_one_warning(manifest, words):
    (warning,) = demand_warnings(manifest)
    assert words in warning


@pytest.mark.parametrize(
    ("kind", "spec", "size", "words"),
    [
        ("Job", {"parallelism": 3}, "3", None),
        ("Job", {"parallelism": 2}, "3", "makes 2 pods at once, and its gang waits for 3"),
        ("Job", {"parallelism": 3}, "all", "its pods will be refused"),
        ("StatefulSet", {"replicas": 3}, "3", "set podManagementPolicy to Parallel"),
        ("StatefulSet", {"replicas": 3, "podManagementPolicy": "Parallel"}, "3", None),
        ("Deployment", {"replicas": 0}, "3", None),
    ],
)
def test_a_workload_whose_gang_could_never_start_gets_a_warning(kind, spec, size, words):
    workload = operators.thing("v1", kind, spec | {"template": ours("", size)})
    warnings = template_warnings(workload, Config(), lambda _: False)
    assert [words in each for each in warnings] == [True] * bool(words)


@pytest.mark.parametrize("limits", [CARD, CPU])
def test_a_good_member_gets_no_warning(limits):
    domains = {"gpuallot.io/require-domain": ZONE, "gpuallot.io/prefer-domain": RACK}
    manifest = ours("a", limits=limits, annotations=domains)
    manifest["metadata"]["labels"]["gpuallot.io/queue"] = "vision"
    assert demand_warnings(manifest) == []
    route_demand(manifest)


def test_queues_and_ends_are_read_in_each_dialect_and_inherited_from_a_job():
    def read(**fields):
        made = msgspec.convert(member("a", **fields), Pod)
        return queue_name(made), declared_seconds(made)

    for key in ("gpuallot.io/queue", "kai.scheduler/queue", "runai/queue", "volcano.sh/queue-name"):
        assert read(labels={"kueue.x-k8s.io/queue-name": "local", key: "a"}) == ("a", None)
    assert read(annotations={"scheduling.volcano.sh/queue-name": "a"}) == ("a", None)
    assert read(annotations={"scheduling.volcano.sh/queue-name": "default"}) == ("", None)
    kueues = {"kueue.x-k8s.io/max-exec-time-seconds": "60"}
    assert read(labels=kueues, activeDeadlineSeconds=90) == ("", 60)
    assert (gang(operators.volcano(queue="a")).queue, gang(operators.volcano()).queue) == ("a", "")

    labels = {"gpuallot.io/queue": "vision"}
    made = operators.job(DEFAULT, spec={"activeDeadlineSeconds": 600}, labels=labels)
    marked(made, "labels", {"kai.scheduler/queue": "own"}, slice(1))
    assert [(queue_name(each), declared_seconds(each)) for each in stored(made)[:2]] == [
        ("own", 600),
        ("vision", 600),
    ]


def test_what_only_the_webhook_writes_is_dropped_from_a_copy():
    original = stored(operators.ray())[1].metadata.annotations | {"gpuallot.io/ends-within": "1"}
    (copied,) = stored(Made([], [member("copy", annotations=original)]))
    assert (copied.metadata.annotations, copied.gates) == ({}, ())
    assert is_plain(copied)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**65) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def places(value):
    """Each container within, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def is_sound(found):
    if isinstance(found, BadGang):
        return bool(found.cause) and found.cause.isprintable()
    return found.minimum >= max(1, sum(role.minimum for role in found.roles))


@settings(max_examples=300)
@given(st.sampled_from([made for made, _ in WHOLE.values()] + [operators.kai_group()]), st.data())
def test_any_damage_gives_a_gang_a_cause_or_a_refusal(made, data):
    made = copy.deepcopy(made)
    within = [place for each in made.objects for place in places(each)]
    if within and data.draw(st.booleans()):
        container, key = data.draw(st.sampled_from(within))
        container[key] = data.draw(JSON)
    else:
        metadata = data.draw(st.sampled_from(made.pods))["metadata"]
        marks = [p for f in ("labels", "annotations") for p in places(metadata.get(f, {}))]
        container, key = data.draw(st.sampled_from(marks or [({}, "")]))
        container[key] = data.draw(st.text("0123456789-/ a\n", max_size=11))
    try:
        found = gangs(made, running=())
    except BadDemandError as error:
        assert str(error).isprintable()  # noqa: PT017
    else:
        assert all(map(is_sound, found))


@settings(max_examples=60)
@given(st.sampled_from([made for made, _ in WHOLE.values()]), st.data())
def test_a_gang_is_the_same_whichever_of_its_members_exist_in_whatever_order(made, data):
    pods = data.draw(st.permutations(stored(made)))[: data.draw(st.integers(1, len(made.pods)))]
    assert resolve(member_of(pods[0]).key, pods, groups_of(made)) == gang(made)
