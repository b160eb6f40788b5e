"""OpenTelemetry traces of the miss path. Only this module needs the `otel` extra.

A call's own span is made when the first span inside it is, so a hit makes none.
"""

import asyncio
import contextvars
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import grpc
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pannier_sidecar.cache import spans
from pannier_sidecar.cache.model import CacheError
from pannier_sidecar.config.settings import TracingSettings

# It also bounds how long a collector that is down can hold up a stop.
EXPORT_TIMEOUT = 1

_propagator = TraceContextTextMapPropagator()


@dataclass(slots=True)
class _TracedCall:
    method: str
    metadata: Mapping[str, str]
    began_ns: int
    span: trace.Span | None = None
    ended_ns: int | None = None


_call: ContextVar[_TracedCall | None] = ContextVar("call", default=None)


class OtelTracer(spans.Tracer):
    def __init__(self, settings: TracingSettings, member: str) -> None:
        self.is_on = True
        identity = {"name": "pannier", "version": version("pannier"), "instance.id": member}
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(settings.sample_ratio),
            Resource.create({f"service.{name}": value for name, value in identity.items()}),
            shutdown_on_exit=False,
        )
        self._provider.add_span_processor(BatchSpanProcessor(_open_exporter(settings)))
        self._tracer = self._provider.get_tracer("pannier")

    @contextmanager
    def call(self, method: str, metadata: Mapping[str, str]) -> Iterator[None]:
        """Stands around one handler, in a task of its own."""
        _call.set(call := _TracedCall(method, metadata, time.time_ns()))
        try:
            yield
        finally:
            call.ended_ns = time.time_ns()
            if call.span is not None:
                call.span.end(call.ended_ns)

    @contextmanager
    def span(self, name: str, namespace: str) -> Iterator[None]:
        with self._tracer.start_as_current_span(
            name,
            self._parent(),
            trace.SpanKind.CLIENT,
            {"pannier.namespace": namespace},
            # An exception's message may quote a key or a value.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as error:
                kind = error.code.name if isinstance(error, CacheError) else type(error).__name__
                span.set_attribute("error.type", kind)
                span.set_status(trace.StatusCode.ERROR)
                raise

    def redis_spans(
        self,
        on_reply: Callable[[spans.Result], None],
        namespace: str,
        traces: Iterable[contextvars.Context | None],
    ) -> Callable[[spans.Result], None]:
        def begin() -> trace.Span:
            attributes = {"pannier.namespace": namespace}
            return self._tracer.start_span(
                "redis", self._parent(), trace.SpanKind.CLIENT, attributes
            )

        by_call = {id(each.get(_call)): each for each in traces if each is not None}
        begun = [each.copy().run(begin) for each in by_call.values()]

        def end(result: spans.Result) -> None:
            for span in begun:
                span.end()
            on_reply(result)

        return end

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        _propagator.inject(headers, self._parent())
        return headers

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)

    def _parent(self) -> Context | None:
        """Returns the context for a new span, or None for the current one."""
        call = _call.get()
        if call is None or trace.get_current_span() is not trace.INVALID_SPAN:
            return None
        if call.span is None:
            call.span = self._tracer.start_span(
                call.method.removeprefix("/"),
                _propagator.extract(call.metadata),
                trace.SpanKind.SERVER,
                start_time=call.began_ns,
            )
            if call.ended_ns is not None:  # A refresh outlives the hit that began it.
                call.span.end(call.ended_ns)
        return trace.set_span_in_context(call.span)


def _open_exporter(settings: TracingSettings) -> OTLPSpanExporter:
    credentials = None
    if tls := settings.tls:
        files = tls.ca_file, tls.key_file, tls.cert_file
        credentials = grpc.ssl_channel_credentials(*map(_read, files))
    return OTLPSpanExporter(
        settings.target,
        insecure=credentials is None,
        credentials=credentials,
        headers={name.lower(): text.get_secret_value() for name, text in settings.headers.items()},
        timeout=EXPORT_TIMEOUT,
    )


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None
