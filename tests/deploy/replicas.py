"""Inspects a server that has replicas."""

import re
from collections import defaultdict
from contextlib import suppress

import psutil

from tests.utils.server import Scrape

LONG_GENERATION = {"max_tokens": 30_000, "ignore_eos": True}


def scrape_replicas(server):
    """Return a `Scrape` for each replica id. Every engine sample must have the label; the identities must hold."""
    lines_by_replica = defaultdict(list)
    for line in server.client.get("/metrics").raise_for_status().text.splitlines():
        if not line.startswith(("#", "stateserve_http_requests")):
            label = re.search(r'replica="(\w+)",?', line)
            lines_by_replica[label[1]].append(line.replace(label[0], ""))
    scrapes = {replica_id: Scrape("\n".join(lines)) for replica_id, lines in lines_by_replica.items()}
    for scrape in scrapes.values():
        scrape.check_identities()
    return scrapes


def sum_over_replicas(server, name):
    return sum(scrape[name] for scrape in scrape_replicas(server).values())


def list_process_tree(process):
    """Return the descendants of `process`."""
    return psutil.Process(process.pid).children(recursive=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def list_engine_processes(process):
    engines = []
    for child in list_process_tree(process):
        with suppress(psutil.NoSuchProcess):
            if "server.engine.process" in child.cmdline():
                engines.append(child)
    return engines
