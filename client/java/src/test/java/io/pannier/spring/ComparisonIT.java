package io.pannier.spring;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.pannier.Invalidation;
import io.pannier.PannierClient;
import io.pannier.World;
import java.math.BigDecimal;
import java.time.Duration;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Date;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.Set;
import java.util.SplittableRandom;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.function.Consumer;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestInstance;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;
import org.springframework.cache.Cache;
import org.springframework.cache.Cache.ValueWrapper;
import org.springframework.cache.interceptor.SimpleKey;
import org.springframework.data.domain.PageRequest;
import org.springframework.data.domain.Sort;
import org.springframework.data.redis.cache.RedisCache;
import org.springframework.data.redis.cache.RedisCacheConfiguration;
import org.springframework.data.redis.cache.RedisCacheManager;
import org.springframework.data.redis.cache.RedisCacheWriter;
import org.springframework.data.redis.connection.RedisConnectionFactory;
import org.springframework.data.redis.connection.lettuce.LettuceConnectionFactory;
import org.springframework.util.ReflectionUtils;

/**
 * Plays the same random calls on the adapter and on the real RedisCacheManager.
 *
 * <p>Every answer must be the same. Where the one exception or a copy's protection applies, the
 * test makes Redis lose that write, and it does nothing else to Redis. For a longer run, set
 * SPRING_SEEDS.
 */
@TestInstance(TestInstance.Lifecycle.PER_CLASS)
class ComparisonIT {
  private static final int STEPS = 60;
  private static final int CALLERS = 3;
  private static final String BRIEF = "brief";
  private static final Map<String, Duration> TTLS =
      Map.of(
          "zero",
          Duration.ZERO,
          "users::negative",
          Duration.ofSeconds(-1),
          "a century, é",
          Duration.ofDays(36_500),
          BRIEF,
          Duration.ofMillis(20));
  private static final List<String> OTHER_CACHES = TTLS.keySet().stream().sorted().toList();

  record Point(int x, String y) {}

  /** Stock spells some keys of each row alike, and keeps others apart. */
  @SuppressWarnings("JavaUtilDate")
  private static final List<List<Object>> KEYS =
      List.of(
          List.of(7, 7L, "7", '7', 7.0, new BigDecimal("7.0"), List.of(7), Optional.of(7)),
          List.of("", " ", SimpleKey.EMPTY, List.of(), "null", new SimpleKey((Object) null)),
          List.of("?", "\ud800", "\0", "*", "é", "e\u0301", "\"?\""),
          List.of(Thread.State.NEW, "NEW", true, "true", new UUID(0, 1), String.class),
          List.of(new SimpleKey("a, b", "c"), new SimpleKey("a", "b, c"), "SimpleKey [a, b, c]"),
          List.of("a,b", List.of("a", "b"), new String[] {"a", "b"}, Map.of("a", "b"), "{a=b}"),
          List.of(new int[] {1}, new byte[] {1}, Set.of(1), Arrays.asList(1, null), "1,null"),
          List.of(
              new Point(1, null),
              new Point(1, "null"),
              List.of(new Point(1, "")),
              List.of(List.of(new Point(1, ""))),
              new Object[] {new Point(1, "")}),
          List.of(PageRequest.of(0, 5), PageRequest.of(1, 5), Sort.by("name"), Sort.unsorted()),
          List.of(new Date(0), new Date(1), new Date(1000)),
          List.of(
              LocalDate.EPOCH,
              LocalDate.of(2070, 1, 1),
              LocalDateTime.of(1970, 1, 1, 0, 0, 1),
              LocalDateTime.of(1970, 1, 1, 0, 0, 2),
              Duration.ZERO),
          List.of("k".repeat(243), "k".repeat(244), "k".repeat(2000) + 1, "k".repeat(2000) + 2),
          List.of(
              "\ud83d\udeb2".repeat(243), "\ud83d\udeb2".repeat(999), "\ud83d\udeb2".repeat(998)));

  private final LettuceConnectionFactory redis =
      new LettuceConnectionFactory("127.0.0.1", Integer.parseInt(System.getenv("STOCK_PORT")));
  private final List<Pod> stockPods;
  private final List<Pod> ourPods =
      List.of(ourPod(PannierClient.create()), ourPod(World.sidecar("NEIGHBOUR").build()));

  ComparisonIT() throws Exception {
    redis.afterPropertiesSet();
    stockPods = List.of(stockPod(), stockPod());
  }

  @AfterAll
  void stop() {
    Stream.concat(stockPods.stream(), ourPods.stream()).forEach(Pod::close);
    redis.destroy();
  }

  static LongStream seeds() {
    return LongStream.range(0, Long.parseLong(System.getenv("SPRING_SEEDS")));
  }

  @ParameterizedTest
  @MethodSource("seeds")
  void randomCallsGetTheSameAnswers(long seed) throws Exception {
    List<String> stock = new History(stockPods, seed).play();
    List<String> ours = new History(ourPods, seed).play();
    for (int step = 0; step < stock.size(); step++) {
      String before = String.join("\n", stock.subList(0, step));
      assertEquals(stock.get(step), ours.get(step), "seed " + seed + ", after\n" + before + "\n");
    }
  }

  @Test
  void keysAreEqualExactlyWhenStocksAre() {
    List<Object> keys = KEYS.stream().flatMap(List::stream).toList();
    List<List<Integer>> found = new ArrayList<>();
    for (Pod pod : List.of(stockPods.get(0), ourPods.get(0))) {
      Cache cache = pod.manager.getCache("zero");
      for (int index = 0; index < keys.size(); index++) {
        cache.put(keys.get(index), index);
      }
      found.add(keys.stream().map(key -> cache.get(key, Integer.class)).toList());
    }
    assertEquals(found.get(0), found.get(1));
  }

  private static Pod ourPod(PannierClient client) {
    var manager = new PannierCacheManager(client, "spring");
    TTLS.forEach(manager::withCache);
    return new Pod(client, manager);
  }

  private Pod stockPod() throws Exception {
    var builder = RedisCacheManager.builder(writerThatWaits(redis));
    var defaults = RedisCacheConfiguration.defaultCacheConfig();
    TTLS.forEach((name, ttl) -> builder.withCacheConfiguration(name, defaults.entryTtl(ttl)));
    RedisCacheManager manager = builder.build();
    manager.afterPropertiesSet();
    return new Pod(manager);
  }

  /** From version 4, stock writes in the background unless it is told not to. */
  static RedisCacheWriter writerThatWaits(RedisConnectionFactory redis) throws Exception {
    var create =
        ReflectionUtils.findMethod(
            RedisCacheWriter.class, "create", RedisConnectionFactory.class, Consumer.class);
    if (create == null) {
      return RedisCacheWriter.nonLockingRedisCacheWriter(redis);
    }
    Consumer<Object> immediate =
        settings -> invoke(settings, "immediateWrites", boolean.class, true);
    return (RedisCacheWriter) create.invoke(null, redis, immediate);
  }

  private static Object invoke(Object target, String name, Class<?> type, Object argument) {
    var method = ReflectionUtils.findMethod(target.getClass(), name, type);
    ReflectionUtils.makeAccessible(method);
    return ReflectionUtils.invokeMethod(method, target, argument);
  }

  private enum Call {
    GET,
    PUT,
    PUT_IF_ABSENT,
    EVICT,
    CLEAR,
    CACHE_PUT,
    CACHE_PUT_MONO,
    CACHE_EVICT,
    CACHE_EVICT_FIRST,
    CACHE_EVICT_MONO,
    CACHEABLE
  }

  private static final List<Call> DIRECT_CALLS =
      List.of(
          Call.GET,
          Call.GET,
          Call.GET,
          Call.PUT,
          Call.PUT,
          Call.PUT_IF_ABSENT,
          Call.EVICT,
          Call.EVICT,
          Call.CLEAR);
  private static final List<Call> WRITES =
      List.of(Call.PUT, Call.PUT_IF_ABSENT, Call.EVICT, Call.CLEAR, Call.CACHE_PUT);
  private static final List<Call> ANNOTATIONS =
      List.of(
          Call.CACHEABLE,
          Call.CACHEABLE,
          Call.CACHEABLE,
          Call.CACHEABLE,
          Call.CACHEABLE,
          Call.CACHE_PUT,
          Call.CACHE_PUT_MONO,
          Call.CACHE_EVICT,
          Call.CACHE_EVICT_FIRST,
          Call.CACHE_EVICT_MONO);

  /** One run on one backend. Names are stock's Redis keys. */
  private final class History {
    private final List<Pod> pods;
    private final boolean isStock;
    private final Random random;
    private final List<Object> keys;
    private final String otherCache;
    private final List<Caller> callers = new ArrayList<>();
    private final List<String> answers = new ArrayList<>();
    private final Set<String> copies = new HashSet<>();

    /** The names that were written or deleted while the current method ran. */
    private final Set<String> changed = new HashSet<>();

    private int lastValue;

    private final class Caller {
      final ExecutorService thread = Executors.newSingleThreadExecutor();
      final int number = callers.size();
      final Pod pod = pods.get(number % pods.size());

      /** The first caller is a pool's thread, and each of the others serves one long request. */
      final boolean isInRequest = number > 0;

      boolean isInTransaction;

      /** For each name that it has missed, whether another caller has deleted it since. */
      final Map<String, Boolean> misses = new HashMap<>();

      final Map<String, Object> loadedInTransaction = new HashMap<>();
    }

    History(List<Pod> pods, long seed) {
      this.pods = pods;
      isStock = pods.equals(stockPods);
      random = new Random(new SplittableRandom(seed).nextLong());
      List<Object> row = KEYS.get((int) (seed % KEYS.size()));
      keys = List.of(pick(row), pick(row), pick(row));
      otherCache = OTHER_CACHES.get((int) (seed % OTHER_CACHES.size()));
      while (callers.size() < CALLERS) {
        callers.add(new Caller());
      }
    }

    List<String> play() throws Exception {
      List.of("users", otherCache).forEach(name -> pods.get(0).manager.getCache(name).clear());
      settle(pods.get(0), "users", "");
      try {
        for (Caller caller : callers) {
          if (caller.isInRequest) {
            caller.thread.submit(SpringIT::beginRequest).get();
          }
        }
        for (int step = 0; step < STEPS; step++) {
          Caller caller = pick(callers);
          caller
              .thread
              .submit(() -> random.nextInt(5) == 0 ? transaction(caller) : step(caller))
              .get();
        }
      } finally {
        callers.forEach(caller -> caller.thread.shutdown());
      }
      return answers;
    }

    private Void transaction(Caller caller) throws Exception {
      var transactions = new Transactions();
      var transaction = transactions.getTransaction(null);
      answers.add(caller.number + " begins");
      caller.loadedInTransaction.clear();
      caller.isInTransaction = true;
      step(caller);
      step(caller);
      caller.isInTransaction = false;
      if (!caller.isInRequest) {
        caller.misses.clear();
      }
      if (random.nextBoolean()) {
        answers.add(caller.number + " commits");
        transactions.commit(transaction);
        return null;
      }
      answers.add(caller.number + " rolls back");
      transactions.rollback(transaction);
      // A copy's protection: a rollback evicts it.
      caller.loadedInTransaction.forEach(
          (name, key) -> {
            if (copies.remove(name)) {
              leaveInStock("users", key, null);
            }
          });
      settle(caller.pod, "users", "");
      return null;
    }

    private Void step(Caller caller) throws Exception {
      boolean isDirect = random.nextInt(3) > 0;
      String cache = isDirect && random.nextInt(4) == 0 ? otherCache : "users";
      return step(caller, pick(isDirect ? DIRECT_CALLS : ANNOTATIONS), cache, pick(keys));
    }

    private Void step(Caller caller, Call call, String cacheName, Object key) throws Exception {
      Cache cache = caller.pod.manager.getCache(cacheName);
      Pod.Users users = caller.pod.users;
      String name = (String) invoke(stock(cacheName), "createCacheKey", Object.class, key);
      Integer value = ++lastValue;
      // The one exception.
      boolean isRefused = call != Call.CLEAR && Boolean.TRUE.equals(caller.misses.remove(name));
      Object answer = "";
      switch (call) {
        case GET -> {
          answer = shown(cache.get(key));
          if (answer.equals("absent") && (caller.isInRequest || caller.isInTransaction)) {
            caller.misses.put(name, false);
          }
        }
        case PUT -> cache.put(key, value);
        case CACHE_PUT -> users.save(key, value);
        case CACHE_PUT_MONO -> users.saveMono(key, value).block();
        case PUT_IF_ABSENT -> {
          answer = shown(cache.putIfAbsent(key, value));
          if (answer.equals("absent") && isRefused && isStock) {
            cache.evict(key);
            answer = String.valueOf(value);
          } else if (answer.equals("absent")) {
            noteWrite(name);
          }
        }
        case EVICT -> cache.evict(key);
        case CACHE_EVICT -> users.delete(key);
        case CACHE_EVICT_FIRST -> users.deleteFirst(key);
        case CACHE_EVICT_MONO -> users.deleteMono(key).block();
        case CLEAR -> cache.clear();
        case CACHEABLE -> answer = cacheable(caller, key, name, value);
      }
      switch (call) {
        case PUT, CACHE_PUT, CACHE_PUT_MONO -> {
          noteWrite(name);
          if (isRefused) {
            leaveInStock(cacheName, key, null);
          }
        }
        case EVICT, CACHE_EVICT, CACHE_EVICT_FIRST, CACHE_EVICT_MONO -> noteDelete(caller, name);
        case CLEAR -> noteClear(caller, cacheName);
        default -> {}
      }
      answers.add("%d %s %.50s %d: %s".formatted(caller.number, call, name, value, answer));
      settle(caller.pod, cacheName, key);
      return null;
    }

    /** Calls a method in any way. Another caller may write while the method runs. */
    private Object cacheable(Caller caller, Object key, String name, Integer value)
        throws Exception {
      int way = random.nextInt(caller.pod.everyWay.size());
      Integer result = random.nextInt(5) == 0 ? null : value;
      Caller other = callers.get((caller.number + 1 + random.nextInt(CALLERS - 1)) % CALLERS);
      // Stock runs the other ways' methods on its event loop, which that caller would need.
      Call meanwhile = way < 2 && random.nextBoolean() ? pick(WRITES) : null;
      Object otherKey = random.nextBoolean() ? key : pick(keys);
      List<ValueWrapper> beforeFill = new ArrayList<>();
      Callable<Object> body =
          () -> {
            changed.clear();
            if (meanwhile != null) {
              other.thread.submit(() -> step(other, meanwhile, "users", otherKey)).get();
            }
            beforeFill.add(isStock && meanwhile != null ? stock("users").get(key) : null);
            return result;
          };
      Object returned = caller.pod.everyWay.get(way).find(key, body);
      if (!beforeFill.isEmpty()) {
        if (changed.contains(name)) {
          // A copy's protection: it is not stored over a change.
          leaveInStock("users", key, beforeFill.get(0));
        } else {
          copies.add(name);
        }
        // A future's method with sync = true runs outside its caller's transaction.
        if (way < 2 || way % 2 == 0) {
          caller.loadedInTransaction.put(name, key);
        }
      }
      return "way " + way + (beforeFill.isEmpty() ? " found " : " loaded ") + returned;
    }

    private void noteWrite(String name) {
      changed.add(name);
      copies.remove(name);
    }

    private void noteDelete(Caller caller, String name) {
      noteWrite(name);
      caller.misses.remove(name);
      callers.forEach(each -> each.misses.replace(name, true));
    }

    private void noteClear(Caller caller, String cleared) {
      for (String cache : List.of("users", otherCache)) {
        for (Object key : keys) {
          String name = (String) invoke(stock(cache), "createCacheKey", Object.class, key);
          if (name.startsWith(cleared + "::")) {
            noteDelete(caller, name);
          }
        }
      }
    }

    private void leaveInStock(String cache, Object key, ValueWrapper value) {
      if (isStock && value == null) {
        stock(cache).evict(key);
      } else if (isStock) {
        stock(cache).put(key, value.get());
      }
    }

    /** Waits until both pods have the last write, and a brief value has expired. */
    private void settle(Pod pod, String cache, Object key) throws Exception {
      if (!isStock) {
        World.together(1, () -> pod.manager.getCache(cache).get(key));
        pod.client.namespace("kept").invalidate(Invalidation.ofKeys("any").waitingForFleet());
      }
      if (cache.equals(BRIEF)) {
        Thread.sleep(TTLS.get(BRIEF).toMillis() + 5);
      }
    }

    private RedisCache stock(String cache) {
      return (RedisCache) stockPods.get(0).manager.getCache(cache);
    }

    private <E> E pick(List<E> choices) {
      return choices.get(random.nextInt(choices.size()));
    }
  }

  private static String shown(ValueWrapper found) {
    return found == null ? "absent" : String.valueOf(found.get());
  }
}
