"""Runs `stateserve` until its standard input closes, so that it exits with its parent even if that is killed."""

import os
import threading

from server.cli import main


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)  # the engine process exits when this one does


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    main()
