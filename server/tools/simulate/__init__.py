"""`stateserve simulate`: runs a trace through the real scheduler and cache manager, on a virtual clock."""
