"""`stateserve plan`: what sequences cost, and how many fit, from a config alone."""
