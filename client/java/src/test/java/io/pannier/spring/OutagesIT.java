package io.pannier.spring;

import static io.pannier.World.eventually;
import static io.pannier.World.unique;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.pannier.PannierClient;
import io.pannier.PannierException.Unavailable;
import io.pannier.PannierException.Unreachable;
import io.pannier.World;
import io.pannier.spring.Pod.Find;
import java.io.IOException;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;
import org.springframework.cache.Cache;
import reactor.core.publisher.Mono;

class OutagesIT {
  private final World.Absent absent = new World.Absent();
  @AutoClose private final Pod cutOff = new Pod(absent.client());
  @AutoClose private final Pod witness = new Pod(PannierClient.create());
  private final Cache cache = cutOff.manager.getCache("users");
  private final Cache seen = witness.manager.getCache("users");
  private final String id = unique();

  @Test
  void methodsRunUncached() throws Exception {
    for (Find way : cutOff.everyWay) {
      String value = unique();
      assertEquals(value, way.find(id, () -> value));
    }
    // This load has no moment, so what it read must not be cached when the sidecar is back.
    Callable<Object> spansTheReturn =
        () -> {
          absent.arrive();
          return "unchecked";
        };
    assertEquals("unchecked", cutOff.users.find(id, spansTheReturn));
    assertNull(seen.get(id));
  }

  @Test
  void monosStillShareTheirLoad() {
    var loaded = new CompletableFuture<Object>();
    var first = cutOff.users.findOnceMono(id, () -> Mono.fromFuture(loaded)).toFuture();
    var second = cutOff.users.findOnceMono(id, () -> Mono.just("second")).toFuture();
    // Calls wait for the sidecar in order, so both have given up when this one has.
    assertNull(cache.retrieve(id).join());
    loaded.complete("first");
    assertEquals(List.of("first", "first"), List.of(first.join(), second.join()));
  }

  @Test
  void aPutOrAnEvictionEndsTheOldOriginalLaterButPutIfAbsentThrows() throws IOException {
    IntStream.range(0, 5).forEach(number -> seen.put(id + number, "old"));
    assertThrows(Unreachable.class, () -> cache.putIfAbsent(id + 0, "new"));
    cache.put(id + 1, "new");
    cache.evict(id + 2);
    assertEquals(false, cache.evictIfPresent(id + 3));
    cutOff.users.saveMono(id + 4, "new").block();
    assertNull(cache.get(id + 4));

    absent.arrive();
    eventually(() -> IntStream.range(1, 5).allMatch(number -> seen.get(id + number) == null));
    assertEquals("old", cache.get(id + 0, String.class));
  }

  @Test
  void pastTheBoundAChangeThrowsAndNothingElseIsLost() throws Exception {
    witness.users.find(id, () -> "copy");
    seen.put(id + "first", "old");
    cache.evict(id + "first");
    String[] many =
        IntStream.range(0, 4030).mapToObj(each -> "%0450d".formatted(each)).toArray(String[]::new);
    assertThrows(Unreachable.class, () -> cutOff.client.namespace("spring").invalidate(many));

    Runnable more = () -> IntStream.range(0, 1000).forEach(each -> cache.put(id + each, "new"));
    assertTrue(assertThrows(Unreachable.class, more::run).getMessage().contains("too many"));
    assertThrows(Unavailable.class, () -> cutOff.users.deleteMono(id + "later").block());

    absent.arrive();
    assertNull(cache.get(id + "first"));
    assertEquals("copy", seen.get(id, String.class));
  }

  @Test
  void aFutureThatWaitsForAnothersLoadRunsItsMethodWhenTheSidecarFreezes() throws Exception {
    var isLoading = new CompletableFuture<Object>();
    var loaded = new CompletableFuture<Object>();
    var holder =
        witness
            .users
            .findOnceMono(
                id,
                () -> {
                  isLoading.complete(true);
                  return Mono.fromFuture(loaded);
                })
            .toFuture();
    isLoading.join();
    try (var relay = new World.Relay();
        var client = relay.client().timeout(Duration.ofMillis(300)).build()) {
      eventually(() -> client.stats().connected());
      Cache frozen = new PannierCacheManager(client, "spring").getCache("users");
      var waiter = frozen.retrieve(id, () -> CompletableFuture.completedFuture("own"));
      // Reads leave in order, so the waiter has been told to wait when this one is answered.
      assertNull(frozen.retrieve(unique()).join());
      relay.freeze();
      assertEquals("own", waiter.join());
    }
    loaded.complete("holder's");
    assertEquals("holder's", holder.join());
  }

  @Test
  void aFrozenSidecarCostsOnlyTheTimeout() throws Exception {
    seen.put(id, "old");
    try (var relay = new World.Relay();
        var frozen = new Pod(relay.client().timeout(Duration.ofMillis(100)).build())) {
      eventually(() -> frozen.manager.getCache("users").get(id) != null);
      relay.freeze();
      for (Find way : frozen.everyWay) {
        assertEquals("uncached", way.find(unique(), () -> "uncached"));
      }
      frozen.users.deleteMono(id).block();
      assertEquals("uncached", frozen.users.find(id, () -> "uncached"));
      relay.thaw();
      eventually(() -> seen.get(id) == null);
      // This read follows the eviction that was kept, which would otherwise fail the JVM's exit.
      seen.put(id + 2, "value");
      eventually(() -> frozen.manager.getCache("users").get(id + 2) != null);
    }
  }
}
