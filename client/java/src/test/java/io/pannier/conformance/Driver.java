package io.pannier.conformance;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.PropertyNamingStrategies;
import com.fasterxml.jackson.databind.node.ObjectNode;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanContext;
import io.opentelemetry.api.trace.TraceFlags;
import io.opentelemetry.api.trace.TraceState;
import io.pannier.Codec;
import io.pannier.Invalidation;
import io.pannier.Namespace;
import io.pannier.PannierClient;
import io.pannier.PannierException;
import io.pannier.WriteOptions;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;

/** The Java client's driver. tests/clients/every_language/__init__.py has the protocol. */
public final class Driver {
  private static final ObjectMapper JSON =
      new ObjectMapper().setPropertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE);
  private static final Map<Class<?>, String> ERRORS =
      Map.of(
          PannierException.InvalidRequest.class, "invalid_request",
          PannierException.LimitExceeded.class, "limit_exceeded",
          PannierException.DeadlineExceeded.class, "deadline_exceeded",
          PannierException.Unreachable.class, "unreachable",
          PannierException.Unavailable.class, "unavailable",
          PannierException.CodecFailure.class, "codec",
          CancellationException.class, "cancelled",
          InterruptedException.class, "cancelled",
          ExecutionException.class, "loader");

  private final PrintStream output = new PrintStream(System.out, true, UTF_8);
  private final Map<Integer, Thread> calls = new ConcurrentHashMap<>();
  private final Map<Integer, CompletableFuture<JsonNode>> loads = new ConcurrentHashMap<>();
  private volatile PannierClient client;
  private volatile Codec<byte[]> codec;

  public static void main(String[] args) throws IOException {
    var driver = new Driver();
    var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      driver.take(JSON.readTree(line));
    }
    if (driver.client != null) {
      driver.client.close();
    }
  }

  private void take(JsonNode message) {
    int id = message.get("id").asInt();
    switch (message.get("op").asText()) {
      case "loaded" -> loads.remove(id).complete(message);
      case "load_failed" ->
          loads.remove(id).completeExceptionally(new IOException("the source is down"));
      case "cancel" -> calls.get(id).interrupt();
      default -> {
        var thread = new Thread(() -> answer(id, message));
        thread.setDaemon(true);
        calls.put(id, thread);
        thread.start();
      }
    }
  }

  private void answer(int id, JsonNode request) {
    ObjectNode reply = JSON.createObjectNode().put("id", id);
    try (var unused = spanOf(request.path("traceparent").asText()).makeCurrent()) {
      switch (request.get("op").asText()) {
        case "connect" -> connect(request);
        case "stats" -> reply.setAll(JSON.<ObjectNode>valueToTree(client.stats()));
        default ->
            call(id, request, client.namespace(request.get("namespace").asText(), codec), reply);
      }
    } catch (Exception error) {
      reply.put("error", nameOf(error)).put("message", error.toString());
    }
    output.println(reply);
  }

  private void connect(JsonNode request) {
    if (client != null) {
      client.close();
    }
    codec = codecOf(request.get("shape").asText().getBytes(UTF_8));
    client =
        PannierClient.builder()
            .address(request.get("address").asText())
            .timeout(Duration.ofMillis(request.get("timeout_ms").asLong()))
            .connectWait(Duration.ofMillis(request.get("connect_wait_ms").asLong()))
            .build();
  }

  private void call(int id, JsonNode request, Namespace<byte[]> namespace, ObjectNode reply)
      throws Exception {
    String key = request.path("key").asText();
    List<String> keys = request.path("keys").valueStream().map(JsonNode::asText).toList();
    List<String> tags = request.path("tags").valueStream().map(JsonNode::asText).toList();
    long ttlMillis = request.path("ttl_ms").asLong();
    Duration ttl = ttlMillis == 0 ? null : Duration.ofMillis(ttlMillis);
    var options =
        new WriteOptions(tags, ttl)
            .withVersion(request.path("version").asLong())
            .withAsOf(Long.parseUnsignedLong(request.path("as_of").asText("0")))
            .withAuthoritative(request.path("authoritative").asBoolean())
            .withExactTtl(request.path("exact_ttl").asBoolean());
    byte[] value = request.path("value").binaryValue();
    switch (request.get("op").asText()) {
      case "get" -> reply.put("value", namespace.get(key).orElse(null));
      case "read" -> {
        var read = namespace.lookup(key);
        reply.put("value", read.value().orElse(null)).put("unsure", read.unsure());
        reply.put("as_of", Long.toUnsignedString(read.asOf()));
      }
      case "get_many" -> batch(reply, () -> namespace.getMany(keys));
      case "get_or_load" -> {
        var loaded =
            namespace.getOrLoad(key, options, unused -> load(id, null).get("value").binaryValue());
        reply.put("value", loaded.orElse(null));
      }
      case "get_or_load_many" ->
          batch(
              reply,
              () -> namespace.getOrLoadMany(keys, options, some -> valuesIn(load(id, some))));
      case "set" -> reply.put("applied", namespace.set(key, value, options).applied());
      case "set_many" -> {
        batch(reply, () -> namespace.setMany(valuesIn(request), options));
        reply.remove("values");
      }
      case "add" -> reply.put("added", namespace.add(key, value, options));
      case "increment" -> {
        long delta = request.get("delta").asLong();
        if (request.get("create").asBoolean()) {
          reply.put("count", namespace.increment(key, delta, ttl));
        } else {
          namespace
              .incrementIfPresent(key, delta)
              .ifPresentOrElse(count -> reply.put("count", count), () -> reply.putNull("count"));
        }
      }
      case "touch" -> reply.put("existed", namespace.touch(key, ttl));
      case "delete" -> reply.put("existed", namespace.delete(key));
      case "invalidate" -> {
        boolean waits = request.get("wait_for_fleet").asBoolean();
        Map<String, Long> versions = new LinkedHashMap<>();
        request
            .get("min_versions")
            .forEachEntry((name, version) -> versions.put(name, version.asLong()));
        namespace.invalidate(
            new Invalidation(keys, tags, request.get("all").asBoolean(), waits, versions));
      }
      case "prewarm" -> {
        var totals = namespace.prewarm(keys);
        reply.put("loaded", totals.loaded()).put("not_found", totals.notFound());
        reply.put("failed", totals.failures().size());
      }
      default -> throw new IllegalArgumentException("unknown op");
    }
  }

  private static void batch(ObjectNode reply, Callable<Map<String, ?>> call) throws Exception {
    ObjectNode failures = reply.putObject("failures");
    try {
      reply.putPOJO("values", call.call());
    } catch (PannierException.PartialResult partial) {
      reply.putPOJO("values", partial.found());
      partial.failures().forEach((key, error) -> failures.put(key, nameOf(error)));
    }
  }

  /** Takes null for the loader of one key. */
  private JsonNode load(int id, List<String> keys) throws InterruptedException, ExecutionException {
    var loaded = new CompletableFuture<JsonNode>();
    loads.put(id, loaded);
    ObjectNode message = JSON.createObjectNode().put("id", id).put("load", true);
    output.println(keys == null ? message : message.set("keys", JSON.valueToTree(keys)));
    return loaded.get();
  }

  private static Map<String, byte[]> valuesIn(JsonNode message) throws IOException {
    Map<String, byte[]> values = new LinkedHashMap<>();
    for (var entry : message.get("values").properties()) {
      values.put(entry.getKey(), entry.getValue().binaryValue());
    }
    return values;
  }

  private static Codec<byte[]> codecOf(byte[] shape) {
    return Codec.of(
        value -> ByteBuffer.allocate(shape.length + value.length).put(shape).put(value).array(),
        bytes -> {
          if (!Arrays.equals(shape, Arrays.copyOf(bytes, shape.length))) {
            throw new IOException("another shape");
          }
          return Arrays.copyOfRange(bytes, shape.length, bytes.length);
        });
  }

  private static Span spanOf(String traceparent) {
    if (traceparent.isEmpty()) {
      return Span.getInvalid();
    }
    String[] parts = traceparent.split("-", -1);
    var flags = TraceFlags.fromHex(parts[3], 0);
    return Span.wrap(SpanContext.create(parts[1], parts[2], flags, TraceState.getDefault()));
  }

  private static String nameOf(Exception error) {
    return ERRORS.getOrDefault(error.getClass(), "other");
  }
}
