package io.pannier;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import com.google.protobuf.ByteString;
import io.grpc.Deadline;
import java.time.Duration;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;

/** While the sidecar is away, callers in one process share their loads. Nothing is cached. */
final class LocalLoads {
  private static final class Flight {
    /** Gives whether the load succeeded. If not, a waiter takes its turn. */
    final CompletableFuture<Boolean> landed = new CompletableFuture<>();

    Optional<ByteString> value;
  }

  private final Map<Key, Flight> flights = new ConcurrentHashMap<>();

  <E extends Exception> Optional<ByteString> load(
      Key key, Loader<Optional<ByteString>, E> loader, Deadline deadline) throws E {
    var mine = new Flight();
    for (Flight other; (other = flights.putIfAbsent(key, mine)) != null; ) {
      if (Waits.await(other.landed.copy(), deadline)) {
        return other.value;
      }
    }
    boolean hasLoaded = false;
    try {
      mine.value = loader.load(key.text());
      hasLoaded = true;
      return mine.value;
    } finally {
      flights.remove(key, mine);
      mine.landed.complete(hasLoaded);
    }
  }

  /** Like {@link #load}, for a loader that gives a future and never throws. */
  CompletableFuture<Optional<ByteString>> loadLater(
      Key key, Supplier<CompletableFuture<Optional<ByteString>>> loader, Duration patience) {
    var mine = new Flight();
    Flight other = flights.putIfAbsent(key, mine);
    if (other != null) {
      return other
          .landed
          .copy()
          .completeOnTimeout(false, NANOSECONDS.convert(patience), NANOSECONDS)
          .thenCompose(
              hasLoaded -> {
                if (hasLoaded) {
                  return CompletableFuture.completedFuture(other.value);
                }
                flights.remove(key, other);
                return loadLater(key, loader, patience);
              });
    }
    return loader
        .get()
        .whenComplete(
            (value, error) -> {
              mine.value = value;
              flights.remove(key, mine);
              mine.landed.complete(error == null);
            });
  }

  /** The key's load under way may be old by now, so later callers must not join it. */
  void forget(Key key) {
    flights.remove(key);
  }

  void forget(String namespace, Invalidation what) {
    if (what.all() || !what.tags().isEmpty()) {
      flights.keySet().removeIf(key -> key.namespace().equals(namespace));
    }
    what.keys().forEach(key -> forget(new Key(namespace, key)));
  }
}
