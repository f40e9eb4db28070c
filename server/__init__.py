"""The command line, the HTTP server, the Python API, and the engine that they share."""
