"""A card that doesn't answer holds up no other, and its answer isn't lost."""

import asyncio
import threading
from functools import partial

import pytest

from gpuallot.nvml.lanes import Lanes, Rounds


@pytest.mark.parametrize("hung", range(3))
def test_a_late_answer_counts_for_a_later_round(hung):
    async def main():
        rounds, let_go, answers = Rounds(Lanes()), threading.Event(), {}
        calls = {index: partial(int, index) for index in range(3)}
        calls[hung] = lambda: let_go.wait(60) and "late"
        while len(answers) < 2:
            answers |= await rounds.ask(calls, 0.05)
        assert answers == {index: index for index in range(3) if index != hung}
        let_go.set()
        while hung not in answers:
            answers = await rounds.ask(calls, 60)
        assert answers[hung] == "late"

    asyncio.run(main())


def test_a_poll_ends_with_an_answer_an_error_or_its_condition_and_lets_others_be_alone():
    async def main():
        lanes, answers = Lanes(), [7, None, None]
        assert await lanes.poll("a", answers.pop, as_long_as=lambda: True) == 7
        with pytest.raises(IndexError):
            await lanes.poll("a", answers.pop, as_long_as=lambda: True)
        done = threading.Event()
        polling = lanes.poll(
            "a", lambda: done.wait(0.01) or None, as_long_as=lambda: not done.is_set()
        )
        assert await lanes.submit("b", lanes.alone, done.set)
        await polling

    asyncio.run(main())
