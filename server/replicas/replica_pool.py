"""The gateway's HTTP client for the replicas."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import aiohttp
from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers
from starlette.types import Scope
from yarl import URL

from server.replicas.routing import PrefixRouter, RoutingContext

REPLICA_TIMEOUT_SECONDS = 3  # for a connection attempt, and for a status request
CLEAR_CACHE_TIMEOUT_SECONDS = 60  # it deletes files
#: A host that crashes closes no connection, so idle connections are probed.
TCP_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
ANONYMOUS_TENANT = b""  # for the gateway's own requests, and for clients with no API key


class ReplicaPool:
    """`internal_api_keys` maps each tenant to the key that the replicas accept for it."""

    def __init__(self, handle: DeploymentHandle, router: PrefixRouter, internal_api_keys: Mapping[bytes, str]) -> None:
        self.failure: str | None = None
        self.stopped = asyncio.Event()
        self.router = router
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_create_keepalive_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=REPLICA_TIMEOUT_SECONDS),
        )
        self._handle = handle
        self._auth_headers = {tenant: {"Authorization": f"Bearer {key}"} for tenant, key in internal_api_keys.items()}

    def stop(self, reason: str) -> None:
        """Fail every request. `failure` keeps the first `reason`."""
        self.failure = self.failure or reason
        self.stopped.set()

    def has_untried_replica(self, context: RoutingContext) -> bool:
        return bool(self.router.replica_urls.keys() - context.tried_replicas)

    @asynccontextmanager
    async def forward_request(
        self, context: RoutingContext, scope: Scope, body: bytes, routing_timeout: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send the request of `scope` to the replica that the router chooses, and yield the response.

        Ray counts the request as in flight until the block exits, and waits for it before it removes the replica.
        Raises `TimeoutError` if no replica has accepted the request after `routing_timeout` seconds.
        """
        target = (scope["raw_path"] + b"?" + scope["query_string"]).decode("latin-1")
        tenant = scope.get("tenant", ANONYMOUS_TENANT)
        # The replica builds the URLs of redirects from the Host header.
        headers = {"Host": Headers(scope=scope).get("host", ""), **self._auth_headers[tenant]}
        try:
            async with asyncio.timeout(routing_timeout) as timeout, self._handle.choose_replica(context) as replica:
                timeout.reschedule(None)
                url = URL(replica.replica_metadata["url"] + target, encoded=True)
                async with self.session.request(
                    scope["method"], url, data=body, headers=headers, allow_redirects=False
                ) as response:
                    yield response
                # Exiting `choose_replica` waits for Ray, and the client's next request may arrive in that time.
                self.router.policy.release(context)
        finally:
            self.router.policy.release(context)

    async def query_replicas(self, path: str) -> dict[str, str]:
        """GET `path` from every replica, and return the bodies by replica id. Failures and timeouts are omitted."""
        bodies = {}

        async def query_replica(replica_id: str, url: str) -> None:
            with suppress(aiohttp.ClientError, TimeoutError):
                bodies[replica_id] = await self._fetch_text(url + path)

        await asyncio.gather(*(query_replica(replica_id, url) for replica_id, url in self.router.replica_urls.items()))
        return dict(sorted(bodies.items()))

    async def clear_caches(self, tenant: bytes) -> bool:
        """Send DELETE /cache to every replica as `tenant`. Returns whether there are replicas, and all succeeded."""

        async def clear_cache(url: str) -> bool:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with (
                    asyncio.timeout(CLEAR_CACHE_TIMEOUT_SECONDS),
                    self.session.delete(url + "/cache", headers=self._auth_headers[tenant]) as response,
                ):
                    return response.ok
            return False

        results = await asyncio.gather(*map(clear_cache, self.router.replica_urls.values()))
        return bool(results) and all(results)

    async def is_engine_stopped(self, replica_url: URL) -> bool:
        """A replica whose engine has stopped fails its health check, and then exits."""
        try:
            await self._fetch_text(replica_url / "health")
        except TimeoutError:
            return False
        except aiohttp.ClientError:
            return True
        return False

    async def _fetch_text(self, url: str | URL) -> str:
        async with asyncio.timeout(REPLICA_TIMEOUT_SECONDS):
            response = await self.session.get(url, headers=self._auth_headers[ANONYMOUS_TENANT], raise_for_status=True)
            return await response.text()


def _create_keepalive_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address_info[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in TCP_KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
