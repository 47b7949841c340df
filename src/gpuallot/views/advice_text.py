"""`suggest` as text."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from gpuallot.model.text import counted, printable
from gpuallot.model.usage import cards_text, millionths
from gpuallot.views.advice import Advice
from gpuallot.views.sizing import ENOUGH_SECONDS, Sizing
from gpuallot.views.times import age_text
from gpuallot.views.wrapping import wrapped


def advice_lines(advice: Advice, replaced: Sequence[str], width: int) -> Iterator[Text]:
    """`replaced` is how the workload now asks for cards, other than in our dialect."""
    holds = f"{counted(advice.pods, 'pod')} with {_cards(advice.granted)}"
    title = f"{advice.namespace}/{advice.workload}: "
    yield from wrapped(holds if advice.pods else "no pod has cards now", width, title, "bold")
    if not advice.enough:
        yield from wrapped(_too_little(advice), width, "! ", "yellow")
    for each in advice.containers:
        yield from (Text(), Text(f"Container {printable(each.name)}", "bold"))
        yield from _container(each, width)
    if any(each.limits for each in advice.containers):
        yield Text()
        yield from wrapped(_outcome(advice, replaced), width)
    for gap in advice.gaps:
        yield from wrapped(gap, width, "not seen: ", "yellow")


def _too_little(advice: Advice) -> str:
    if not any(each.limits or each.peak_mib for each in advice.containers):
        return "Seen too little to suggest a size: no use of a card has been measured yet."
    if advice.seen_seconds >= ENOUGH_SECONDS:
        return "Seen too little of some containers, which have not used a card yet."
    return (
        f"Seen too little: {age_text(advice.seen_seconds)} on a card, and it takes "
        f"{age_text(ENOUGH_SECONDS)}. Treat this as a first guess, and ask again after its "
        "heaviest load."
    )


def _container(each: Sizing, width: int) -> Iterator[Text]:
    share = f"{each.granted_mib} MiB"
    share += f" and {each.granted_compute}% compute" if each.granted_compute else ""
    cards = counted(each.cards, "whole card" if each.whole else "card")
    model = f" ({each.model})" if each.model else ""
    peak = f"{each.peak_mib} MiB" + (", a lower bound" if each.refused else "")
    usual = f"up to {each.usual_compute}% for 95% of the time, {each.median_compute}% for half"
    facts = {
        "has": f"{cards} of {each.granted_mib} MiB" if each.whole else f"{share} on {cards}",
        "peak memory": "not measured" if each.peak_mib is None else peak,
        "usual compute": "not measured" if each.usual_compute is None else usual,
        "refused": counted(each.refused, "allocation"),
    }
    facts["has"] += model
    for name, text in facts.items():
        yield from wrapped(text, width, f"  {name:15}")
    for note in each.notes:
        yield from wrapped(note, width, "  ")
    if each.limits:
        yield from (Text(), Text("  resources:", "green"), Text("    limits:", "green"))
        yield from (Text(f"      {key}: {value}", "green") for key, value in each.limits.items())


def _outcome(advice: Advice, replaced: Sequence[str]) -> str:
    if not any(each.changes for each in advice.containers):
        return "That is what it has, so nothing needs to change."
    removed = f", and remove {', '.join(replaced)}" if replaced else ""
    paste = f"Put these in place of its GPU limits and requests{removed}."
    if not advice.pods:
        return paste
    if advice.frees < 0:
        return f"{paste} That takes {_cards(-advice.frees)} more."
    return f"{paste} That frees {_cards(advice.frees)}."


def _cards(cards: float) -> str:
    return cards_text(millionths(cards), 2)
