"""Where the miss path is traced. Nothing happens until the daemon installs a tracer."""

import contextvars
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Final, TypeVar

from mypy_extensions import mypyc_attr

Result = TypeVar("Result")
_NOTHING: Final = nullcontext()


@mypyc_attr(allow_interpreted_subclasses=True)
class Tracer:
    is_on = False

    def span(self, name: str, namespace: str) -> AbstractContextManager[object]:
        """A child of the current context's span. It holds no key or value."""
        return _NOTHING

    def redis_spans(
        self,
        on_reply: Callable[[Result], None],
        namespace: str,
        traces: Iterable[contextvars.Context | None],
    ) -> Callable[[Result], None]:
        """Begins a span in each of the calls' traces. Returns an `on_reply` that ends them."""
        return on_reply

    def headers(self) -> dict[str, str]:
        """What carries the current context's trace to an origin."""
        return {}


tracer = Tracer()
