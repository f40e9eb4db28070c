"""The engine process, `python -m server.engine.process FD`, which exchanges messages on that socket."""

import gc
import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from cache.block_pool import BlockPool, summarize_page_states
from cache.common.errors import UserError
from llama.loader import load_model
from llama.system_resources import release_library_pages
from server.engine import messages
from server.engine.core import Engine
from server.log_config import PACKAGE_LOGGERS

#: Tokens are sent in batches at this interval, because each message wakes the API server and its clients, which takes
#: a core from the model on a small machine. First tokens and finished requests are sent at once.
OUTPUT_INTERVAL_SECONDS = 0.025


class Channel:
    """A blocking connection to the API server."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._decoder = messages.MessageDecoder(messages.ToEngine)
        self._received: deque[messages.ToEngine] = deque()
        self._send_lock = threading.Lock()  # the tiers' threads send log records

    def send(self, message: messages.FromEngine) -> None:
        with self._send_lock:
            self._connection.sendall(messages.encode_message(message))

    @property
    def has_pending_message(self) -> bool:
        return bool(self._received or self._poll.poll(0))

    def receive(self, timeout: float | None = None) -> messages.ToEngine | None:
        """Return the next message, or None after `timeout` seconds. Raises `ConnectionError` if the peer has closed."""
        while not self._received and self._poll.poll(timeout and timeout * 1000):
            data = self._connection.recv(1 << 16)
            if not data:
                raise ConnectionError
            self._received.extend(self._decoder.decode(data))
        return self._received.popleft() if self._received else None


class _ForwardingHandler(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        self._channel.send(messages.LogRecord(logger_name=record.name, level=record.levelno, message=message))


def serve_requests(channel: Channel, engine: Engine) -> None:
    last_output_time = 0.0
    tier_requests: deque[list[Future[bool]]] = deque()  # each is answered when all its results are done
    while True:
        while not (engine.has_work or channel.has_pending_message) and engine.prefault_pages():
            pass
        timeout = messages.HEARTBEAT_SECONDS
        if engine.has_work:
            timeout = 0
        elif tier_requests:
            timeout = OUTPUT_INTERVAL_SECONDS
        while message := channel.receive(timeout):
            timeout = 0
            _handle_message(channel, engine, message, tier_requests)
        if engine.has_work:
            engine.step()
        is_answer_due = bool(tier_requests) and all(result.done() for result in tier_requests[0])
        is_urgent = engine.should_flush_outputs or is_answer_due or not engine.has_work
        now = time.monotonic()
        if is_urgent or now - last_output_time >= OUTPUT_INTERVAL_SECONDS:
            channel.send(messages.EngineOutputs(outputs=engine.pop_outputs(), stats=engine.get_stats()))
            last_output_time = now
        if is_answer_due:  # after the statistics, so that the next scrape shows the effect
            channel.send(messages.TierResult(all(result.result() for result in tier_requests.popleft())))


def _handle_message(
    channel: Channel, engine: Engine, message: messages.ToEngine, tier_requests: deque[list[Future[bool]]]
) -> None:
    match message:
        case messages.Submit():
            is_accepted = engine.submit(*message.group.build_requests(), max_queue=message.max_queue)
            if message.max_queue is not None:
                channel.send(messages.SubmitResult(is_accepted))
        case messages.Abort():
            engine.abort(message.id)
        case messages.ClearCache():
            tier_requests.append(engine.cache_manager.clear_tenant(message.tenant))
        case messages.FlushTiers():
            engine.flush_tiers()
            tier_requests.append([])
        case messages.PageMapRequest():
            channel.send(_build_page_map(engine.cache_manager.pool, message.max_cells))


def _build_page_map(pool: BlockPool, max_cells: int) -> messages.PageMap:
    pages_per_cell, cells = summarize_page_states(np.array(pool.page_states, np.uint8), max_cells)
    return messages.PageMap(num_pages=pool.num_pages, pages_per_cell=pages_per_cell, cells=cells.tobytes())


def _start_engine(channel: Channel) -> Engine:
    start = channel.receive()
    assert isinstance(start, messages.Start)
    model = load_model(Path(start.checkpoint_directory), start.options)
    tokenizer_info = channel.receive()
    assert isinstance(tokenizer_info, messages.TokenizerInfo)
    engine = Engine(
        model, tokenizer_info, enable_prefix_caching=start.options.prefix_cache, enable_drafts=start.options.drafts
    )
    channel.send(messages.Ready(info=engine.info, pickled_cache_config=pickle.dumps(model.cache_config)))
    channel.send(messages.EngineOutputs(outputs=[], stats=engine.get_stats()))
    return engine


def _exit_on_hangup(connection: socket.socket) -> None:
    """Exit when the API server does, even in the middle of a load or a long step."""
    hangup = select.poll()
    hangup.register(connection, select.POLLHUP)
    hangup.poll()
    os._exit(0)


def main() -> None:
    # A signal to the whole process group is for the API server, which drains its requests and then closes the socket.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    threading.Thread(target=_exit_on_hangup, args=(connection,), daemon=True).start()
    channel = Channel(connection)
    for name in PACKAGE_LOGGERS:
        logging.getLogger(name).addHandler(_ForwardingHandler(channel))
        logging.getLogger(name).setLevel(logging.INFO)
    try:
        engine = _start_engine(channel)
        gc.freeze()  # otherwise each full collection visits every object that torch imported, which delays a step
        release_library_pages()
        serve_requests(channel, engine)
    except UserError as error:
        channel.send(messages.Failed(str(error)))
        sys.exit(1)
    except ConnectionError:
        pass


if __name__ == "__main__":
    main()
