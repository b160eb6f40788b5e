"""The settings and the memory limit of a sidecar under stress, as the Helm chart renders them."""

from dataclasses import dataclass

from pannier_sidecar.config.fields import parse_size
from tests.deploy.tools import APP_CHART, containers_of, render
from tests.long.vitals import MIB

# The default profile's L1 is made small, so that the cases fill it sooner.
L1_BY_PROFILE = {"default": {"max_bytes": "32MiB"}, "small": None}
# The chart allows this much for each byte of L1.
L1_FACTOR = 1.25
# A probe runs inside the same limit. It shares Python's code with the daemon, and this is the rest.
PROBE_MIB = 6


@dataclass(frozen=True)
class Profile:
    settings: dict
    limit_mib: float

    def allowed_mib(self, l1_bytes):
        """What a case may take, so that it would also fit with L1 full and a probe under way."""
        unused = max(parse_size(self.settings["l1"]["max_bytes"]) - l1_bytes, 0)
        return self.limit_mib - PROBE_MIB - L1_FACTOR * unused / MIB


def render_profile(name):
    values = {"profile": name, "settings": {"l1": L1_BY_PROFILE[name]}}
    manifests = render({"pannier": values}, chart=APP_CHART)
    settings = manifests.settings(manifests.one("ConfigMap")["metadata"]["name"])
    limit = containers_of(manifests.pod("cache"))["pannier"]["resources"]["limits"]["memory"]
    bounds = {group: settings[group] for group in ("l1", "limits") if group in settings}
    return Profile(bounds, parse_size(limit) / MIB)
