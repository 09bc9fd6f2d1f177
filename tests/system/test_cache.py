"""The cost of a request in cached mode, which icount makes exact."""

import pytest

from tests.support.hits import request_costs

pytestmark = pytest.mark.guest


@pytest.fixture(scope="module")
def costs():
    anywhere = ("lean, runs anywhere", "saving, runs anywhere")
    loaded = ("lean, by libkpac", "saving, by libkpac")
    return request_costs(["lean", "saving", "added", "added in a frame", *anywhere, *loaded])


def test_a_hit_takes_at_most_14_instructions_and_a_miss_160_without_a_trap(costs):
    lean, saving = costs["lean"], costs["saving"]
    assert 10 < lean.first_place <= 14
    assert lean.first_place < lean.second_place <= 35 < lean.key_page <= 160
    assert lean.first_place < saving.first_place <= 24


@pytest.mark.parametrize("stub", ["lean", "saving"])
def test_running_anywhere_adds_one_to_a_hit(costs, stub):
    assert costs[f"{stub}, runs anywhere"].first_place == costs[stub].first_place + 1


@pytest.mark.parametrize("stub", ["lean", "saving"])
def test_libkpacs_stubs_cost_the_same(costs, stub):
    assert costs[f"{stub}, by libkpac"][:2] == costs[stub][:2]


@pytest.mark.parametrize("stub", ["added", "added in a frame"])
def test_added_signing_takes_at_most_3_more(costs, stub):
    assert all(
        0 <= added - lean <= 3 for added, lean in zip(costs[stub], costs["lean"], strict=True)
    )
