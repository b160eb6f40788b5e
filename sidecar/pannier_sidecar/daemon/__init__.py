"""Wires the parts together, starts them, reloads them, and stops them in order."""

from pannier_sidecar.daemon.lifecycle import Daemon, serve

__all__ = ["Daemon", "serve"]
