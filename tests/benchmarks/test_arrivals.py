from benchmarks.cpu.arrivals import make_batching_step, simulate_arrivals


def test_new_client_joins_next_step_and_idle_time_is_skipped():
    batches = []

    def run_batch(batch):
        """Each token takes one second."""
        batches.append(batch)
        return sum(map(len, batch.values()))

    end_times = simulate_arrivals([0, 4.5, 100], make_batching_step(range(10, 14), 3, run_batch))

    assert batches[:3] == [{0: range(10, 14)}, {0: range(14, 15)}, {0: range(15, 16), 1: range(10, 14)}]
    assert end_times == [10, 12, 106]
