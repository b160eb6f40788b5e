package io.pannier;

import static java.lang.System.Logger.Level.WARNING;

import com.google.protobuf.ByteString;
import io.grpc.MethodDescriptor;
import io.pannier.PannierException.CodecFailure;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.PartialResult;
import io.pannier.v1.AddRequest;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.DeleteRequest;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.IncrementRequest;
import io.pannier.v1.IncrementResponse;
import io.pannier.v1.PrewarmRequest;
import io.pannier.v1.PrewarmResponse;
import io.pannier.v1.SetRequest;
import io.pannier.v1.TouchRequest;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.OptionalLong;
import java.util.Set;
import java.util.concurrent.CancellationException;

/**
 * The calls of one namespace. It is safe for any number of threads.
 *
 * <p>A call that fails throws a {@link PannierException}. Interrupting a thread cancels its call,
 * which throws {@link CancellationException} and leaves the interrupt set.
 *
 * <p>{@code add}, {@code increment}, {@code touch} and {@code delete} are atomic across the fleet,
 * and need a namespace with no origin. One that fails was carried out once or not at all.
 */
public final class Namespace<T> {
  private static final System.Logger LOG = System.getLogger("io.pannier");
  private static final Duration PREWARM_TIMEOUT = Duration.ofMinutes(10);
  private static final SetResult NOT_APPLIED = new SetResult(false, "");

  final String name;
  final Link link;
  private final Codec<T> codec;
  private final Stats.Counts counts;
  private final NearCache near;
  private final Reads reads;
  private final Loads loads;
  private final Writes writes;

  /** The client's namespaces that have been warned of for a value that does not decode. */
  private final Set<String> warnedOf;

  Namespace(
      String name,
      Codec<T> codec,
      Link link,
      NearCache near,
      Reads reads,
      Loads loads,
      Set<String> warnedOf) {
    this.name = Names.checked(name);
    this.codec = Objects.requireNonNull(codec, "codec");
    this.link = link;
    this.near = near;
    this.reads = reads;
    this.loads = loads;
    this.warnedOf = warnedOf;
    counts = link.counts;
    writes = new Writes(link);
  }

  /** Returns the key's value. A namespace with an origin loads it on a miss. */
  public Optional<T> get(String key) {
    return takeValue(key, replyOf(key));
  }

  /** Returns a value that is no older than the change, on any pod, that gave the token. */
  public Optional<T> get(String key, String consistencyToken) {
    return takeValue(
        key, ask(keyOf(key), GetRequest.newBuilder().setConsistencyToken(consistencyToken)));
  }

  /** Like {@link #get(String)}, with the full reply, for a caller that fills a miss itself. */
  public Lookup<T> lookup(String key) {
    return new Lookup<>(this, key, replyOf(key));
  }

  /**
   * Returns the keys that were found, in the order given.
   *
   * @throws PartialResult with the other keys' values, if any key fails
   */
  public Map<String, T> getMany(Collection<String> keys) {
    List<String> distinct = Names.checked(keys);
    Map<String, GetResponse> replies = counts.countingErrors(() -> reads.many(name, distinct));
    Map<String, T> found = new LinkedHashMap<>();
    Map<String, PannierException> failures = new LinkedHashMap<>();
    for (String key : distinct) {
      GetResponse reply = replies.get(key);
      if (reply.hasFailure()) {
        failures.put(key, PannierException.of(reply.getFailure()));
      }
      try {
        takeValue(key, reply).ifPresent(value -> found.put(key, value));
      } catch (CodecFailure error) {
        failures.put(key, error);
      }
    }
    return whole(found, failures);
  }

  /**
   * Returns the key's value. On a miss, one caller in the whole fleet runs its loader. A value that
   * does not decode is a miss.
   */
  public <E extends Exception> Optional<T> getOrLoad(String key, Loader<? extends T, E> loader)
      throws E {
    return getOrLoad(key, WriteOptions.DEFAULT, loader);
  }

  /** Like {@link #getOrLoad(String, Loader)}, with the tags and TTL of what is loaded. */
  public <E extends Exception> Optional<T> getOrLoad(
      String key, WriteOptions options, Loader<? extends T, E> loader) throws E {
    GetResponse copy = near.hit(keyOf(key));
    if (copy != null) {
      try {
        return valueOf(key, copy);
      } catch (CodecFailure error) {
        warnOfUndecodable(error);
      }
    }
    var wanted = new Wanted<>(this, options);
    wanted.add(key, copy);
    BatchLoader<T, E> ofOne = keys -> Collections.singletonMap(key, loader.load(key));
    loads.obtain(wanted, /* isBatch= */ false, encoding(ofOne));
    return Optional.ofNullable(wanted.valueOf(key));
  }

  /**
   * Returns the keys that were found, in the order given. The loader is given the misses that
   * nobody else is loading, and may be called more than once.
   *
   * @throws PartialResult with the other keys' values, if any key fails
   */
  public <E extends Exception> Map<String, T> getOrLoadMany(
      Collection<String> keys, BatchLoader<? extends T, E> loader) throws E {
    return getOrLoadMany(keys, WriteOptions.DEFAULT, loader);
  }

  /** Like {@link #getOrLoadMany(Collection, BatchLoader)}, with the loaded values' tags and TTL. */
  public <E extends Exception> Map<String, T> getOrLoadMany(
      Collection<String> keys, WriteOptions options, BatchLoader<? extends T, E> loader) throws E {
    List<String> distinct = Names.checked(keys);
    var wanted = new Wanted<>(this, options);
    distinct.forEach(key -> wanted.add(key, near.hit(keyOf(key))));
    loads.obtain(wanted, /* isBatch= */ true, encoding(loader));
    Map<String, T> found = new LinkedHashMap<>();
    distinct.stream()
        .filter(wanted.found::containsKey)
        .forEach(key -> found.put(key, wanted.found.get(key)));
    return whole(found, wanted.failures);
  }

  /** Writes a key, as the namespace's write mode says. */
  public SetResult set(String key, T value) {
    return set(key, value, WriteOptions.DEFAULT);
  }

  /** Writes a key. If a writer's gets no answer, the client keeps an {@link #invalidateCopy}. */
  public SetResult set(String key, T value, WriteOptions options) {
    return set(setOf(key, value, options).build());
  }

  /**
   * Writes a key whose source the caller changed after a {@link #moment}. No earlier invalidation
   * holds the value off. If the key has changed since that moment, the call only invalidates it.
   */
  public SetResult set(String key, T value, WriteOptions options, long moment) {
    if (options.asOf() != 0) {
      throw new InvalidRequest("a set takes a reader's asOf or a writer's moment, not both");
    }
    return set(setOf(key, value, options).setAsOf(moment).setFromWriter(moment != 0).build());
  }

  /** Like {@link #setMany(Map, WriteOptions)}, with no tags and the namespace's TTL. */
  public Map<String, SetResult> setMany(Map<String, ? extends T> values) {
    return setMany(values, WriteOptions.DEFAULT);
  }

  /**
   * Writes many keys in one call, each as its own set would.
   *
   * @throws PartialResult with the other keys' results, if any key fails
   */
  public Map<String, SetResult> setMany(Map<String, ? extends T> values, WriteOptions options) {
    List<SetRequest> sets = new ArrayList<>();
    Map<String, SetResult> results = new LinkedHashMap<>();
    Map<String, PannierException> failures = new LinkedHashMap<>();
    values.forEach(
        (key, value) -> {
          try {
            sets.add(setOf(key, value, options).build());
          } catch (CodecFailure | InvalidRequest error) {
            failures.put(key, error);
          }
        });
    if (link.target.isOff || sets.isEmpty()) {
      sets.forEach(set -> results.put(set.getKey(), NOT_APPLIED));
    } else {
      counts.countingErrors(
          () -> {
            writes.setMany(sets, results, failures);
            return null;
          });
    }
    return whole(results, failures);
  }

  /** Stores a value only if its key is absent, and returns whether it did. */
  public boolean add(String key, T value) {
    return add(key, value, WriteOptions.DEFAULT);
  }

  /** Like {@link #add(String, Object)}, with tags and a TTL. */
  public boolean add(String key, T value, WriteOptions options) {
    if (options.asOf() != 0) {
      throw new InvalidRequest("asOf is for a set, not an add");
    }
    var request = AddRequest.newBuilder().setNamespace(name).setKey(Names.checked(key));
    request.setRecord(options.toRecord().setValue(encode(value)));
    return link.target.isOff || counts.countingErrors(() -> writes.add(request.build()));
  }

  /** Adds to a counter, which is stored as decimal text, and returns it. An absent one is 0. */
  public long increment(String key, long delta) {
    return increment(key, delta, null);
  }

  /** Like {@link #increment(String, long)}. A counter that exists keeps its time of expiry. */
  public long increment(String key, long delta, Duration ttlIfNew) {
    var terms = WriteOptions.DEFAULT.withTtl(ttlIfNew).toRecord();
    var request = incrementOf(key, delta).setCreate(true);
    request.setTtlMs(terms.getTtlMs()).setNoExpiry(terms.getNoExpiry());
    return link.target.isOff
        ? delta
        : once(CacheServiceGrpc.getIncrementMethod(), key, request.build()).getValue();
  }

  /** Like {@link #increment(String, long)}, but an absent counter stays absent. */
  public OptionalLong incrementIfPresent(String key, long delta) {
    IncrementRequest request = incrementOf(key, delta).build();
    IncrementResponse reply =
        link.target.isOff
            ? IncrementResponse.getDefaultInstance()
            : once(CacheServiceGrpc.getIncrementMethod(), key, request);
    return reply.getExisted() ? OptionalLong.of(reply.getValue()) : OptionalLong.empty();
  }

  /** Makes a key expire after this TTL, or the namespace's if null. Returns whether it existed. */
  public boolean touch(String key, Duration ttl) {
    var terms = WriteOptions.DEFAULT.withTtl(ttl).toRecord();
    var request = TouchRequest.newBuilder().setNamespace(name).setKey(Names.checked(key));
    request.setTtlMs(terms.getTtlMs()).setNoExpiry(terms.getNoExpiry());
    return !link.target.isOff
        && once(CacheServiceGrpc.getTouchMethod(), key, request.build()).getExisted();
  }

  /**
   * Removes a key, and returns whether it had a value. If it throws, nothing sends it later, so
   * after a change to the source call {@link #invalidate(String...)}.
   */
  public boolean delete(String key) {
    var request = DeleteRequest.newBuilder().setNamespace(name).setKey(Names.checked(key));
    return !link.target.isOff
        && once(CacheServiceGrpc.getDeleteMethod(), key, request.build()).getExisted();
  }

  /** Returns the present moment with no request, or 0 if the stamp file is out of sight. */
  public long moment() {
    return link.moment();
  }

  /** Like {@link #invalidate(Invalidation)}, for keys. */
  public String invalidate(String... keys) {
    return invalidate(Invalidation.ofKeys(keys));
  }

  /**
   * Removes values from every tier of every sidecar, and returns a consistency token.
   *
   * <p>If it throws anything but {@link InvalidRequest}, the client keeps it and sends it later,
   * unless the message says that it was not kept.
   */
  public String invalidate(Invalidation what) {
    return invalidate(what, /* copiesOnly= */ false);
  }

  /**
   * Like {@link #invalidate(String...)}, for a key that is only in doubt. If it holds an original,
   * such as a session or a counter, that stays.
   */
  public String invalidateCopy(String key) {
    return invalidate(Invalidation.ofKeys(key), /* copiesOnly= */ true);
  }

  /** Loads keys from the namespace's origin into this pod's sidecar, ahead of their traffic. */
  public PrewarmResult prewarm(Collection<String> keys) {
    List<String> distinct = Names.checked(keys);
    return link.target.isOff
        ? new PrewarmResult(0, 0, Map.of())
        : counts.countingErrors(() -> sendPrewarm(distinct));
  }

  private PrewarmResult sendPrewarm(List<String> keys) {
    long loaded = 0;
    long notFound = 0;
    Map<String, PannierException> failures = new LinkedHashMap<>();
    CallContext context = link.context().until(Waits.after(PREWARM_TIMEOUT));
    var limits = link.connection(link.context()).limits;
    for (List<String> batch : Names.split(keys, Names::size, limits)) {
      var request = PrewarmRequest.newBuilder().setNamespace(name).addAllKeys(batch).build();
      // Counts are running totals and failures are news, which is how protobuf merges them.
      PrewarmResponse totals =
          link.call(
              Link.Kind.REPEATABLE,
              context,
              connection ->
                  connection.call(
                      CacheServiceGrpc.getPrewarmMethod(),
                      request,
                      context,
                      (earlier, later) -> earlier.toBuilder().mergeFrom(later).build()));
      loaded += totals.getLoaded();
      notFound += totals.getNotFound();
      totals.getFailuresMap().forEach((key, why) -> failures.put(key, PannierException.of(why)));
    }
    return new PrewarmResult(loaded, notFound, failures);
  }

  private GetResponse replyOf(String text) {
    Key key = keyOf(text);
    GetResponse copy = near.hit(key);
    return copy != null ? copy : ask(key, GetRequest.newBuilder());
  }

  private GetResponse ask(Key key, GetRequest.Builder options) {
    return counts.countingErrors(() -> reads.one(key, options, link.context()));
  }

  private SetResult set(SetRequest request) {
    return link.target.isOff ? NOT_APPLIED : counts.countingErrors(() -> writes.set(request));
  }

  private <Q, R> R once(MethodDescriptor<Q, R> method, String key, Q request) {
    return counts.countingErrors(() -> writes.once(method, keyOf(key), request));
  }

  private String invalidate(Invalidation what, boolean copiesOnly) {
    var names = Backlog.Name.allOf(name, what, copiesOnly);
    return counts.countingErrors(() -> link.resender.invalidate(link, names, what.waitForFleet()));
  }

  private SetRequest.Builder setOf(String key, T value, WriteOptions options) {
    return SetRequest.newBuilder()
        .setNamespace(name)
        .setKey(Names.checked(key))
        .setRecord(options.toRecord().setValue(encode(value)))
        .setAsOf(options.asOf())
        .setAuthoritative(options.authoritative());
  }

  private IncrementRequest.Builder incrementOf(String key, long delta) {
    return IncrementRequest.newBuilder()
        .setNamespace(name)
        .setKey(Names.checked(key))
        .setDelta(delta);
  }

  /** Returns a batch's results, unless any of its keys failed. */
  private <V> Map<String, V> whole(Map<String, V> results, Map<String, PannierException> failures) {
    if (failures.isEmpty()) {
      return results;
    }
    if (!failures.values().stream().allMatch(CodecFailure.class::isInstance)) {
      counts.errors.increment();
    }
    throw new PartialResult(results, failures);
  }

  private <E extends Exception> BatchLoader<ByteString, E> encoding(
      BatchLoader<? extends T, E> loader) {
    return keys -> {
      Map<String, ? extends T> values =
          Objects.requireNonNull(loader.load(keys), "a batch loader returns a map, not null");
      Map<String, ByteString> encoded = new HashMap<>();
      for (String key : keys) {
        T value = values.get(key);
        encoded.put(key, value == null ? null : encode(value));
      }
      return encoded;
    };
  }

  Key keyOf(String text) {
    return new Key(name, text);
  }

  ByteString encode(T value) {
    String kind = Objects.requireNonNull(value, "value").getClass().getName();
    try {
      return ByteString.copyFrom(codec.encode(value));
    } catch (CodecFailure error) {
      throw error;
    } catch (Exception error) {
      throw new CodecFailure("the codec of " + name + " cannot encode this " + kind, error);
    }
  }

  Optional<T> valueOf(String key, GetResponse reply) {
    return Reads.isFound(reply) ? Optional.of(decode(key, reply.getValue())) : Optional.empty();
  }

  /** Like {@link #valueOf}, for a reply's last use. Only the near cache may share such a reply. */
  private Optional<T> takeValue(String key, GetResponse reply) {
    return Reads.isFound(reply) && !reply.hasReuse()
        ? Optional.of(decode(key, Payloads.take(reply.getValue())))
        : valueOf(key, reply);
  }

  T decode(String key, ByteString value) {
    return decode(key, value.toByteArray());
  }

  private T decode(String key, byte[] bytes) {
    try {
      return Objects.requireNonNull(codec.decode(bytes), "the codec gave null");
    } catch (Exception error) {
      // A loader may replace the value with no change to its stamps, so the copy would outlive it.
      near.drop(keyOf(key));
      throw new CodecFailure("a value in " + name + " does not decode", error);
    }
  }

  /** Names only the error's class, since a codec's message may quote the data. */
  void warnOfUndecodable(CodecFailure error) {
    if (warnedOf.add(name)) {
      String kind = error.getCause().getClass().getName();
      LOG.log(WARNING, "values in {0} that do not decode are loaded again: {1}", name, kind);
    }
  }
}
