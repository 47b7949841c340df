"""The index of jobs: who is a member, how many are needed, and why a gang can't be planned."""

from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import operators
from gpuallot.dialects.gangs import member_of, read_groups, spelling
from gpuallot.dialects.gangs.admission import admitted
from gpuallot.model import names
from gpuallot.model.demand import Policy
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod, PodStatus
from gpuallot.model.timestamps import epoch_seconds
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs


def typed(manifest, *, made="2027-01-01T00:00:00Z", owner=None, phase="Pending"):
    metadata = manifest["metadata"] | {"uid": manifest["metadata"]["name"]}
    metadata["creationTimestamp"] = made
    if owner:
        metadata["ownerReferences"] = [{"uid": owner, "controller": True}]
    spec = manifest["spec"] | {"schedulerName": names.SCHEDULER}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": {"phase": phase}}, Pod)


def ours(name, size="3", *, spec=None, **fields):
    return typed(operators.ours(name, size, **(spec or {})), **fields)


def indexed(*pods, groups=None):
    jobs = Jobs(Cache(Policy.FIT), groups)
    for each in pods:
        jobs.on_pod(None, each)
    return jobs


def only(*pods, groups=None):
    (job,) = indexed(*pods, groups=groups).gangs()
    return job


def test_a_gang_says_how_many_members_exist_and_which_gate_holds_them():
    gated = {"schedulingGates": [{"name": "example.com/wait"}]}
    assert only(ours("a"), ours("b")).problem == "2 of 3 members exist"
    assert "example.com/wait" in only(ours("a"), ours("b"), ours("c", spec=gated)).problem
    assert not only(ours("a"), ours("b"), ours("c"), ours("d", spec=gated)).problem
    assert "gang-size" in only(ours("a"), ours("b", "2")).problem


def test_another_schedulers_gang_is_none_of_ours():
    foreign = replace(ours("a"), spec=replace(ours("a").spec, scheduler_name="volcano"))
    assert not indexed(foreign).gangs()


def test_members_that_succeeded_count_only_for_their_own_run():
    done = [ours(name, owner="first", phase="Succeeded") for name in "ab"]
    again = only(*done, ours("c", owner="first"))
    assert (again.problem, again.needed, again.succeeded) == ("", 1, 2)
    assert only(*done, ours("c", owner="second")).problem == "1 of 3 members exist"


def test_the_last_member_of_a_job_set_is_replaced_after_its_other_jobs_have_succeeded():
    def of_set(name, attempt="0", **fields):
        made = ours(name, owner=f"job-{name}", **fields)
        run = {spelling.JOB_SET_UID: "set", spelling.JOB_SET_ATTEMPT: attempt}
        return replace(made, metadata=replace(made.metadata, labels=made.metadata.labels | run))

    done = [of_set(name, phase="Succeeded") for name in "ab"]
    assert not only(*done, of_set("c")).problem
    assert only(*done, of_set("c", attempt="1")).problem == "1 of 3 members exist"


def test_an_evicted_member_that_exits_cleanly_has_not_succeeded():
    ended = ours("old", owner="job", phase="Succeeded")
    metadata = replace(ended.metadata, deletion_timestamp="2027-01-02T00:00:00Z")
    again = [ours(name, owner="job") for name in "abc"]
    assert only(replace(ended, metadata=metadata), *again).needed == 3


@pytest.mark.parametrize("scheduler", [names.SCHEDULER, "another"])
@pytest.mark.parametrize("made", [operators.ray(), operators.volcano()])
def test_a_replacement_goes_alone_beside_members_from_before_an_upgrade(made, scheduler):
    groups = {key: group for each in made.objects for key, group in read_groups(each).items()}
    *earlier, last = map(typed, made.pods)
    asked = replace(last, spec=replace(last.spec, scheduler_name=operators.KAI))
    last = admitted(asked, groups=groups, peers=PeersConfig(scheduler_names=(operators.KAI,)))
    running = [
        replace(each, spec=replace(each.spec, node_name="n", scheduler_name=scheduler))
        for each in earlier
    ]
    jobs = indexed(*running, last, groups=groups)
    assert (jobs.job_of(last.uid).problem, jobs.job_of(last.uid).needed) == ("", 1)
    jobs.on_pod(running[0], None)
    assert "exist" in jobs.job_of(last.uid).problem


def test_workers_do_not_start_without_their_head_however_many_they_are():
    """As when a Ray cluster starts in part."""
    made = operators.volcano()
    groups = {key: group for each in made.objects for key, group in read_groups(each).items()}
    head, *workers = map(typed, made.pods)
    extra = replace(workers[0], metadata=replace(workers[0].metadata, name="more", uid="more"))
    assert "of role" in only(*workers, extra, groups=groups).problem
    whole = only(head, *workers, extra, groups=groups)
    assert not whole.problem
    assert whole.suffices([head, *workers])
    assert not whole.suffices([*workers, extra])


def test_a_gang_is_planned_once_its_object_comes():
    made, groups = operators.coscheduling(), {}
    pods = list(map(typed, made.pods))
    jobs = indexed(*pods, groups=groups)
    assert jobs.job_of("launcher").problem
    groups |= read_groups(made.objects[0])
    jobs.on_group(member_of(pods[0]).group)
    assert not jobs.job_of("launcher").problem


def test_an_evicted_gang_keeps_its_age():
    old = ours("a", "1", spec={"nodeName": "n"})
    jobs = indexed(old)
    before = jobs.job_of("a")
    jobs.note_evicted(before)
    jobs.on_pod(old, None)
    jobs.on_pod(None, ours("b", "1", made="2027-06-01T00:00:00Z"))
    assert jobs.job_of("b").since == before.since


STATES = st.sampled_from(["waits", "bound", "leaving", "gone"])


@given(st.lists(st.tuples(st.sampled_from("abcd"), STATES), max_size=12))
def test_the_index_depends_on_the_pods_alone_and_keeps_nothing_of_those_that_went(events):
    def summary(jobs):
        return [(job.waiting, job.bound, job.needed, job.problem) for job in jobs.gangs()]

    jobs, pods = indexed(), {}
    for name, state in events:
        new = ours(name, spec={"nodeName": "n"} if state == "bound" else None)
        if state == "leaving":
            metadata = replace(new.metadata, deletion_timestamp="2027-01-02T00:00:00Z")
            new = Pod(new.spec, PodStatus(), metadata=metadata)
        old = pods.pop(name, None)
        if state != "gone":
            pods[name] = new
        jobs.on_pod(old, pods.get(name))
        assert summary(jobs) == summary(indexed(*pods.values()))
    for each in pods.values():
        jobs.on_pod(each, None)
    jobs.take_changed()
    assert not any(value for value in vars(jobs).values() if isinstance(value, dict))


@given(st.datetimes(timezones=st.just(UTC), min_value=datetime(1970, 1, 1)))  # noqa: DTZ001
def test_timestamps_are_read_as_the_standard_library_reads_them(moment):
    moment = moment.replace(microsecond=0)
    assert epoch_seconds(f"{moment:%FT%TZ}") == moment.timestamp()
