"""`stateserve profile`: measures a model on this machine, and fits the latency model that `simulate` uses."""
