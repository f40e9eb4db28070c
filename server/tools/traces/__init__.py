"""Request traces: the arrival times, lengths and shared prefixes that `loadtest` replays and `simulate` runs."""
