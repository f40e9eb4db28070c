"""Benchmarks stateserve, through HTTP, against llama.cpp and OpenVINO, which run in their own processes."""
