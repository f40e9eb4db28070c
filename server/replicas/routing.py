"""Prefix-aware routing: a request goes to the replica with the longest matching prefix, unless that is overloaded.

Replicas that share a disk cache can all load a prefix once its request has finished, so among them load counts more.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice, takewhile
from typing import Any, ClassVar

import msgspec
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

MIN_CHUNK_BYTES = 64  # about one block of tokens
CHUNK_GROWTH_DIVISOR = 16  # a later chunk is 1/16 of the bytes before it, so that a long prompt has few hashes
MAX_HASHES_PER_REQUEST = 1024
MAX_HASHES_PER_REPLICA = 100_000
# A replica is overloaded if its load exceeds the minimum load × OVERLOAD_RATIO + OVERLOAD_MARGIN.
OVERLOAD_RATIO = 1.25
OVERLOAD_MARGIN = 4
DISK_LOAD_COST = 1.5  # loading a prefix from a shared disk cache counts as this many more requests


def compute_prefix_hashes(body: Any, tenant: bytes) -> list[bytes]:
    """Hash prefixes of increasing length of the prompt in `body`.

    Requests that can share cached blocks have the same leading hashes.
    """
    if not isinstance(body, dict):
        return []
    # The fields of the chat and Messages routes, of the Responses route, and of the completion routes.
    prompt = body.get("messages") or body.get("input") or [body.get("prompt")]
    prompt_parts = prompt if isinstance(prompt, list) else [prompt]
    preamble = [body.get("cache_salt"), body.get("tools"), body.get("instructions")]
    hasher = blake2b(tenant + msgspec.json.encode(preamble), digest_size=8)
    prefix_hashes = []
    for chunk in islice(_iter_chunks(prompt_parts), MAX_HASHES_PER_REQUEST):
        hasher.update(chunk)
        prefix_hashes.append(hasher.digest())
    return prefix_hashes


def _iter_chunks(prompt_parts: list[Any]) -> Iterator[bytes]:
    for part in prompt_parts:
        encoded = msgspec.json.encode(_strip_cache_control(part), order="sorted")
        offset = 0
        while chunk := encoded[offset : offset + max(MIN_CHUNK_BYTES, offset // CHUNK_GROWTH_DIVISOR)]:
            yield chunk
            offset += len(chunk)


def _strip_cache_control(message: Any) -> Any:
    """Clients move this marker to the latest message in each turn."""
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        return message
    parts = [part | {"cache_control": None} if isinstance(part, dict) else part for part in message["content"]]
    return message | {"content": parts}


class _PrefixSet:
    """The prefix hashes of recent requests."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[bytes, None] = OrderedDict()

    def add(self, prefix_hashes: list[bytes]) -> None:
        for prefix_hash in reversed(prefix_hashes):  # so that the longest prefixes are evicted first
            self._hashes[prefix_hash] = None
            self._hashes.move_to_end(prefix_hash)
        while len(self._hashes) > MAX_HASHES_PER_REPLICA:
            self._hashes.popitem(last=False)

    def count_matches(self, prefix_hashes: list[bytes]) -> int:
        return len(list(takewhile(self._hashes.__contains__, prefix_hashes)))


@dataclass(kw_only=True)
class RoutingContext:
    """The routing state of one request."""

    prefix_hashes: list[bytes]
    tried_replicas: set[str] = field(default_factory=set)
    assigned_replica: str | None = None  # the replica whose load includes this request
    disk_cache: str | None = None  # of the replica that was chosen last


class PrefixAffinityPolicy:
    """Tracks each replica's load, in requests, the prefixes that it has received, and those in each disk cache."""

    def __init__(self) -> None:
        self._loads: Counter[str] = Counter()
        # The replica that received a prompt least recently is first, so ties are broken round-robin.
        self._hashes_by_replica: dict[str, _PrefixSet] = {}
        self._hashes_by_disk_cache: defaultdict[str, _PrefixSet] = defaultdict(_PrefixSet)

    def assign(
        self, context: RoutingContext, replica_ids: list[str], disk_caches: Mapping[str, str | None] | None = None
    ) -> str:
        """Choose one of `replica_ids`, an untried one if possible, and add the request to its load.

        `disk_caches` has an id for each replica's disk cache, which is equal for replicas that share one.
        """
        disk_caches = disk_caches or {}
        self.release(context)
        self._update_replicas(replica_ids)
        untried = [replica_id for replica_id in self._hashes_by_replica if replica_id not in context.tried_replicas]
        candidates = untried or list(self._hashes_by_replica)
        max_load = min(self._loads[replica_id] for replica_id in candidates) * OVERLOAD_RATIO + OVERLOAD_MARGIN

        def score_replica(replica_id: str) -> tuple[bool, int, float]:
            load = self._loads[replica_id]
            num_matches = self._hashes_by_replica[replica_id].count_matches(context.prefix_hashes)
            if disk_cache := disk_caches.get(replica_id):
                num_disk_matches = self._hashes_by_disk_cache[disk_cache].count_matches(context.prefix_hashes)
                if num_disk_matches > num_matches:
                    return load <= max_load, num_disk_matches, -load - DISK_LOAD_COST
            return load <= max_load, num_matches, -load

        chosen = max(candidates, key=score_replica)
        context.assigned_replica = chosen
        context.disk_cache = disk_caches.get(chosen)
        context.tried_replicas.add(chosen)
        self._loads[chosen] += 1
        if context.prefix_hashes:
            self._record_hashes(chosen, context.prefix_hashes)
        return chosen

    def record_completion(self, context: RoutingContext) -> None:
        """Call this when a replica has answered the request, and so writes its state to its disk cache."""
        if context.disk_cache:
            self._hashes_by_disk_cache[context.disk_cache].add(context.prefix_hashes)

    def release(self, context: RoutingContext) -> None:
        """Remove the request from its replica's load. A repeated call has no effect."""
        if context.assigned_replica:
            self._loads -= Counter([context.assigned_replica])
            context.assigned_replica = None

    def _update_replicas(self, replica_ids: list[str]) -> None:
        retained = {key: hashes for key, hashes in self._hashes_by_replica.items() if key in replica_ids}
        self._hashes_by_replica = {key: _PrefixSet() for key in replica_ids if key not in retained} | retained

    def _record_hashes(self, replica_id: str, prefix_hashes: list[bytes]) -> None:
        hashes = self._hashes_by_replica.pop(replica_id)
        self._hashes_by_replica[replica_id] = hashes  # now last in the order
        hashes.add(prefix_hashes)


class PrefixRouter(RequestRouter):
    """Ray constructs this in the gateway's process, and keeps its set of replicas up to date."""

    instance: ClassVar["PrefixRouter"]
    queue_len_response_deadline_s = 1.0  # with Ray's default of 0.1, a busy host would break prefix affinity

    def initialize_state(self, **settings: Any) -> None:
        self.policy = PrefixAffinityPolicy()
        PrefixRouter.instance = self

    @property
    def replica_urls(self) -> dict[str, str]:
        return {key.unique_id: replica.replica_metadata["url"] for key, replica in self.curr_replicas.items()}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray calls this again if the chosen replica does not respond."""
        assert pending_request
        pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        disk_caches = {key: replica.replica_metadata.get("disk_cache") for key, replica in replicas.items()}
        chosen = self.policy.assign(pending_request.args[0], list(replicas), disk_caches)
        return [[replicas[chosen]]]
