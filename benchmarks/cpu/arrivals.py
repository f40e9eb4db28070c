"""Simulates request arrivals on a virtual clock, for the runners that are called one step at a time."""

from bisect import bisect_right
from collections.abc import Callable

#: Takes the indices of the clients that have just arrived. Returns the step's seconds and the clients that finished.
StepFunction = Callable[[range], tuple[float, list[int]]]


def simulate_arrivals(arrival_times: list[float], run_step: StepFunction) -> list[float]:
    """Return each client's end time. `arrival_times` is ascending, and the clock skips idle periods."""
    end_times: dict[int, float] = {}
    now = 0.0
    num_arrived = 0
    while len(end_times) < len(arrival_times):
        if num_arrived == len(end_times):
            now = max(now, arrival_times[num_arrived])
        new_clients = range(num_arrived, bisect_right(arrival_times, now))
        num_arrived = new_clients.stop
        seconds, finished_clients = run_step(new_clients)
        now += seconds
        end_times |= dict.fromkeys(finished_clients, now)
    return [end_times[client] for client in range(len(arrival_times))]


def make_batching_step(
    prompt_positions: range, output_length: int, run_batch: Callable[[dict[int, range]], float]
) -> StepFunction:
    """Return a step of continuous batching, which prefills each new prompt whole and decodes one token for the rest.

    `run_batch` takes the positions to compute for each client, and returns the seconds that they took.
    """
    stop_position = prompt_positions.stop + output_length - 1  # the last output token is never computed
    next_positions: dict[int, range] = {}

    def run_step(new_clients: range) -> tuple[float, list[int]]:
        nonlocal next_positions
        batch = next_positions | dict.fromkeys(new_clients, prompt_positions)
        next_positions = {
            client: range(positions.stop, positions.stop + 1)
            for client, positions in batch.items()
            if positions.stop < stop_position
        }
        return run_batch(batch), [client for client in batch if client not in next_positions]

    return run_step
