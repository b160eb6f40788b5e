package io.pannier;

import io.grpc.CallOptions;
import io.grpc.ClientStreamTracer;
import io.grpc.Metadata;
import java.lang.reflect.Method;
import java.util.Optional;

/**
 * Passes a caller's OpenTelemetry span to the sidecar, if the application has OpenTelemetry.
 *
 * <p>The API is called by reflection, since it may be in either of two packages. An application
 * under the Java agent often has no copy of its own, and the agent's is renamed.
 */
final class Tracing {
  private static final String API = "io.opentelemetry.api.trace.";
  private static final Metadata.Key<String> TRACEPARENT =
      Metadata.Key.of("traceparent", Metadata.ASCII_STRING_MARSHALLER);

  /** Null if there is no OpenTelemetry. */
  private static final Tracing FOUND =
      find("io.opentelemetry.javaagent.shaded." + API).or(() -> find(API)).orElse(null);

  private final Method current;
  private final Method getSpanContext;
  private final Method isValid;
  private final Method getTraceId;
  private final Method getSpanId;
  private final Method isSampled;

  private Tracing(String api) throws ReflectiveOperationException {
    Class<?> span = Class.forName(api + "Span");
    current = span.getMethod("current");
    getSpanContext = span.getMethod("getSpanContext");
    Class<?> context = getSpanContext.getReturnType();
    isValid = context.getMethod("isValid");
    getTraceId = context.getMethod("getTraceId");
    getSpanId = context.getMethod("getSpanId");
    isSampled = context.getMethod("isSampled");
  }

  /** Returns this thread's span as a W3C traceparent, or "" if it has none. */
  static String traceparent() {
    try {
      return FOUND == null ? "" : FOUND.spellCurrent();
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException("OpenTelemetry did not give the current span", error);
    }
  }

  /**
   * Returns options for a call that sends this traceparent and no other. They act after every
   * interceptor, since the agent's would give a stream one trace for all of its reads.
   */
  static CallOptions sending(String traceparent) {
    if (FOUND == null) {
      return CallOptions.DEFAULT;
    }
    return CallOptions.DEFAULT.withStreamTracerFactory(
        new ClientStreamTracer.Factory() {
          @Override
          public ClientStreamTracer newClientStreamTracer(
              ClientStreamTracer.StreamInfo info, Metadata headers) {
            headers.discardAll(TRACEPARENT);
            if (!traceparent.isEmpty()) {
              headers.put(TRACEPARENT, traceparent);
            }
            return new ClientStreamTracer() {};
          }
        });
  }

  private String spellCurrent() throws ReflectiveOperationException {
    Object span = getSpanContext.invoke(current.invoke(null));
    if (!(boolean) isValid.invoke(span)) {
      return "";
    }
    String flags = (boolean) isSampled.invoke(span) ? "01" : "00";
    return "00-" + getTraceId.invoke(span) + "-" + getSpanId.invoke(span) + "-" + flags;
  }

  private static Optional<Tracing> find(String api) {
    try {
      return Optional.of(new Tracing(api));
    } catch (ReflectiveOperationException absent) {
      return Optional.empty();
    }
  }
}
