"""The bodies of blocks, written once against `Ops`."""
