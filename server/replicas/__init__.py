"""Several engines behind one address, on Ray Serve. `gateway` describes the path of a request."""
