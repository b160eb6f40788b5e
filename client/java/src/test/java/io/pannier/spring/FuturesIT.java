package io.pannier.spring;

import static io.pannier.World.unique;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.pannier.PannierClient;
import io.pannier.World;
import io.pannier.spring.Pod.Find;
import io.pannier.spring.Pod.Users;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;
import org.springframework.cache.Cache;
import reactor.core.publisher.Mono;
import reactor.core.scheduler.Schedulers;

/** Methods that return a future or a Mono. */
class FuturesIT {
  private static final InheritableThreadLocal<String> TENANT = new InheritableThreadLocal<>();

  @AutoClose private final Pod pod = new Pod(PannierClient.create());
  private final Users users = pod.users;
  private final String id = unique();

  @Test
  void methodsMayAllBlockAndNoneHasAnotherRequestsState() throws Exception {
    // More than any earlier test has left threads for, so that these requests start some.
    int requests = 60;
    for (Find way : pod.everyWay) {
      var running = new CountDownLatch(requests);
      Callable<Boolean> request =
          () -> {
            String tenant = unique();
            TENANT.set(tenant);
            Callable<String> body =
                () -> {
                  running.countDown();
                  running.await();
                  return TENANT.get() == null ? tenant : TENANT.get();
                };
            return way.find(tenant, body).equals(tenant);
          };
      assertEquals(Collections.nCopies(requests, true), World.together(requests, request));
    }
  }

  @Test
  void nestedMethodsOnOneKeyDoNotWaitForEachOther() throws Exception {
    for (Find outer : pod.everyWay) {
      for (Find inner : pod.everyWay) {
        String key = unique();
        assertEquals("inner", outer.find(key, () -> inner.find(key, () -> "inner")));
      }
    }
    Mono<Object> onAnotherThread =
        Mono.delay(Duration.ofMillis(1))
            .flatMap(unused -> Mono.fromFuture(() -> findOnceLater("inner")));
    assertEquals("inner", users.findOnceMono(id, () -> onAnotherThread).block());
  }

  @Test
  void aThousandMonosWaitForOneLoadWithNoThreadEach() {
    var threads = ManagementFactory.getThreadMXBean();
    var loads = new AtomicInteger();
    var loaded = new CompletableFuture<Object>();
    Mono<Object> load = Mono.fromFuture(loaded).doOnSubscribe(unused -> loads.incrementAndGet());
    int before = threads.getThreadCount();
    var waiting =
        IntStream.range(0, 1000)
            .mapToObj(unused -> users.findOnceMono(id, () -> load).toFuture())
            .toList();
    World.eventually(() -> loads.get() > 0);
    assertTrue(threads.getThreadCount() - before < 20);
    loaded.complete("value");
    waiting.forEach(each -> assertEquals("value", each.join()));
    assertEquals(1, loads.get());
  }

  @Test
  void aFailedFutureHandsItsLeaseOn() throws Exception {
    var failure = new IllegalStateException();
    Mono<Object> failing = users.findOnceMono(id, () -> Mono.error(failure));
    assertEquals(failure, assertThrows(IllegalStateException.class, failing::block));
    assertEquals("second", findOnceLater("second").get());
  }

  @Test
  void writesDoNotBlockOnAFrozenSidecarAndKeepTheirOrder() throws IOException {
    try (var relay = new World.Relay();
        var frozen = new Pod(relay.client().timeout(Duration.ofMinutes(5)).build())) {
      Cache cache = frozen.manager.getCache("users");
      List.of(1, 2, 3).forEach(number -> cache.put(id + number, "old"));
      assertEquals("old", cache.get(id + 1, String.class));

      relay.freeze();
      frozen.users.deleteMono(id + 1).block();
      var afterEviction = cache.retrieve(id + 1);
      Runnable onEventLoop =
          () -> {
            cache.put(id + 2, "cleared");
            frozen.users.deleteAll();
            frozen.users.deleteFirst(id + 3);
          };
      Mono.fromRunnable(onEventLoop).subscribeOn(Schedulers.parallel()).block();
      for (int version = 1; version <= 50; version++) {
        frozen.users.saveMono(id + 3, version).block();
      }

      relay.thaw();
      assertNull(afterEviction.join());
      assertNull(cache.get(id + 2));
      assertEquals(50, cache.get(id + 3, Integer.class));
    }
  }

  @Test
  void aCloseWaitsForTheWritesThatNobodyElseDid() {
    users.save(id, "old");
    try (var job = new Pod(PannierClient.create())) {
      job.users.deleteMono(id).block();
    }
    assertNull(pod.manager.getCache("users").get(id));
  }

  private CompletableFuture<Object> findOnceLater(String value) {
    try {
      return users.findOnceLater(id, () -> value);
    } catch (Exception error) {
      return CompletableFuture.failedFuture(error);
    }
  }
}
