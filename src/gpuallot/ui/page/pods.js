// The table of pods, as `gpuallot top pods` has it.

import { fullName, hueOf } from "./cluster.js";
import { h } from "./dom.js";
import { UNKNOWN, age, counted, memory, percent } from "./format.js";
import { badge, empty, figure, idleBadge, meter, panel, table, team } from "./parts.js";
import { nodeLink, podLink } from "./route.js";

/** What a pod or a share uses of its memory and of its compute, each as text over a bar. */
export function useOf(row, resource) {
  const { total, granted, used } = row[resource];
  const format = resource === "compute" ? percent : memory;
  const limit = granted
    ? ` of ${format(granted)}`
    : resource === "compute" && granted === 0 && " uncapped";
  return h(
    "div.use",
    null,
    h("span", null, format(used), h("span.muted", null, limit)),
    meter({ total, granted, used }, hueOf(row.namespace)),
  );
}

export function podBadges(pod) {
  const state = { waits: badge("waiting", "waiting"), ungranted: badge("unhealthy", "no grant") }[
    pod.state
  ];
  return [state, pod.background && badge("shared", "background"), idleBadge(pod)];
}

function idleTime(pod) {
  if (pod.idleSeconds == null) return UNKNOWN;
  return pod.idle ? badge("idle", age(pod.idleSeconds)) : h("span.muted", null, "no");
}

export function pods(cluster, rows) {
  const name = (pod) => [
    h("a", { href: podLink(pod.namespace, pod.name) }, h("b", null, pod.name)),
    podBadges({ ...pod, idle: false }),
    pod.note && h("p.muted", null, pod.note),
  ];
  const place = (pod) => {
    const cards = pod.indices.length > 0 && h("span.muted", null, ` #${pod.indices.join(", ")}`);
    const isListed = cluster.nodeByName.has(pod.node);
    return [
      isListed ? h("a", { href: nodeLink(pod.node) }, pod.node) : (pod.node ?? UNKNOWN),
      cards,
    ];
  };
  const use = (title, resource) => ({
    title,
    figure: true,
    rank: (pod) => pod[resource].used,
    cell: (pod) => (pod.state === "waits" ? UNKNOWN : useOf(pod, resource)),
  });
  const columns = [
    { title: "Pod", rank: (pod) => pod.name, cell: name },
    { title: "Namespace", rank: (pod) => pod.namespace, cell: (pod) => team(pod.namespace) },
    { title: "Node", rank: (pod) => pod.node, cell: place },
    figure("Cards", (pod) => (pod.state === "granted" ? pod.fraction : null)),
    use("Memory", "memoryMiB"),
    use("Compute", "compute"),
    { title: "Idle", figure: true, rank: (pod) => pod.idleSeconds, cell: idleTime },
  ];
  const limit = h("code", null, "gpuallot.io/memory: 4Gi");
  return panel(
    { title: "Pods", note: counted(rows.pods.length, "pod") },
    rows.pods.length
      ? table({ name: "pods", columns, rows: rows.pods, key: fullName })
      : empty(
          cluster.pods.length,
          "No pod asks for a GPU",
          "A limit such as ",
          limit,
          " asks for a share.",
        ),
  );
}
