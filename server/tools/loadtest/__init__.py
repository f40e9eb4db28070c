"""A seeded load test of any OpenAI-compatible server: workload → runner → client, then summary → output."""
