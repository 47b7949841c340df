"""The webhook's rule for a pod that may be in a gang, as a JSON patch."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuallot.control.groups import GroupWatch
from gpuallot.control.webhook.patches import Json, NodeLabels
from gpuallot.dialects import BadDemandError
from gpuallot.dialects.gangs import member_of
from gpuallot.dialects.gangs.admission import admitted, is_plain, objects_needed
from gpuallot.dialects.routing import stays, takes_over
from gpuallot.kube.client import KubeError
from gpuallot.model import names
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod


class MemberRules:
    """Sends the members of our gangs to our scheduler, behind a gate."""

    def __init__(self, peers: PeersConfig, groups: GroupWatch, node_labels: NodeLabels) -> None:
        self._peers = peers
        self._groups = groups
        self._node_labels = node_labels

    async def patch(
        self, pod: Pod, earlier: Sequence[Json] = (), *, opted_out: bool = False
    ) -> list[Json]:
        """What to add to the `earlier` patch of the same review. Raises BadDemandError."""
        if is_plain(pod) or not takes_over(pod, self._peers, opted_out):
            return []
        if stays(pod, self._peers, self._node_labels(pod.spec.node_name)):
            return []
        try:
            groups = await self._groups.find(objects_needed(pod, self._peers))
        except KubeError as error:
            # A controller tries again, whereas a member that is taken for a single pod stays one.
            raise BadDemandError(
                "metadata", f"its owner or group can't be read: {error}"
            ) from error
        edited: Json = {edit["path"]: edit.get("value") for edit in earlier}
        pod = _annotated(pod, edited)
        given = admitted(
            pod,
            groups=groups,
            peers=self._peers,
            running=self._groups.running,
            opted_out=opted_out,
        )
        member = member_of(given)
        if member and member.group:
            self._groups.expect(member.group)
        gates = [{"name": name} for name in pod.gates]
        return _difference(pod, given, edited.get("/spec/schedulingGates", gates))


def _annotated(pod: Pod, edited: Json) -> Pod:
    """The pod with the annotations that these edits leave, by their paths."""
    annotations = {
        key: value
        for key, value in edited.get("/metadata/annotations", pod.metadata.annotations).items()
        if f"/metadata/annotations/{key.replace('/', '~1')}" not in edited
    }
    return replace(pod, metadata=replace(pod.metadata, annotations=annotations))


def _difference(pod: Pod, given: Pod, gates: list[Json]) -> list[Json]:
    changes: Json = {}
    if given.metadata.annotations != pod.metadata.annotations:
        changes["/metadata/annotations"] = given.metadata.annotations
    if given.metadata.labels != pod.metadata.labels:
        changes["/metadata/labels"] = given.metadata.labels
    if given.spec.scheduler_name != pod.spec.scheduler_name:
        changes["/spec/schedulerName"] = given.spec.scheduler_name
    if given.gates != pod.gates:
        changes["/spec/schedulingGates"] = [*gates, {"name": names.JOB_GATE}]
    return [{"op": "add", "path": path, "value": value} for path, value in changes.items()]
