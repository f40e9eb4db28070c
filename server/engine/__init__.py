"""The engine: the scheduler, the step loop, and the messages that its process exchanges with the API server."""
