"""`stateserve study`: small experiments on the server's own kernels, one module for each topic."""
