"""Routing among replicas that share a disk cache."""

from server.replicas.routing import PrefixAffinityPolicy, RoutingContext, compute_prefix_hashes

DISK_CACHES = {"a": "first host", "b": "first host", "c": "second host"}
DOCUMENT = "All work and no play. " * 40


def route_request(policy, replica_ids=tuple(DISK_CACHES), body=None):
    context = RoutingContext(prefix_hashes=compute_prefix_hashes(body or {"prompt": DOCUMENT}, b""))
    policy.assign(context, list(replica_ids), DISK_CACHES)
    return context


def finish_request(policy, context):
    policy.record_completion(context)
    policy.release(context)


def test_finished_prefix_spreads_only_to_replicas_that_share_the_disk():
    policy = PrefixAffinityPolicy()
    finish_request(policy, route_request(policy, ["a"]))
    assert [route_request(policy).assigned_replica for _ in range(6)] == ["a", "a", "b", "b", "a", "b"]


def test_unfinished_prefix_stays_on_its_replica():
    policy = PrefixAffinityPolicy()
    route_request(policy, ["a"])
    assert [route_request(policy).assigned_replica for _ in range(3)] == ["a"] * 3


def test_prefix_of_a_dead_replica_goes_to_one_that_shares_its_disk():
    policy = PrefixAffinityPolicy()
    finish_request(policy, route_request(policy, ["a"]))
    assert route_request(policy, ["c", "b"]).assigned_replica == "b"


def test_moved_cache_control_marker_keeps_the_prefix():
    part = {"type": "text", "text": DOCUMENT}
    first_turn = [{"role": "user", "content": [part | {"cache_control": {"type": "ephemeral"}}]}]
    second_turn = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "Yes."}]
    for field in ("messages", "input"):
        first_hashes = compute_prefix_hashes({field: first_turn}, b"")
        assert len(first_hashes) > 10
        assert compute_prefix_hashes({field: second_turn}, b"")[: len(first_hashes)] == first_hashes
