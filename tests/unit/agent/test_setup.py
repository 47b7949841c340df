"""What a node serves when its agent starts again, before the API server has answered."""

import asyncio
import os

import msgspec

from builders import typed_node
from gpuallot.agent.hardware.inventory import Inventory
from gpuallot.agent.mode import NodeSetup
from gpuallot.daemon import Changes
from gpuallot.model.cards import Decider
from gpuallot.model.config import AgentConfig, Config
from gpuallot.model.node import Node
from gpuallot.model.nvidia import DECIDER_LABEL


def started(state, decider=None):
    """With a decider it runs until it has seen a Node of that label."""
    config, changes = Config(agent=AgentConfig(state_dir=str(state))), Changes()
    setup = NodeSetup(config, Inventory(config, changes), changes)

    async def run():
        labelled = {"metadata": {"name": "node1", "labels": {DECIDER_LABEL: decider}}}
        setup.on_node(None, msgspec.convert(labelled, Node))
        with changes.setting(changed := asyncio.Event()):
            running = asyncio.create_task(setup.run())
            await changed.wait()
        running.cancel()

    if decider:
        asyncio.run(run())
    (state / "gpunode.json").write_bytes(msgspec.json.encode(typed_node(8000)))
    return setup


def test_a_node_that_never_had_good_settings_stays_closed_through_restarts(tmp_path):
    assert '"kublet"' in started(tmp_path, "kublet").closed
    assert not started(tmp_path).serves
    assert not started(tmp_path, "kublet").serves
    assert started(tmp_path, "kubelet").serves
    again = started(tmp_path, "kublet")
    assert (again.serves, again.current.decider) == (True, Decider.KUBELET)


def test_a_node_of_a_release_that_saved_no_setup_serves_at_once(tmp_path):
    assert not started(tmp_path).serves
    assert started(tmp_path).serves
    assert started(tmp_path, "kublet").serves


def test_a_damaged_setup_is_not_taken_for_an_earlier_releases(tmp_path):
    assert started(tmp_path, "kubelet").serves
    os.truncate(tmp_path / "setup.json", 20)
    assert started(tmp_path).closed == "the agent has not read its Node yet"
    assert not started(tmp_path, "kublet").serves
    assert not started(tmp_path).serves
    again = started(tmp_path, "kubelet")
    assert (again.serves, again.current.decider) == (True, Decider.KUBELET)


def test_cards_that_were_saved_under_an_earlier_strategy_are_listed_again(tmp_path):
    started(tmp_path, "scheduler")
    stale = typed_node(8000, migStrategy="mixed")
    (tmp_path / "gpunode.json").write_bytes(msgspec.json.encode(stale))
    config, changes = Config(agent=AgentConfig(state_dir=str(tmp_path))), Changes()
    NodeSetup(config, inventory := Inventory(config, changes), changes)
    assert inventory._strategy == "none"
