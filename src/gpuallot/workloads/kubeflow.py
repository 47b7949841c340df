"""Kubeflow's training jobs of both generations, and its notebooks."""

from collections.abc import Iterator
from typing import Any, Final

from msgspec.structs import replace

from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.pod import Container, PodSpec, Resources
from gpuallot.model.text import quoted
from gpuallot.model.workloads import Count, Template
from gpuallot.workloads.kubernetes import (
    Job,
    JobSet,
    JobSetSpec,
    JobSpec,
    ReplicatedJob,
    of_job_set,
)
from gpuallot.workloads.sets import (
    PodSet,
    PodTemplate,
    Reading,
    WorkloadError,
    as_spec,
    convert,
    merged,
)

# By kind: the field of its spec that has a template for each role.
ROLE_FIELDS: Final = {
    "PyTorchJob": "pytorchReplicaSpecs",
    "TFJob": "tfReplicaSpecs",
    "XGBoostJob": "xgbReplicaSpecs",
    "PaddleJob": "paddleReplicaSpecs",
    "JAXJob": "jaxReplicaSpecs",
    "MXJob": "mxReplicaSpecs",
    "MPIJob": "mpiReplicaSpecs",
}
RUNTIME_KINDS: Final = "ClusterTrainingRuntime", "TrainingRuntime"

_STOPPED: Final = "kubeflow-resource-stopped"
_STEP: Final = "trainer.kubeflow.org/trainjob-ancestor-step"
# The name of the job that trains, and of its container.
_NODE: Final = "node"


class _Role(Value, frozen=True):
    template: PodTemplate
    replicas: Count | None = None


class _RunPolicy(Value, frozen=True):
    suspend: bool = False


class _Untyped(Value, frozen=True):
    spec: dict[str, Any] = {}


def read_training_job(reading: Reading) -> Iterator[PodSet]:
    kind, spec = reading.raw["kind"], reading.to(_Untyped).spec
    key = ROLE_FIELDS[kind]
    roles = spec.get(key)
    if not roles or not isinstance(roles, dict):
        raise WorkloadError(f"spec.{key} is missing, or is not a map of roles")
    policy = convert(spec.get("runPolicy", {}), _RunPolicy, "spec.runPolicy: ")
    reading.note_suspended(policy.suspend)
    for name, given in roles.items():
        role, lower = convert(given, _Role, f"spec.{key}.{name}: "), str(name).lower()
        usual = 0 if (kind, lower) == ("MPIJob", "worker") else 1
        yield PodSet(role.template, usual if role.replicas is None else role.replicas, lower)


class _NotebookSpec(Value, frozen=True):
    template: PodTemplate


class _Notebook(Value, frozen=True):
    spec: _NotebookSpec


def read_notebook(reading: Reading) -> Iterator[PodSet]:
    """Its pod has the notebook's own labels and annotations."""
    own = reading.metadata
    if _STOPPED in own.annotations:
        reading.note("it is stopped, and is taken as it will be once started")
    passed = {k: v for k, v in own.annotations.items() if not ("kubectl" in k or "notebook" in k)}
    given = reading.to(_Notebook).spec.template
    if given.metadata.annotations:
        reading.note("its template's annotations don't reach its pod; put them on the Notebook")
    yield PodSet(Template(given.spec, Metadata(labels=own.labels, annotations=passed)))


class _Mpi(Value, frozen=True):
    run_launcher_as_node: bool = False


class _Policy(Value, frozen=True):
    num_nodes: Count = 1
    mpi: _Mpi | None = None


class _RuntimeSpec(Value, frozen=True):
    template: JobSet
    ml_policy: _Policy = _Policy()
    pod_group_policy: dict[str, Any] = {}


class _Runtime(Object, frozen=True, kw_only=True):
    spec: _RuntimeSpec


class _RuntimeReference(Value, frozen=True):
    name: str
    kind: str = RUNTIME_KINDS[0]


class _Trainer(Value, frozen=True):
    num_nodes: Count | None = None
    resources_per_node: Resources = Resources()


class _Named(Value, frozen=True):
    name: str = ""


class _SpecOverride(PodSpec, frozen=True):
    target_jobs: tuple[_Named, ...] = ()


class _TemplatePatch(Value, frozen=True):
    metadata: Metadata = Metadata()
    spec: PodSpec = PodSpec()
    target_jobs: tuple[_Named, ...] = ()


class _JobSpecPatch(Value, frozen=True):
    template: _TemplatePatch = _TemplatePatch()


class _JobPatch(Value, frozen=True):
    spec: _JobSpecPatch = _JobSpecPatch()


class _ReplicatedJobPatch(_Named, frozen=True):
    template: _JobPatch = _JobPatch()


class _JobSetSpecPatch(Value, frozen=True):
    replicated_jobs: tuple[_ReplicatedJobPatch, ...] = ()


class _JobSetPatch(Value, frozen=True):
    spec: _JobSetSpecPatch = _JobSetSpecPatch()


class _RuntimeSpecPatch(Value, frozen=True):
    template: _JobSetPatch = _JobSetPatch()


class _RuntimePatch(Value, frozen=True):
    training_runtime_spec: _RuntimeSpecPatch = _RuntimeSpecPatch()


class _TrainJobSpec(Value, frozen=True):
    runtime_ref: _RuntimeReference
    trainer: _Trainer = _Trainer()
    suspend: bool = False
    # One thing, as three releases have spelled it.
    pod_spec_overrides: tuple[_SpecOverride, ...] = ()
    pod_template_overrides: tuple[_TemplatePatch, ...] = ()
    runtime_patches: tuple[_RuntimePatch, ...] = ()

    def patches(self, job: str) -> Iterator[PodTemplate]:
        for spec in self.pod_spec_overrides:
            if _Named(job) in spec.target_jobs:
                yield Template(as_spec(spec, spec.containers))
        patches = [each for each in self.pod_template_overrides if _Named(job) in each.target_jobs]
        for patch in self.runtime_patches:
            jobs = patch.training_runtime_spec.template.spec.replicated_jobs
            patches += (each.template.spec.template for each in jobs if each.name == job)
        yield from (Template(each.spec, each.metadata) for each in patches)


class _TrainJob(Value, frozen=True):
    spec: _TrainJobSpec


# What Kubeflow's own runtimes have in common.
_USUAL_JOB: Final = Job(
    JobSpec(Template(PodSpec((Container(_NODE),)))), metadata=Metadata(labels={_STEP: "trainer"})
)
_USUAL_RUNTIME: Final = _RuntimeSpec(JobSet(JobSetSpec((ReplicatedJob(_NODE, _USUAL_JOB),))))


def read_train_job(reading: Reading) -> Iterator[PodSet]:
    spec = reading.to(_TrainJob).spec
    reading.note_suspended(spec.suspend)
    wanted = spec.runtime_ref
    found = reading.in_reach(wanted.kind, _Runtime, wanted.name)
    if not found:
        reading.note(
            f"its {wanted.kind} {quoted(wanted.name)} is not given, so only the job's own "
            "numNodes and resourcesPerNode count"
        )
    runtime = found[0].spec if found else _USUAL_RUNTIME
    jobs = (_as_run(job, spec, runtime.ml_policy) for job in runtime.template.spec.replicated_jobs)
    made = JobSetSpec(tuple(jobs))
    reading.jobs, reading.pod_group = (
        made.replicated_jobs,
        min(runtime.pod_group_policy, default=""),
    )
    yield from of_job_set(made)


def _as_run(job: ReplicatedJob, spec: _TrainJobSpec, policy: _Policy) -> ReplicatedJob:
    """A job of the runtime, with what the TrainJob says of it."""
    given = job.template.spec
    template = given.template
    if template is None:
        return job
    for patch in spec.patches(job.name):
        template = merged(template, patch)
    step, mpi, nodes = job.template.metadata.labels.get(_STEP), policy.mpi, spec.trainer.num_nodes
    trains = step == "trainer"
    count = policy.num_nodes if trains else given.parallelism
    # With MPI the trainer's step is the launcher, and the other nodes are a job of their own.
    if mpi and job.name == _NODE:
        trains = trains or mpi.run_launcher_as_node
        if nodes is not None:
            count = max(1, nodes - 1 if mpi.run_launcher_as_node else nodes)
    elif trains and not mpi and nodes is not None:
        count = nodes
    if trains and any(each.name == _NODE for each in template.spec.containers):
        sized = Container(_NODE, spec.trainer.resources_per_node)
        template = merged(template, Template(PodSpec((sized,))))
    run = replace(given, template=template, parallelism=count, completions=count)
    return replace(job, replicas=1 if step else job.replicas, template=Job(spec=run))
