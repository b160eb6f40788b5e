package io.pannier;

import com.google.protobuf.ByteString;
import io.grpc.Deadline;
import io.pannier.PannierException.CodecFailure;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.LimitExceeded;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.PrewarmRequest;
import io.pannier.v1.PrewarmResponse;
import io.pannier.v1.SetRequest;
import io.pannier.v1.SetResponse;
import java.time.Duration;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CancellationException;

/**
 * The calls of one namespace. It is safe for any number of threads.
 *
 * <p>A call that fails throws a {@link PannierException}. Interrupting a thread cancels its call,
 * which throws {@link CancellationException} and leaves the interrupt set.
 */
public final class Namespace<T> {
  private static final Duration PREWARM_TIMEOUT = Duration.ofMinutes(10);

  final String name;
  private final Codec<T> codec;
  private final Link link;
  private final NearCache near;
  private final Reads reads;
  private final Loads loads;

  Namespace(String name, Codec<T> codec, Link link, NearCache near, Reads reads, Loads loads) {
    this.name = Names.checked(name);
    this.codec = Objects.requireNonNull(codec, "codec");
    this.link = link;
    this.near = near;
    this.reads = reads;
    this.loads = loads;
  }

  /** Returns the key's value. A namespace with an origin loads it on a miss. */
  public Optional<T> get(String key) {
    return decode(Loads.valueOf(read(key)));
  }

  /** Returns a value that is no older than the change, on any pod, that gave the token. */
  public Optional<T> get(String key, String consistencyToken) {
    var options = GetRequest.newBuilder().setConsistencyToken(consistencyToken);
    return decode(Loads.valueOf(reads.one(new Key(name, key), options, link.deadline())));
  }

  /** Like {@link #get(String)}, for a caller that will fill a miss itself. */
  public Lookup<T> lookup(String key) {
    GetResponse reply = read(key);
    return new Lookup<>(
        this, key, decode(Loads.valueOf(reply)), reply.getAsOf(), reply.getUnsure());
  }

  /**
   * Returns the keys that were found, in the order given.
   *
   * @throws PannierException.PartialResult with the other keys' values, if any key fails
   */
  public Map<String, T> getMany(Collection<String> keys) {
    List<String> distinct = Names.checked(keys);
    Map<String, GetResponse> replies = reads.many(name, distinct);
    Map<String, T> found = new LinkedHashMap<>();
    Map<String, PannierException> failures = new LinkedHashMap<>();
    for (String key : distinct) {
      GetResponse reply = replies.get(key);
      if (reply.hasFailure()) {
        failures.put(key, PannierException.of(reply.getFailure()));
      }
      try {
        decode(Loads.valueOf(reply)).ifPresent(value -> found.put(key, value));
      } catch (CodecFailure error) {
        failures.put(key, error);
      }
    }
    if (!failures.isEmpty()) {
      throw new PannierException.PartialResult(found, failures);
    }
    return found;
  }

  /** Returns the key's value. On a miss, one caller in the whole fleet runs its loader. */
  public <E extends Exception> Optional<T> getOrLoad(String key, Loader<? extends T, E> loader)
      throws E {
    return getOrLoad(key, WriteOptions.DEFAULT, loader);
  }

  /** Like {@link #getOrLoad(String, Loader)}, with the tags and TTL of what is loaded. */
  public <E extends Exception> Optional<T> getOrLoad(
      String key, WriteOptions options, Loader<? extends T, E> loader) throws E {
    GetResponse copy = near.hit(new Key(name, key));
    if (copy != null) {
      return decode(Loads.valueOf(copy));
    }
    Loader<Optional<ByteString>, E> encoding =
        text -> Optional.<T>ofNullable(loader.load(text)).map(this::encode);
    return decode(loads.obtain(new Key(name, key), options, encoding));
  }

  /** Writes a key, as the namespace's write mode says. */
  public SetResult set(String key, T value) {
    return set(key, value, WriteOptions.DEFAULT);
  }

  /** Writes a key. If that gets no answer, the client keeps an {@link #invalidateCopy}. */
  public SetResult set(String key, T value, WriteOptions options) {
    return write(key, value, options, 0, false);
  }

  /**
   * Writes a key whose source the caller changed after a {@link #moment}. No earlier invalidation
   * holds the value off. If the key has changed since that moment, the call only invalidates it.
   */
  public SetResult set(String key, T value, WriteOptions options, long moment) {
    return write(key, value, options, moment, true);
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
    return link.resender.invalidate(link, name, what, /* copiesOnly= */ false);
  }

  /**
   * Like {@link #invalidate(String...)}, for a key that is only in doubt. If it holds an original,
   * such as a session or a counter, that stays.
   */
  public String invalidateCopy(String key) {
    return link.resender.invalidate(link, name, Invalidation.ofKeys(key), /* copiesOnly= */ true);
  }

  /** Loads keys from the namespace's origin into this pod's sidecar, ahead of their traffic. */
  public PrewarmResult prewarm(Collection<String> keys) {
    if (link.target.isOff) {
      return new PrewarmResult(0, 0, Map.of());
    }
    long loaded = 0;
    long notFound = 0;
    Map<String, PannierException> failures = new LinkedHashMap<>();
    Deadline deadline = Waits.after(PREWARM_TIMEOUT);
    var limits = link.connection(link.deadline()).limits;
    for (List<String> batch : Names.split(Names.checked(keys), key -> key, limits)) {
      var request = PrewarmRequest.newBuilder().setNamespace(name).addAllKeys(batch).build();
      // Counts are running totals and failures are news, which is how protobuf merges them.
      PrewarmResponse totals =
          link.call(
              Link.Kind.REPEATABLE,
              deadline,
              connection ->
                  connection.call(
                      CacheServiceGrpc.getPrewarmMethod(),
                      request,
                      deadline,
                      (earlier, later) -> earlier.toBuilder().mergeFrom(later).build()));
      loaded += totals.getLoaded();
      notFound += totals.getNotFound();
      totals.getFailuresMap().forEach((key, why) -> failures.put(key, PannierException.of(why)));
    }
    return new PrewarmResult(loaded, notFound, failures);
  }

  SetResult write(String key, T value, WriteOptions options, long asOf, boolean isWriter) {
    var request =
        SetRequest.newBuilder()
            .setNamespace(name)
            .setKey(Names.checked(key))
            .setRecord(options.toRecord().setValue(encode(value)))
            .setAsOf(asOf)
            .setFromWriter(isWriter && asOf != 0)
            .build();
    if (link.target.isOff) {
      return new SetResult(false, "");
    }
    link.resender.localLoads.forget(new Key(name, key));
    Deadline deadline = link.deadline();
    try {
      SetResponse reply =
          link.call(
              Link.Kind.AT_MOST_ONCE,
              deadline,
              connection -> connection.call(CacheServiceGrpc.getSetMethod(), request, deadline));
      return new SetResult(reply.getApplied(), reply.getConsistencyToken());
    } catch (InvalidRequest | LimitExceeded error) {
      throw error;
    } catch (PannierException | CancellationException error) {
      // A reader changed nothing at the source, so what is cached is no worse for its failure.
      if (isWriter || asOf == 0) {
        link.resender.keep(link, name, Invalidation.ofKeys(key), /* copiesOnly= */ true);
      }
      throw error;
    }
  }

  private GetResponse read(String text) {
    var key = new Key(name, text);
    GetResponse copy = near.hit(key);
    return copy != null ? copy : reads.one(key, GetRequest.newBuilder(), link.deadline());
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

  Optional<T> decode(Optional<ByteString> value) {
    try {
      return value.isEmpty()
          ? Optional.empty()
          : Optional.of(codec.decode(value.get().toByteArray()));
    } catch (Exception error) {
      throw new CodecFailure("a value in " + name + " does not decode", error);
    }
  }
}
