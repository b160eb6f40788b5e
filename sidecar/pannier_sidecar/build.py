"""Which build of Pannier this is."""

from importlib.metadata import version

from pannier_sidecar import rate_limiter


def describe_build() -> str:
    """The version, with the word "compiled" if mypyc has compiled the daemon."""
    # It is the smallest of the modules that are compiled.
    is_compiled = not rate_limiter.__file__.endswith(".py")
    return version("pannier") + (" compiled" if is_compiled else "")
