"""Generates traces in Mooncake's format."""

import itertools
import json
import random


def write_chat_trace(path, num_requests, interval_ms, seed=0):
    """Write chats of several turns after one shared block, and return the rows."""
    rng = random.Random(seed)
    new_ids = itertools.count(1)
    histories = [[0]]
    rows = []
    for index in range(num_requests):
        history = rng.choice([each for each in histories[:1] + histories[-6:] if len(each) < 12])
        hash_ids = history + [next(new_ids) for _ in range(rng.randint(2, 4))]
        histories.append(hash_ids[:-1])  # the last block is partial
        rows.append(
            {
                "timestamp": index * interval_ms,
                "input_length": 512 * len(hash_ids) - rng.randrange(1, 400),
                "output_length": rng.randint(1, 1200),
                "hash_ids": hash_ids,
            }
        )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows
