"""The API server's side of the engine process. It starts the process, exchanges messages, and detects its failure."""

import asyncio
import logging
import pickle
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from cache.common.errors import UserError
from llama.cache_config import CacheConfig
from llama.options import ModelOptions
from server.engine import messages
from server.engine.messages import EngineInfo, EngineStats, FinishInfo, PageMap, RequestOutput

IDLE_STALL_TIMEOUT_SECONDS = 10  # for an engine that uses no CPU time, and so can't be in a long step
CLEAR_TIMEOUT_SECONDS = 50
SUBMIT_TIMEOUT_SECONDS = 1  # for the engine to decide whether a group beyond the queue limit can start at once

OutputCallback = Callable[[RequestOutput], None]


def _spawn_engine(descriptor: int) -> psutil.Popen:
    # -P keeps modules in the user's working directory from shadowing ours.
    command = [sys.executable, "-P", "-m", "server.engine.process", str(descriptor)]
    # The child inherits the signal mask, so Ctrl-C can't interrupt its imports.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return psutil.Popen(command, pass_fds=[descriptor], stdin=subprocess.DEVNULL)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class EngineClient(asyncio.Protocol):
    """The constructor starts the process, which imports torch while the caller continues.

    Call `load`, then `connect`. After that, `info`, `cache_config` and `stats` are set.
    """

    info: EngineInfo
    cache_config: CacheConfig  # as the engine resolved it
    stats: EngineStats  # from the latest `EngineOutputs`

    def __init__(self) -> None:
        self._socket, engine_socket = socket.socketpair()
        with engine_socket:
            self.process = _spawn_engine(engine_socket.fileno())
        self.failure: str | None = None
        self.stopped = asyncio.Event()
        self._decoder = messages.MessageDecoder(messages.FromEngine)
        self._callbacks: dict[int, OutputCallback] = {}  # by request id
        self._pending_page_maps: deque[asyncio.Future[PageMap | None]] = deque()
        self._pending_submits: deque[tuple[range, asyncio.Future[bool]]] = deque()  # with each group's request ids
        self._pending_tier_results: deque[asyncio.Future[bool]] = deque()
        self._started = asyncio.Event()
        self._has_progressed = True

    def load(self, options: ModelOptions, checkpoint_directory: Path) -> None:
        """Make the engine start loading the model."""
        start = messages.Start(options=options, checkpoint_directory=str(checkpoint_directory))
        with suppress(ConnectionError):  # `connect` raises the error
            self._socket.sendall(messages.encode_message(start))

    async def connect(self, tokenizer_info: messages.TokenizerInfo, stall_timeout: int) -> None:
        """Wait until the engine accepts requests. Raises `UserError` if it fails to load."""
        loop = asyncio.get_running_loop()
        # If the engine has already failed, a write through the transport would close it before the reason is read.
        with self._socket.dup() as writer, suppress(ConnectionError):
            writer.setblocking(False)
            self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
            await loop.sock_sendall(writer, messages.encode_message(tokenizer_info))
        await self._started.wait()
        if self.failure:
            raise UserError(self.failure)
        self._watchdog = asyncio.create_task(self._watch_progress(stall_timeout))

    async def submit(self, group: messages.RequestGroup, callback: OutputCallback, max_queue: int) -> bool:
        """Return False if the queue is full. Otherwise `callback` always gets a `FinishInfo` for each id."""
        self._callbacks.update(dict.fromkeys(group.ids, callback))
        if self.failure:
            self.stop(self.failure)
            return True
        if len(self._callbacks) - self.stats.num_running <= max_queue:  # even if every request in transit must wait
            self._send(messages.Submit(group=group))
            return True
        result = asyncio.get_running_loop().create_future()
        self._pending_submits.append((group.ids, result))
        self._send(messages.Submit(group=group, max_queue=max_queue))
        await asyncio.wait([result], timeout=SUBMIT_TIMEOUT_SECONDS)
        if result.done():
            return result.result()
        # The engine is in a long step, so the group would have had to wait. It reads these before it schedules again.
        for request_id in group.ids:
            self._callbacks[request_id] = lambda output: None
            self.abort(request_id)
        return False

    def abort(self, request_id: int) -> None:
        if request_id in self._callbacks:
            self._send(messages.Abort(request_id))

    async def get_page_map(self, max_cells: int) -> PageMap | None:
        """Return None if the engine has stopped."""
        if self.failure:
            return None
        result = asyncio.get_running_loop().create_future()
        self._pending_page_maps.append(result)
        self._send(messages.PageMapRequest(max_cells))
        return await asyncio.shield(result)

    async def clear_cache(self, tenant: bytes) -> bool:
        """Drop the reusable state of `tenant`. Returns False if the engine has stopped, or a tier has failed to."""
        return await self._request_tier_result(messages.ClearCache(tenant), CLEAR_TIMEOUT_SECONDS)

    async def flush_tiers(self) -> None:
        """Wait, for a few seconds at most, until the tiers have the state of every finished request."""
        if self._started.is_set():
            await self._request_tier_result(messages.FlushTiers(), messages.FLUSH_TIMEOUT_SECONDS)

    def stop(self, reason: str) -> None:
        """Kill the process, and fail every request. `failure` keeps the first `reason`."""
        self.failure = self.failure or reason
        if self.process.poll() is None:
            self.process.kill()
        while self._callbacks:
            request_id, callback = self._callbacks.popitem()
            callback(RequestOutput(id=request_id, finish=FinishInfo(reason="error", error=self.failure)))
        while self._pending_submits:
            _, result = self._pending_submits.pop()
            result.set_result(True)
        while self._pending_page_maps:
            self._pending_page_maps.pop().set_result(None)
        while self._pending_tier_results:
            self._pending_tier_results.pop().set_result(False)
        self._started.set()
        self.stopped.set()

    def data_received(self, data: bytes) -> None:
        if self.failure:
            return
        for message in self._decoder.decode(data):
            match message:
                case messages.EngineOutputs():
                    self._on_outputs(message.outputs, message.stats)
                case messages.SubmitResult():
                    self._on_submit_result(message.is_accepted)
                case messages.TierResult():
                    self._pending_tier_results.popleft().set_result(message.is_successful)
                case PageMap():
                    self._pending_page_maps.popleft().set_result(message)
                case messages.LogRecord():
                    logging.getLogger(message.logger_name).log(message.level, "%s", message.message)
                case messages.Ready():
                    self.info = message.info
                    self.cache_config = pickle.loads(message.pickled_cache_config)
                case messages.Failed():
                    self.stop(message.message)

    def connection_lost(self, error: Exception | None) -> None:
        if self.failure:
            return
        with suppress(psutil.TimeoutExpired):
            self.process.wait(1)
        cause = "was killed, perhaps for lack of memory" if self.process.returncode == -signal.SIGKILL else "died"
        self.stop(f"the engine's process {cause}")

    def _send(self, message: messages.ToEngine) -> None:
        if not self._transport.is_closing():
            self._transport.write(messages.encode_message(message))

    async def _request_tier_result(self, message: messages.ToEngine, timeout_seconds: float) -> bool:
        if self.failure:
            return False
        result: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._pending_tier_results.append(result)
        self._send(message)
        await asyncio.wait([result], timeout=timeout_seconds)
        return result.done() and result.result()

    def _on_submit_result(self, is_accepted: bool) -> None:
        request_ids, result = self._pending_submits.popleft()
        if not is_accepted:
            for request_id in request_ids:
                del self._callbacks[request_id]
        result.set_result(is_accepted)

    def _on_outputs(self, outputs: list[RequestOutput], stats: EngineStats) -> None:
        lengths = stats.cache_usage.sequence_lengths
        if outputs or not self._callbacks or lengths != self.stats.cache_usage.sequence_lengths:
            self._has_progressed = True
        self.stats = stats
        self._started.set()
        for output in outputs:
            callback = self._callbacks.pop(output.id) if output.finish else self._callbacks[output.id]
            callback(output)

    async def _watch_progress(self, stall_timeout: int) -> None:
        """Count ticks rather than read the clock, so that a suspension of this process is not taken for a stall."""
        stalled_seconds = 0
        idle_seconds = 0
        cpu_times = None
        while stalled_seconds < stall_timeout and idle_seconds < IDLE_STALL_TIMEOUT_SECONDS:
            await asyncio.sleep(messages.HEARTBEAT_SECONDS)
            if self.failure:
                return
            if self._has_progressed:
                self._has_progressed = False
                stalled_seconds = 0
                idle_seconds = 0
                continue
            previous_cpu_times = cpu_times
            cpu_times = self.process.cpu_times()
            stalled_seconds += 1
            idle_seconds = idle_seconds + 1 if cpu_times == previous_cpu_times else 0
        self.stop(f"the engine made no progress for {stalled_seconds} seconds")
