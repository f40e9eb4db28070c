"""The policies for routing, autoscaling and resources, with no Ray cluster."""

from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("ray.serve", reason="replicas need the ray extra")

from cache.common.errors import UserError
from llama.options import ModelOptions
from server.options import ServerOptions
from server.replicas import routing
from server.replicas.autoscaling import compute_target_replicas
from server.replicas.deployment import compute_replica_resources
from server.replicas.routing import PrefixAffinityPolicy, RoutingContext, compute_prefix_hashes

REPLICAS = ["a", "b", "c"]


def make_context(prompt):
    return RoutingContext(prefix_hashes=compute_prefix_hashes({"prompt": prompt}, b""))


def route_prompt(policy, prompt, replicas=REPLICAS):
    """Assign and release one request, and return its replica."""
    context = make_context(prompt)
    chosen = policy.assign(context, replicas)
    policy.release(context)
    return chosen


@given(st.lists(st.text(), min_size=2))
def test_next_chat_turn_extends_prefix_hashes(turns):
    before = compute_prefix_hashes({"messages": [{"role": "user", "content": text} for text in turns[:-1]]}, b"")
    after = compute_prefix_hashes({"messages": [{"content": text, "role": "user"} for text in turns]}, b"")
    assert 0 < len(before) < len(after) and after[: len(before)] == before


def test_different_tenants_and_salts_share_no_hash():
    body = {"prompt": "word " * 100}
    hash_lists = [
        compute_prefix_hashes(body, b""),
        compute_prefix_hashes(body, b"tenant"),
        compute_prefix_hashes(body | {"cache_salt": "s"}, b""),
    ]
    assert set(Counter(prefix_hash for hashes in hash_lists for prefix_hash in hashes).values()) == {1}


def test_number_of_hashes_is_bounded():
    assert len(compute_prefix_hashes({"prompt": "x" * (8 << 20)}, b"")) < 200
    assert len(compute_prefix_hashes({"messages": [{}] * 100_000}, b"")) == routing.MAX_HASHES_PER_REQUEST


def test_new_prompts_go_round_robin_and_extensions_follow_them():
    policy = PrefixAffinityPolicy()
    prompts = [letter * 300 for letter in "xyz"]
    assignments = [route_prompt(policy, prompt) for prompt in prompts]
    assert sorted(assignments) == REPLICAS
    assert [route_prompt(policy, prompt + " and more") for prompt in reversed(prompts)] == assignments[::-1]


def test_one_prefix_stays_on_one_replica_until_it_is_overloaded():
    policy = PrefixAffinityPolicy()
    chosen = [policy.assign(make_context("shared " * 100 + str(index)), REPLICAS) for index in range(90)]
    assert len(set(chosen[: routing.OVERLOAD_MARGIN + 1])) == 1
    assert min(Counter(chosen)[name] for name in REPLICAS) >= 22


def test_retry_uses_another_replica_and_removed_replica_loses_its_hashes():
    policy = PrefixAffinityPolicy()
    retried = make_context("x" * 300)
    assert sorted(policy.assign(retried, REPLICAS) for _ in REPLICAS) == REPLICAS
    original = route_prompt(policy, "y" * 300)
    other = route_prompt(policy, "y" * 300, [name for name in REPLICAS if name != original])
    assert route_prompt(policy, "y" * 300) == other != original


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([(4, 0, 0.1), (4, 1, 0.2)], 1),
        ([(4, 0, 0.6), (4, 0, 0.6)], 1.6),
        ([(4, 0, 0.9), (4, 0, 0.9)], 2.4),
        ([(8, 8, 0.1), (8, 8, 0.1)], 4),
        ([(8, 80, 0.9)], 2),  # the second replica has not reported yet
    ],
)
def test_target_replicas_follow_queue_and_cache_usage(reports, expected):
    columns = zip(("running", "waiting", "usage"), zip(*reports, strict=True), strict=True)
    stats = {name: dict(enumerate(values)) for name, values in columns}
    context = SimpleNamespace(aggregated_metrics=stats, current_num_replicas=2, target_num_replicas=2)
    assert compute_target_replicas(context)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("nodes", "model", "max_replicas", "address", "expected"),
    [
        ([{"CPU": 8}], {}, 3, None, (2, 0)),
        ([{"CPU": 2}], {}, 3, None, (0.6666, 0)),
        ([{"CPU": 8, "GPU": 2}], {}, 2, None, (4, 1)),
        ([{"CPU": 8, "GPU": 2}], {"device": "cpu"}, 2, None, (4, 0)),
        ([{"CPU": 8, "GPU": 2}], {"cache_budget": 1 << 50}, 3, None, (2, 0.5)),
        ([{}, {"CPU": 16}, {"CPU": 32}], {}, 4, "head:6379", (8, 0)),
        ([{"CPU": 16}], {"threads": 4}, 9, "head:6379", (4, 0)),
        ([{"CPU": 16}], {"device": "cuda"}, 9, "head:6379", (1, 1)),
    ],
)
def test_replicas_divide_the_nodes(nodes, model, max_replicas, address, expected):
    options = ServerOptions(replicas=1, max_replicas=max_replicas, ray_address=address)
    assert tuple(compute_replica_resources(nodes, ModelOptions(**model), options).values()) == expected


@pytest.mark.parametrize(("node", "budget"), [({"CPU": 8, "GPU": 1}, None), ({"CPU": 8}, 1 << 50)])
def test_replicas_that_exceed_memory_are_rejected(node, budget):
    with pytest.raises(UserError, match="--cache-budget"):
        compute_replica_resources([node], ModelOptions(cache_budget=budget), ServerOptions(replicas=2))
