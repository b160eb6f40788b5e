package io.pannier;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import com.google.protobuf.ByteString;
import io.grpc.Deadline;
import java.time.Duration;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;

/** While the sidecar is away, callers in one process share their loads. Nothing is cached. */
final class LocalLoads {
  /** One call of a loader. It gives the values, or null if it failed and a waiter must load. */
  private static final class Flight extends CompletableFuture<Map<String, ? extends ByteString>> {}

  private final Map<Key, Flight> flights = new ConcurrentHashMap<>();

  /** Loads the fallen-back keys that nobody else is loading, and then waits for the others. */
  <E extends Exception> void load(
      Wanted<?> wanted, BatchLoader<ByteString, E> loader, Deadline deadline) throws E {
    List<String> left = wanted.fallenBack;
    while (!left.isEmpty()) {
      var mine = new Flight();
      List<String> own = new ArrayList<>();
      Map<String, Flight> others = new LinkedHashMap<>();
      for (String key : left) {
        Flight other = flights.putIfAbsent(wanted.namespace.keyOf(key), mine);
        if (other == null) {
          own.add(key);
        } else {
          others.put(key, other);
        }
      }
      Map<String, ? extends ByteString> values = null;
      try {
        values = own.isEmpty() ? Map.of() : loader.load(own);
      } finally {
        own.forEach(key -> flights.remove(wanted.namespace.keyOf(key), mine));
        mine.complete(values);
      }
      left = new ArrayList<>();
      for (var other : others.entrySet()) {
        var shared = Waits.await(other.getValue().copy(), deadline);
        if (shared == null) {
          left.add(other.getKey());
        } else {
          wanted.takeShared(other.getKey(), shared.get(other.getKey()));
        }
      }
    }
  }

  /** Like {@link #load}, for one key, and a loader that gives a future and never throws. */
  CompletableFuture<Void> loadLater(
      Wanted<?> wanted,
      String text,
      Supplier<CompletableFuture<ByteString>> loader,
      Duration patience) {
    Key key = wanted.namespace.keyOf(text);
    var mine = new Flight();
    Flight other = flights.putIfAbsent(key, mine);
    if (other != null) {
      return other
          .copy()
          .completeOnTimeout(null, NANOSECONDS.convert(patience), NANOSECONDS)
          .thenCompose(
              shared -> {
                if (shared != null) {
                  wanted.takeShared(text, shared.get(text));
                  return CompletableFuture.completedFuture(null);
                }
                flights.remove(key, other);
                return loadLater(wanted, text, loader, patience);
              });
    }
    return loader
        .get()
        .whenComplete(
            (value, error) -> {
              flights.remove(key, mine);
              mine.complete(error == null ? Map.of(text, value) : null);
            })
        .thenRun(() -> {});
  }

  /** The key's load under way may be old by now, so later callers must not join it. */
  void forget(Key key) {
    flights.remove(key);
  }

  /** Takes names of one namespace. */
  void forget(List<Backlog.Name> names) {
    String namespace = names.get(0).namespace();
    if (names.stream().allMatch(name -> name.scope() == Backlog.Scope.KEY)) {
      names.forEach(name -> forget(new Key(namespace, name.text())));
    } else {
      flights.keySet().removeIf(key -> key.namespace().equals(namespace));
    }
  }
}
