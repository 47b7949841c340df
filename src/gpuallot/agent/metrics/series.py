"""The `gpuallot_*` series of cards and containers, and the view that all series are made from."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from gpuallot.agent.metrics.exposition import Page, labels
from gpuallot.model.accounts import CardAccount
from gpuallot.model.cards import Card
from gpuallot.model.health import Fault
from gpuallot.model.quantity import MIB

PERCENT: Final = 0.01


class CardView(NamedTuple):
    """All that is known of one card at a scrape."""

    card: Card
    # NVML's index.
    gpu: int
    account: CardAccount
    fields: dict[str, float | str]
    faults: tuple[Fault, ...]
    xid_counts: dict[int, int]
    # 0 for none, and None where the card can't announce Xids.
    last_xid: int | None
    # Of a MIG instance. Its `fields` are only the instance's own.
    parent: "CardView | None" = None
    # How often each Xid has come of late.
    recent_xids: Mapping[int, int] = {}


def with_parents(views: Sequence[CardView]) -> list[CardView]:
    """These, and once each GPU that some of them are instances of."""
    return list({v.card.uuid: v for view in views for v in (view.parent, view) if v}.values())


def add_cards(page: Page, node: str, views: Sequence[CardView]) -> None:
    info, used, compute, foreign, healthy, cordoned, faults = (
        page.family(f"gpuallot_card_{name}", meaning)
        for name, meaning in (
            ("info", "Where a card is, and its model."),
            ("used_memory_bytes", "Memory in use, by anyone."),
            ("used_compute_ratio", "Compute in use, by anyone, 0 to 1."),
            ("foreign_memory_bytes", "Memory set aside for processes with no grant."),
            ("healthy", "1 unless a fault has closed the card."),
            ("cordoned", "1 while an operator has closed the card."),
            ("fault", "1 for each standing fault, with the recovery that it needs."),
        )
    )
    xids = page.family("gpuallot_card_xids_total", "Xids since the agent started.", "counter")
    for view in views:
        card, totals = view.card, view.account.totals
        own = labels({"uuid": card.uuid})
        where: dict[str, object] = {"node": node, "gpu": view.gpu, "model": card.model}
        if mig := card.mig:
            where |= {
                "parent": mig.parent,
                "profile": mig.profile,
                "gpu_instance": mig.gpu_instance if card.exists else "",
            }
        info.add(f"{own},{labels(where)}", 1)
        used.add(own, totals.used_mib if totals else None, MIB)
        compute.add(own, view.account.compute, PERCENT)
        foreign.add(own, card.foreign_mib, MIB)
        healthy.add(own, card.healthy)
        cordoned.add(own, card.cordon is not None)
        for fault in view.faults:
            faults.add(f"{own},{labels({'fault': fault.name, 'recovery': fault.recovery})}", 1)
    for view in with_parents(views):
        for number, count in view.xid_counts.items():
            xids.add(labels({"uuid": view.card.uuid, "xid": number}), count)


def add_containers(page: Page, views: Sequence[CardView]) -> None:
    granted, reserved, used, compute, stray_memory, stray_compute, throttled, refused = (
        page.family(
            f"gpuallot_container_{name}", meaning, "counter" if "_total" in name else "gauge"
        )
        for name, meaning in (
            ("granted_memory_bytes", "Memory granted on this card."),
            ("granted_compute_ratio", "Compute granted, 0 to 1; 0 is neither reserved nor capped."),
            ("used_memory_bytes", "Memory that the container's processes hold."),
            ("used_compute_ratio", "Compute that they use, 0 to 1."),
            ("ungranted_memory_bytes", "Memory held on a card with no grant."),
            ("ungranted_compute_ratio", "Compute used on a card with no grant, 0 to 1."),
            ("throttled_seconds_total", "Time that the limiter has held launches back."),
            ("refused_allocations_total", "Allocations that the limiter has refused."),
        )
    )
    background = page.family("gpuallot_container_background", "1 for a background share.")
    for view in views:
        for tenant in view.account.tenants:
            own, claim = labels(tenant.who._asdict() | {"uuid": view.card.uuid}), tenant.claim
            used.add(own, tenant.memory_mib, MIB)
            compute.add(own, tenant.compute, PERCENT)
            if claim is None:
                stray_memory.add(own, tenant.memory_mib, MIB)
                stray_compute.add(own, tenant.compute, PERCENT)
            elif claim.part:
                granted.add(own, claim.part.memory_mib, MIB)
                reserved.add(own, claim.part.compute, PERCENT)
                throttled.add(own, claim.throttled_seconds)
                refused.add(own, claim.refusals)
                background.add(own, 1 if claim.part.background else None)
