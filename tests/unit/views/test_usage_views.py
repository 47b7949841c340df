"""`usage`: its sums, prices, times and CSV."""

import csv
import json
import re

import msgspec
import pytest

from gpuallot.accounting.periods import Key, label_text, period_of
from gpuallot.accounting.query import Accounts
from gpuallot.files.text import InputError
from gpuallot.views.history import history
from gpuallot.views.prices import read_prices
from gpuallot.views.usage import Query, UsageRow, read_span, usage
from gpuallot.views.usage_text import usage_csv, usage_lines
from viewing import NOW, text_of

END = NOW.timestamp()
DAY = 86400
HOUR_MS = 3_600_000
A100, A10 = "NVIDIA A100-SXM4-80GB", "NVIDIA A10"
HOURS = {("vision", A100): (30, 15), ("vision", A10): (10, 0), ("lab", A10): (6, 3)}


def accounts(hours=HOURS):
    """The same hours on each of the last two days. A team is a namespace and a label."""
    rows = {
        Key(team, "", "deploy/x", model, label_text({"team": team})): (g * HOUR_MS, b * HOUR_MS)
        for (team, model), (g, b) in hours.items()
    }
    capacity = {A100: 48 * HOUR_MS, A10: 24 * HOUR_MS}
    starts = (END - 2 * DAY, END - DAY)
    periods = (period_of(rows, start=at, end=at + DAY, capacity=capacity) for at in starts)
    return Accounts(tuple(periods), starts[0], END)


def yesterday(*prices, file=None, hours=HOURS):
    return usage(accounts(hours), Query(END - DAY, END, "label:team", read_prices(prices, file)))


def test_granted_and_free_are_the_cards_time():
    report = json.loads(msgspec.json.encode(yesterday()))
    assert report["rows"] == [
        {"name": "vision", "granted_card_hours": 40, "busy_card_hours": 15},
        {"name": "lab", "granted_card_hours": 6, "busy_card_hours": 3},
    ]
    assert (report["free_card_hours"], report["capacity_card_hours"]) == (26, 72)
    assert report["notes"] == []
    text = text_of(usage_lines(yesterday("2"), 80))
    assert "TEAM GRANTED BUSY BUSY% COST vision 40.00 15.00 38% 80.00" in text
    assert text.endswith("total 46.00 18.00 39% 92.00 free 26.00 all cards 72.00")


@pytest.mark.parametrize(("granted", "notes"), [(72, 0), (80, 1)])
def test_free_hours_below_zero_are_explained(granted, notes):
    report = yesterday(hours={("vision", A100): (granted, 0)})
    assert report.free_card_hours == 72 - granted
    assert ["More was granted" in note for note in report.notes] == [True] * notes


def test_rows_past_the_most_that_are_wanted_are_summed_into_one():
    hours = HOURS | {("web", A100): (2, 1)}
    query = Query(END - DAY, END, "namespace", read_prices(["A100=2"], None), most_rows=1)
    report = usage(accounts(hours), query)
    assert report.rows == [UsageRow("vision", 40, 15, 60, 10), UsageRow("(2 more)", 8, 4, 4, 6)]
    assert report.total == UsageRow("total", 48, 19, 64, 16)


def test_a_span_beyond_the_accounts_or_through_a_period_is_said():
    report = usage(accounts(), Query(END - 7 * DAY, END - DAY / 2, "model"))
    assert report.total.granted_card_hours == 69
    begin, cut = report.notes
    assert "begin at 2029-12-30T00:00:00Z" in begin
    assert "2029-12-31T12:00:00Z is within 24h" in cut


def test_a_model_with_no_price_is_not_charged_nothing_in_silence():
    report = yesterday("a100=2")
    assert [(row.cost, row.unpriced_card_hours) for row in report.rows] == [(60, 10), (None, 6)]
    assert '"NVIDIA A10" has no price' in report.notes[0]
    assert "lab 6.00 3.00 50% - 6.00" in text_of(usage_lines(report, 80))


def test_the_closest_price_counts(tmp_path):
    file = tmp_path / "prices.csv"
    file.write_text("Model;Price;Note\r\nA100;2,50 €;list\r\nA100 SXM4;3;\r\n*;1;\r\n", "utf-16")
    assert yesterday(file=file).total.cost == 30 * 3 + 16 * 1
    assert yesterday(file=file).notes == [
        'The model "NVIDIA A10" is charged the price for all others.'
    ]
    assert yesterday("A100-SXM4=4", "A10=0", file=file).total.cost == 30 * 4


@pytest.mark.parametrize(
    ("prices", "words"),
    [
        (["A100=-1"], "write a number of 0 or more"),
        (["A100=nan"], "write a number of 0 or more"),
        (["A100"], "write a number of 0 or more"),
        (["A100="], "price is empty"),
        (["=2"], "model is empty"),
        (["--=2"], "names no model"),
        (["A100=1", "a100=2"], "has another price"),
        (["A100=1", "80GB=2"], "give that a price by its full name"),
        (["A100=$1", "A10=2€"], "give all in one"),
    ],
)
def test_bad_prices(prices, words):
    with pytest.raises(InputError, match=words):
        yesterday(*prices)


@pytest.mark.parametrize(
    ("since", "until", "days_ago"),
    [
        (None, None, (7, 0)),
        ("36h", "12h", (1.5, 0.5)),
        ("2029-11", "2029-12", (61, 31)),
        ("2029-12-31", "2031-01", (1, 0)),
        (None, "2029-12-31T06:00-06:00", (7.5, 0.5)),
    ],
)
def test_spans(since, until, days_ago):
    assert read_span(since, until, now=END) == tuple(END - days * DAY for days in days_ago)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--since 7", "--since: .* is no time"),
        ("--until 01/02/2027", "--until: .* the year first"),
        ("--since 2027-13", "is no time"),
        ("--since 0001-01-01T00:00+23:00", "is no time"),
        ("--since 1h --until 2h", "is not before --until"),
        ("--since 9999-01", "is not before now"),
        ("--by team", "label:KEY"),
        ("--by label:", "can't be a label's key"),
        ("--prices /nowhere.csv", "/nowhere.csv: No such file"),
    ],
)
def test_bad_flags_are_told_before_any_cluster_is_asked(run, flags, words):
    status, output, errors = run("usage", "--kubeconfig", "/nowhere", *flags.split())
    assert (status, output) == (2, "")
    assert re.search(words, errors)


def test_names_stay_text_in_a_spreadsheet():
    risky = ["=1+1", "+a", "-a", "@a", "1e5", "007", "2027-01", "true", "False", "mar-1", "sept2"]
    plain = ["vision", "marketing", "team-2", "e5", 'a"b;c']
    report = yesterday(hours={(name, A10): (1, 0) for name in (*risky, *plain)})
    rows = list(csv.DictReader(usage_csv(report).decode("ascii").splitlines()))
    assert {row["name"] for row in rows} == {*plain, *(f"'{name}" for name in risky)}
    assert list(rows[0].values())[1:] == ["1.0000000", "0.0000000"]
    assert usage_csv(yesterday(hours={("é", A10): (1, 0)})).startswith(b"\xef\xbb\xbfname,")


def test_history_starts_with_the_accounts_and_loses_no_team():
    hours = {(f"team-{n}", A10): (n + 1, 0) for n in range(12)}
    found = history(accounts(hours), Query(END - 90 * DAY, END, "namespace"))
    assert found.starts[0] == END - 2 * DAY
    assert [each.name for each in found.series][::8] == ["team-11", "(other)"]
    assert sum(each.granted[0] for each in found.series) == pytest.approx(78 / 24, abs=0.01)
    assert set(found.capacity) == {3}
