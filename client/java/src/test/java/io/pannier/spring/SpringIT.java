package io.pannier.spring;

import static io.pannier.World.eventually;
import static io.pannier.World.unique;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.pannier.Codec;
import io.pannier.PannierClient;
import io.pannier.PannierException;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.World;
import io.pannier.spring.Pod.Find;
import io.pannier.spring.Pod.Users;
import java.io.IOException;
import java.lang.reflect.Proxy;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicInteger;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.cache.support.SimpleCacheManager;
import org.springframework.cache.transaction.TransactionAwareCacheDecorator;
import org.springframework.transaction.support.TransactionTemplate;
import org.springframework.web.context.request.RequestAttributes;
import org.springframework.web.context.request.RequestContextHolder;

class SpringIT {
  @AutoClose private final Pod pod = new Pod(PannierClient.create());
  private final Users users = pod.users;
  private final CacheManager manager = pod.manager;
  private final Cache cache = manager.getCache("users");
  private final List<Find> everyWay = pod.everyWay;
  private final AtomicInteger loads = new AtomicInteger();
  private final String id = unique();

  @AfterEach
  void endRequest() {
    RequestContextHolder.resetRequestAttributes();
  }

  @Test
  void afterADeleteAHundredCallsCauseOneLoad() throws Exception {
    for (Find way : everyWay) {
      for (Runnable delete : List.<Runnable>of(() -> users.delete(id), users::deleteAll)) {
        delete.run();
        int expected = loads.get() + 1;
        for (int call = 0; call < 100; call++) {
          assertEquals(expected, way.find(id, loads::incrementAndGet));
        }
      }
    }
  }

  @Test
  void syncIsOneLeaseForTheWholeFleet() throws Exception {
    try (var neighbour = new Pod(World.sidecar("NEIGHBOUR").build())) {
      List<Users> pods = List.of(users, neighbour.users);
      var turns = new AtomicInteger();
      var begun = new CountDownLatch(100);
      Callable<Object> body =
          () -> {
            begun.await();
            return loads.incrementAndGet();
          };
      Callable<Object> call =
          () -> {
            begun.countDown();
            return pods.get(turns.getAndIncrement() % 2).findOnce(id, body);
          };
      assertEquals(Collections.nCopies(100, 1), World.together(100, call));
    }
  }

  @Test
  void aSlowLoadNeitherReturnsAfterAnEvictionNorEndsANewerValue() throws Exception {
    for (Find way : everyWay) {
      String key = unique();
      Callable<Object> slow =
          () -> {
            users.delete(key);
            World.together(1, () -> way.find(key, () -> "new"));
            return "old";
          };
      assertEquals("old", way.find(key, slow));
      assertEquals("new", way.find(key, () -> "loaded again"));
    }
  }

  @Test
  void aPutEndsTheOldValueEvenAfterAMissOnItsThread() throws Exception {
    Callable<Object> failing =
        () -> {
          throw new IOException();
        };
    assertThrows(IOException.class, () -> users.find(id, failing));
    assertThrows(IOException.class, () -> users.findOnce(id, failing));
    World.together(1, () -> users.find(id, () -> "old"));
    users.save(id, "new");
    assertEquals("new", users.find(id, () -> "new"));

    assertNull(cache.get(id + 2));
    users.find(id + 2, () -> "old");
    cache.put(id + 2, "new");
    assertEquals("new", users.find(id + 2, () -> "new"));
  }

  @Test
  void aPutIsStoredWhateverWasEvictedOrPutBeforeIt() throws Exception {
    cache.evict(id);
    cache.put(id, "put");
    assertEquals("put", cache.get(id, String.class));

    users.saveSlowly(id, () -> elsewhere(() -> cache.evict(id)) + " saved");
    assertEquals("then saved", cache.get(id, String.class));
  }

  @Test
  void aPutAfterItsMissAndAnothersEvictionLeavesTheKeyAbsentOnce() throws Exception {
    beginRequest();
    for (Runnable delete : List.<Runnable>of(() -> cache.evict(id), cache::clear)) {
      cache.evict(id);
      assertNull(cache.get(id));
      elsewhere(delete);
      elsewhere(() -> cache.put(id, "later"));
      cache.put(id, "old");
      elsewhere(() -> assertNull(cache.get(id)));
      cache.put(id, "second");
      assertEquals("second", cache.get(id, String.class));
    }
  }

  @Test
  void aMissCountsOnlyWithinItsRequest() throws Exception {
    try {
      RequestContextHolder.setRequestAttributes(request());
      assertNull(cache.get(id));
      assertNull(cache.get(id + 2));
      elsewhere(cache::clear);
      cache.put(id, "old");
      RequestContextHolder.setRequestAttributes(request());
      cache.put(id + 2, "next request's");
    } finally {
      RequestContextHolder.resetRequestAttributes();
    }
    assertNull(cache.get(id));
    assertEquals("next request's", cache.get(id + 2, String.class));
  }

  @Test
  void aTasksMissDoesNotDropTheNextTasksPut() throws Exception {
    assertNull(cache.get(id));
    assertNull(cache.get(id + 2));
    elsewhere(cache::clear);
    cache.put(id, "next task's");
    assertEquals("next task's", cache.get(id, String.class));
    assertNull(cache.putIfAbsent(id + 2, "next task's"));
  }

  @Test
  void aMissCountsOnlyWithinItsTransaction() throws Exception {
    var transactions = new Transactions();
    var first = transactions.getTransaction(null);
    assertNull(cache.get(id));
    assertNull(cache.get(id + 2));
    elsewhere(cache::clear);
    new TransactionAwareCacheDecorator(cache).put(id, "old");
    transactions.commit(first);
    new TransactionTemplate(transactions).executeWithoutResult(next -> cache.put(id + 2, "next"));
    assertNull(cache.get(id));
    assertEquals("next", cache.get(id + 2, String.class));
  }

  @Test
  void anAnnotationIsProtectedOutsideARequestEvenIfItsCacheIsKept() throws Exception {
    var keeper = new SimpleCacheManager();
    keeper.setCaches(List.of(cache));
    keeper.afterPropertiesSet();
    cache.evict(id);
    try (var kept = new Pod(keeper)) {
      kept.users.find(id, () -> elsewhere(() -> cache.evict(id)));
      assertNull(cache.get(id));

      assertThrows(ArithmeticException.class, () -> kept.users.find(id, () -> 1 / loads.get()));
      elsewhere(() -> cache.evict(id));
      cache.put(id, "next task's");
      assertEquals("next task's", cache.get(id, String.class));
    }
  }

  @Test
  void aMissCountsOnlyInItsNamespace() throws Exception {
    beginRequest();
    Cache other = new PannierCacheManager(pod.client, "default").getCache("users");
    assertNull(cache.get(id));
    elsewhere(() -> List.of(cache, other).forEach(each -> each.evict(id)));
    other.put(id, "other's");
    assertEquals("other's", other.get(id, String.class));
    other.clear();
    cache.put(id, "old");
    assertNull(cache.get(id));
  }

  @Test
  void aClearRemovesEveryKeyThatStartsWithItsCachesName() {
    Cache outer = manager.getCache(id);
    outer.put("b::c", "put");
    outer.putIfAbsent("b::" + ":".repeat(2000), "added");
    outer.get("b::e", () -> "loaded");
    outer.put("b", "kept");
    assertEquals("added", outer.get("b::" + ":".repeat(2000), String.class));
    manager.getCache(id + "::b").clear();
    List.of("b::c", "b::" + ":".repeat(2000), "b::e").forEach(key -> assertNull(outer.get(key)));
    assertEquals("kept", outer.get("b", String.class));
  }

  @Test
  void defaultsApplyWhereACacheHasNoSettingOfItsOwn() {
    var custom =
        new PannierCacheManager(pod.client, "spring")
            .withCache(id, Duration.ZERO)
            .withDefaults(Duration.ofMillis(50), Codec.text());
    custom.getCache(id).put(7, "plain");
    Cache brief = custom.getCache(id + 2);
    brief.put(7, "brief");
    eventually(() -> brief.get(7) == null);
    assertEquals(
        Optional.of("plain"), pod.client.namespace("spring", Codec.text()).get(id + "::7"));
  }

  @Test
  void aMissCountsOnlyWithinAMinute() {
    beginRequest();
    var misses = new Misses("spring");
    long minute = Duration.ofMinutes(1).toNanos();
    misses.remember(id, 7, 0);
    assertEquals(7, misses.take(id, minute - 1));
    misses.remember(id, 7, 0);
    assertEquals(0, misses.take(id, minute));
  }

  @Test
  void putIfAbsentHasOneWinnerForTheWholeOfATtl() throws Exception {
    long ttlMillis = 400;
    Cache locks = pod.withCache(id, Duration.ofMillis(ttlMillis));
    long start = System.nanoTime();
    var answers = World.together(8, () -> locks.putIfAbsent("lock", "first"));
    assertEquals(1, Collections.frequency(answers, null));
    eventually(() -> locks.putIfAbsent("lock", "second") == null);
    assertTrue(Duration.ofNanos(System.nanoTime() - start).toMillis() >= ttlMillis - 1);
  }

  @Test
  void aValueThatIsTooLargeEndsTheOldOne() throws Exception {
    // The second fits no message.
    for (byte[] large : List.of(new byte[2 << 20], new byte[5 << 20])) {
      cache.put(id, "old");
      long before = pod.client.stats().tooLarge();
      assertEquals("old", cache.putIfAbsent(id, large).get());
      assertEquals(before + 1, pod.client.stats().tooLarge());
      users.save(id, large);
      assertNull(cache.putIfAbsent(id, large));
      assertNull(cache.get(id));
      for (Find way : everyWay) {
        assertArrayEquals(large, (byte[]) way.find(id, () -> large));
      }
      assertNull(cache.get(id));
    }
    assertThrows(PannierException.CodecFailure.class, () -> users.save(id, new Object()));
  }

  @Test
  void aCacheableReplacesAValueOfAnOlderClassAndTwoReleasesDoNotFight() throws Exception {
    try (var client = PannierClient.create();
        var newer =
            new Pod(new PannierCacheManager(client, "spring").withDefaults(null, Codec.text()))) {
      for (int way = 0; way < everyWay.size(); way++) {
        String key = id + way;
        users.find(key, () -> "old");
        assertThrows(
            PannierException.CodecFailure.class, () -> newer.manager.getCache("users").get(key));
        loads.set(0);
        for (int call = 0; call < 5; call++) {
          assertEquals(
              "new 1", newer.everyWay.get(way).find(key, () -> "new " + loads.incrementAndGet()));
          assertEquals("old", everyWay.get(way).find(key, () -> "loaded again"), "way " + way);
        }
      }
    }
  }

  @Test
  void aResultIsCachedUnderTheArgumentsThatItsMethodWasGiven() throws Exception {
    List<String> ids = new ArrayList<>(List.of(id));
    users.find(ids, () -> ids.add("more"));
    assertNull(cache.get(List.of(id, "more")));
    assertEquals(true, cache.get(List.of(id), Boolean.class));
  }

  @Test
  void aKeyMayBeEvictedByAnySpellingOfIt() throws Exception {
    long number = id.hashCode();
    users.find(number, () -> "old");
    users.delete(String.valueOf(number));
    assertNull(cache.get(number));
    assertThrows(IllegalStateException.class, () -> cache.get(new Object()));
  }

  @Test
  void aMistypedNamespaceIsNoOutage() {
    Cache lost = new PannierCacheManager(pod.client, "mistyped").getCache("users");
    assertThrows(InvalidRequest.class, () -> lost.get(id));
    assertThrows(InvalidRequest.class, () -> lost.put(id, "value"));
    assertThrows(InvalidRequest.class, () -> lost.evict(id));
  }

  @Test
  void withTheAddressOffNothingIsCached() throws Exception {
    try (var off = new Pod(PannierClient.builder().address("off").build())) {
      off.users.save(id, "saved");
      assertNull(off.manager.getCache("users").putIfAbsent(id, "added"));
      for (Find way : off.everyWay) {
        assertEquals(loads.get() + 1, way.find(id, loads::incrementAndGet));
      }
      off.users.deleteAll();
    }
  }

  @Test
  void nullIsCached() throws Exception {
    for (Find way : everyWay) {
      String key = unique();
      assertNull(way.find(key, () -> null));
      assertNull(way.find(key, () -> "loaded again"));
    }
  }

  @Test
  void clearingOneCacheLeavesTheOthers() {
    manager.getCache(id).put("a", "value");
    users.deleteAll();
    assertEquals("value", manager.getCache(id).get("a", String.class));
  }

  @Test
  void aCacheMayHaveItsOwnCodecAndTtl() {
    ((PannierCacheManager) manager).withCache(id, null, Codec.text()).getCache(id).put(7, "plain");
    assertEquals(
        Optional.of("plain"), pod.client.namespace("spring", Codec.text()).get(id + "::7"));

    Cache brief = pod.withCache(id, Duration.ofMillis(50));
    brief.put("a", "value");
    eventually(() -> brief.get("a") == null);
  }

  private static String elsewhere(Runnable call) throws Exception {
    return World.together(1, Executors.callable(call, "then")).get(0);
  }

  static void beginRequest() {
    RequestContextHolder.setRequestAttributes(request());
  }

  /** Only its identity matters. */
  private static RequestAttributes request() {
    Class<?>[] types = {RequestAttributes.class};
    return (RequestAttributes)
        Proxy.newProxyInstance(
            SpringIT.class.getClassLoader(), types, (self, method, args) -> null);
  }
}
