"""On PYTHONPATH, this blocks and logs each Python process's attempts to reach a non-loopback host."""

import os
import sys

LOOPBACK_HOSTS = {None, "localhost", "127.0.0.1", "::1"}
LOG_PATH = os.environ["BLOCKED_CONNECTIONS_LOG"]


def check_audit_event(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK_HOSTS:
        with open(LOG_PATH, "a") as log:
            print(event, host, sys.argv, file=log)
        raise OSError(f"{host} is not loopback")


sys.addaudithook(check_audit_event)
