"""The stress cases. Each returns how its calls ended, and asserts that this was right."""

from tests.long.stress.cases import clients, fleet, neighbours, origins, starved
from tests.long.stress.stage import CASES

__all__ = ["CASES", "clients", "fleet", "neighbours", "origins", "starved"]
