"""The HTTP API: routes, authentication and streaming, on top of `server.processing`."""
