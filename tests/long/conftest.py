from tests.topologies.conftest import deploy

__all__ = ["deploy"]
