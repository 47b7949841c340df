"""What an hour of a card costs, by its model."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from gpuallot.files.tables import TableRow, read_table
from gpuallot.files.text import InputError
from gpuallot.model.demand import words
from gpuallot.model.text import quoted

_ANY: Final = "*"
_MOST_PRICES: Final = 1000
_HIGHEST: Final = 10**9
_CURRENCY_SIGNS: Final = "$€£¥₹₩ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


class Price(NamedTuple):
    """The price of a card-hour, for the models that have these words in their names."""

    model: str
    per_hour: float
    place: str

    @property
    def spelling(self) -> str:
        """The model as it is compared: empty for every model."""
        return words(self.model).strip()


def read_prices(flags: Sequence[str], file: Path | None) -> list[Price]:
    """The prices of `--price` and `--prices`. A flag overrides the file. Raises InputError."""
    rows = list(read_table(file, ("model", "price"), _MOST_PRICES)) if file else []
    typed = list(map(_as_row, flags))
    signs = {sign for row in (*rows, *typed) for sign in row.cells["price"] if _is_currency(sign)}
    if len(signs) > 1:
        raise InputError(f"the prices are in {' and '.join(sorted(signs))}; give all in one")
    return list((_by_model(rows) | _by_model(typed)).values())


def _is_currency(sign: str) -> bool:
    return sign in _CURRENCY_SIGNS and not sign.isspace()


def _as_row(flag: str) -> TableRow:
    model, equals, price = flag.rpartition("=")
    cells = {"model": model.strip() if equals else _ANY, "price": price.strip()}
    return TableRow(f"--price {quoted(flag)}", cells)


def _by_model(rows: Iterable[TableRow]) -> dict[str, Price]:
    prices: dict[str, Price] = {}
    for row in rows:
        amount = TableRow(row.place, {"price": row.text("price").strip(_CURRENCY_SIGNS)})
        price = Price(row.text("model"), float(amount.decimal("price", _HIGHEST)), row.place)
        if not price.spelling and price.model != _ANY:
            raise row.error(f"{quoted(price.model)} names no model; {_ANY} is for all others")
        earlier = prices.setdefault(price.spelling, price)
        if earlier.per_hour != price.per_hour:
            raise row.error(f"{quoted(price.model)} has another price at {earlier.place}")
    return prices


def price_of(model: str, prices: Iterable[Price]) -> Price | None:
    """Of the prices that match, the one with the most words. Raises InputError on a tie."""
    matches = sorted(_matching(model, prices), key=_word_count, reverse=True)
    for other in matches[1:]:
        if _word_count(other) == _word_count(matches[0]) and other.per_hour != matches[0].per_hour:
            raise InputError(
                f"{other.place}: both {quoted(other.model)} and {quoted(matches[0].model)} match "
                f"the model {quoted(model)}; give that a price by its full name"
            )
    return next(iter(matches), None)


def _matching(model: str, prices: Iterable[Price]) -> Iterator[Price]:
    """By whole words, as the annotation `gpuallot.io/models` matches: A10 is not A100."""
    return (price for price in prices if not price.spelling or words(price.model) in words(model))


def _word_count(price: Price) -> int:
    return len(price.spelling.split())
