package io.pannier.conformance;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import io.pannier.Invalidation;
import io.pannier.Namespace;
import io.pannier.PannierClient;
import io.pannier.PannierException;
import io.pannier.WriteOptions;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutionException;

/** The Java client's driver. tests/clients/every_language/__init__.py has the protocol. */
public final class Driver {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final Map<Class<?>, String> ERRORS =
      Map.of(
          PannierException.InvalidRequest.class, "invalid_request",
          PannierException.LimitExceeded.class, "limit_exceeded",
          PannierException.DeadlineExceeded.class, "deadline_exceeded",
          PannierException.Unreachable.class, "unreachable",
          PannierException.Unavailable.class, "unavailable",
          CancellationException.class, "cancelled",
          InterruptedException.class, "cancelled",
          ExecutionException.class, "loader");

  private final PrintStream output = new PrintStream(System.out, true, UTF_8);
  private final Map<Integer, Thread> calls = new ConcurrentHashMap<>();
  private final Map<Integer, CompletableFuture<byte[]>> loads = new ConcurrentHashMap<>();
  private volatile PannierClient client;

  public static void main(String[] args) throws IOException {
    var driver = new Driver();
    var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      driver.take(JSON.readTree(line));
    }
  }

  private void take(JsonNode message) throws IOException {
    int id = message.get("id").asInt();
    switch (message.get("op").asText()) {
      case "loaded" -> loads.remove(id).complete(message.get("value").binaryValue());
      case "load_failed" -> loads.remove(id).completeExceptionally(new IOException());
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
    try {
      if (request.has("namespace")) {
        call(id, request, client.namespace(request.get("namespace").asText()), reply);
      } else {
        connect(request);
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
    var options = new WriteOptions(tags, null);
    switch (request.get("op").asText()) {
      case "get" -> reply.put("value", namespace.get(key).orElse(null));
      case "read" -> {
        var lookup = namespace.lookup(key);
        reply.put("value", lookup.value().orElse(null)).put("unsure", lookup.unsure());
      }
      case "get_many" -> getMany(namespace, keys, reply);
      case "get_or_load" ->
          reply.put("value", namespace.getOrLoad(key, options, unused -> load(id)).orElse(null));
      case "set" -> namespace.set(key, request.get("value").binaryValue(), options);
      case "invalidate" -> {
        boolean waits = request.get("wait_for_fleet").asBoolean();
        namespace.invalidate(new Invalidation(keys, tags, request.get("all").asBoolean(), waits));
      }
      case "prewarm" -> {
        var totals = namespace.prewarm(keys);
        reply.put("loaded", totals.loaded()).put("not_found", totals.notFound());
        reply.put("failed", totals.failures().size());
      }
      default -> throw new IllegalArgumentException("unknown op");
    }
  }

  private static void getMany(Namespace<byte[]> namespace, List<String> keys, ObjectNode reply) {
    ObjectNode failures = reply.putObject("failures");
    try {
      reply.putPOJO("values", namespace.getMany(keys));
    } catch (PannierException.PartialResult partial) {
      reply.putPOJO("values", partial.found());
      partial.failures().forEach((key, error) -> failures.put(key, nameOf(error)));
    }
  }

  private byte[] load(int id) throws InterruptedException, ExecutionException {
    var loaded = new CompletableFuture<byte[]>();
    loads.put(id, loaded);
    output.println(JSON.createObjectNode().put("id", id).put("load", true));
    return loaded.get();
  }

  private static String nameOf(Exception error) {
    return ERRORS.getOrDefault(error.getClass(), "other");
  }
}
