"""`stateserve compare`: serves one model under each cache strategy in turn, measures it and writes a report."""
