package io.pannier;

import static java.lang.System.Logger.Level.ERROR;
import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.CompletableFuture.completedFuture;

import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import io.grpc.Deadline;
import io.grpc.MethodDescriptor;
import io.pannier.Backlog.Name;
import io.pannier.Backlog.Scope;
import io.pannier.PannierException.DeadlineExceeded;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.LimitExceeded;
import io.pannier.PannierException.Unavailable;
import io.pannier.PannierException.Unreachable;
import io.pannier.v1.AddRequest;
import io.pannier.v1.CacheRecord;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.DeleteRequest;
import io.pannier.v1.DeleteResponse;
import io.pannier.v1.FillRequest;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.SetRequest;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Function;
import java.util.function.Supplier;

/**
 * One cache of a framework's adapter, whose keys behave as plain Redis keys do.
 *
 * <p>While the sidecar or Redis is away, reads miss and copies are not stored. A put or an eviction
 * then warns and keeps an invalidation, or throws if there is no room for one.
 *
 * <p>A write with {@code waits} false returns at once, as an event loop needs. Later calls for its
 * key wait for it, so the process still sees its own writes, in order.
 */
public final class StandIn<T> {
  private static final System.Logger LOG = System.getLogger("io.pannier");
  private static final CompletableFuture<Void> DONE = completedFuture(null);
  private static final String NO_ROOM = "no invalidation was kept, since too many are waiting";

  private final Namespace<T> namespace;
  private final Function<String, WriteOptions> optionsOfKey;
  private final Link link;
  private final NearCache near;
  private final Reads reads;
  private final Loads loads;
  private final JobEnd jobEnd;
  private final AtomicBoolean hasWarnedOfReads = new AtomicBoolean();

  /** Each key's last write that its caller did not wait for, until it ends. None of them fails. */
  private final Map<String, CompletableFuture<?>> lastWrites = new ConcurrentHashMap<>();

  private volatile CompletableFuture<?> lastClear = DONE;

  /**
   * What a read found.
   *
   * @param value null for a miss
   * @param asOf for the {@link #fill} after a miss; 0 if the miss is unsure
   * @param missedAt for the {@link #put} or {@link #putIfAbsent} after a miss; 0 if it is unsure
   */
  public record Read<T>(T value, long asOf, long missedAt) {}

  StandIn(
      Namespace<T> namespace,
      Function<String, WriteOptions> optionsOfKey,
      Link link,
      NearCache near,
      Reads reads,
      Loads loads,
      JobEnd jobEnd) {
    this.namespace = namespace;
    this.optionsOfKey = optionsOfKey;
    this.link = link;
    this.near = near;
    this.reads = reads;
    this.loads = loads;
    this.jobEnd = jobEnd;
  }

  /** Returns the namespace that holds the cache. */
  public Namespace<T> namespace() {
    return namespace;
  }

  /** Returns the key's value if the near cache has it, and otherwise null. It never blocks. */
  public T peek(String key) {
    GetResponse copy = earlierWrites(key).isDone() ? near.hit(keyOf(key)) : null;
    return copy == null ? null : readOf(copy).value;
  }

  /** Asks the sidecar for a key. */
  public Read<T> read(String key) {
    earlierWrites(key).join();
    try {
      return answer(reads.one(keyOf(key), GetRequest.newBuilder(), link.deadline()));
    } catch (Unavailable | DeadlineExceeded | LimitExceeded error) {
      return unsureMiss(error);
    }
  }

  /** Like {@link #read}, but returns at once. */
  public CompletableFuture<Read<T>> readLater(String key) {
    Deadline deadline = link.deadline();
    CompletableFuture<GetResponse> reply =
        earlierWrites(key)
            .thenCompose(unused -> reads.oneLater(keyOf(key), GetRequest.newBuilder(), deadline));
    return onFailure(
        handedOver(reply).thenApply(this::answer), error -> completedFuture(unsureMiss(error)));
  }

  /** Returns the key's value. On a miss, one caller in the whole fleet runs its loader. */
  public T getOrLoad(String key, Supplier<T> loader) {
    earlierWrites(key).join();
    var hasRun = new AtomicBoolean();
    Loader<T, RuntimeException> once =
        unused -> {
          hasRun.set(true);
          return loader.get();
        };
    try {
      return namespace.getOrLoad(key, optionsOfKey.apply(key), once).orElse(null);
    } catch (Unavailable | DeadlineExceeded | LimitExceeded error) {
      if (hasRun.get()) {
        throw error;
      }
      warnOfReads(error);
      return loader.get();
    }
  }

  /** Like {@link #getOrLoad}, but returns at once. The loader is called on another thread. */
  public CompletableFuture<T> getOrLoadLater(String key, Supplier<CompletableFuture<T>> loader) {
    if (link.target.isOff || RunningLoad.isLoading(keyOf(key))) {
      return RunningLoad.call(keyOf(key), optionsOfKey.apply(key), loader);
    }
    Supplier<CompletableFuture<ByteString>> encoding =
        () -> loader.get().thenApply(namespace::encode);
    CompletableFuture<Optional<ByteString>> loaded =
        earlierWrites(key)
            .thenCompose(
                unused -> loads.obtainLater(keyOf(key), optionsOfKey.apply(key), encoding));
    return handedOver(loaded).thenApply(value -> namespace.decode(value).orElse(null));
  }

  /** Stores a copy after a miss, unless the key has changed since. */
  public void fill(String key, T value, long asOf, boolean waits) {
    if (asOf == 0) {
      return;
    }
    SetRequest request = setOf(key).setRecord(recordOf(key, value)).setAsOf(asOf).build();
    write(
        nameOf(key),
        waits,
        deadline ->
            onFailure(
                set(request, deadline),
                error -> {
                  warnNotStored(error);
                  return DONE;
                }));
  }

  /** Stores an original. If the key was deleted after {@code missedAt}, it is left absent. */
  public void put(String key, T value, long missedAt, boolean waits) {
    SetRequest.Builder original = setOf(key).setAuthoritative(true);
    SetRequest request =
        original.clone().setRecord(recordOf(key, value)).setMissedAt(missedAt).build();
    // Unlike an eviction, this is no delete to the other callers that have missed.
    SetRequest removal = original.setRecord(CacheRecord.newBuilder().setNoStore(true)).build();
    change(
        nameOf(key),
        waits,
        /* isRetriedBySidecar= */ false,
        deadline ->
            Waits.recover(
                set(request, deadline),
                LimitExceeded.class,
                error -> {
                  warnNotStored(error);
                  return set(removal, deadline);
                }));
  }

  /**
   * Stores an original if its key is absent, and returns null. Otherwise it returns the key's
   * value, or the given one if the key was deleted after {@code missedAt} and so stays absent.
   *
   * @throws PannierException if the sidecar or Redis is away
   */
  public T putIfAbsent(String key, T value, long missedAt) {
    AddRequest request =
        AddRequest.newBuilder()
            .setNamespace(namespace.name)
            .setKey(key)
            .setRecord(recordOf(key, value))
            .setMissedAt(missedAt)
            .build();
    if (link.target.isOff) {
      return null;
    }
    Deadline deadline = link.deadline();
    earlierWrites(key).join();
    try {
      // The value that refused the Add may expire before it is read.
      while (!add(request, deadline)) {
        T present = read(key).value;
        if (present != null || missedAt != 0) {
          return present != null ? present : value;
        }
      }
      return null;
    } catch (LimitExceeded error) {
      var maxBytes = link.connection(deadline).limits.getMaxValueBytesMap();
      if (request.getRecord().getValue().size()
          <= maxBytes.getOrDefault(namespace.name, Long.MAX_VALUE)) {
        throw error;
      }
      warnNotStored(error);
      return readOf(reads.one(keyOf(key), GetRequest.newBuilder(), deadline)).value;
    }
  }

  /** Removes a key. */
  public void evict(String key, boolean waits) {
    invalidate(nameOf(key), waits);
  }

  /** Removes a key, and returns whether it is known to have had a value. */
  public boolean evictIfPresent(String key) {
    var request = DeleteRequest.newBuilder().setNamespace(namespace.name).setKey(key).build();
    var existed = new AtomicBoolean();
    change(
        nameOf(key),
        /* waits= */ true,
        /* isRetriedBySidecar= */ false,
        deadline ->
            send(CacheServiceGrpc.getDeleteMethod(), request, Link.Kind.AT_MOST_ONCE, deadline)
                .thenApply(DeleteResponse::getExisted)
                .thenAccept(existed::set));
    return existed.get();
  }

  /** Removes a key, unless it holds an original. */
  public void evictCopy(String key, boolean waits) {
    invalidate(new Name(namespace.name, Scope.KEY, key, /* copiesOnly= */ true), waits);
  }

  /** Removes every value that has the tag. */
  public void clear(String tag, boolean waits) {
    invalidate(new Name(namespace.name, Scope.TAG, tag, /* copiesOnly= */ false), waits);
  }

  private void invalidate(Name name, boolean waits) {
    var request = Name.requestOf(List.of(name)).build();
    var method = CacheServiceGrpc.getInvalidateMethod();
    change(
        name,
        waits,
        /* isRetriedBySidecar= */ true,
        deadline -> send(method, request, Link.Kind.IN_ANY_ORDER, deadline).thenRun(() -> {}));
  }

  /** Makes a write that must end the old value. If it fails, an invalidation is kept instead. */
  private void change(
      Name name,
      boolean waits,
      boolean isRetriedBySidecar,
      Function<Deadline, CompletableFuture<Void>> call) {
    Backlog backlog = link.resender.backlog;
    if (!waits && !backlog.hasRoom(name)) {
      throw new Unavailable("a change in " + namespace.name + " cannot be sent; " + NO_ROOM);
    }
    link.resender.localLoads.forget(
        namespace.name,
        name.scope() == Scope.TAG
            ? Invalidation.ofTags(name.text())
            : Invalidation.ofKeys(name.text()));
    write(
        name,
        waits,
        deadline -> {
          long sentIn = backlog.epoch();
          return onFailure(
              // An invalidation that is still kept would end this later value.
              call.apply(deadline).thenRun(() -> backlog.settle(List.of(name), sentIn)),
              error -> {
                boolean isAnswer = error instanceof Unavailable && !(error instanceof Unreachable);
                keep(name, isRetriedBySidecar && isAnswer, sentIn, error);
                return DONE;
              });
        });
  }

  private void keep(Name name, boolean isHeld, long sentIn, PannierException error) {
    if (!link.resender.backlog.addIfRoom(name, isHeld, sentIn)) {
      throw error.withNote(NO_ROOM);
    }
    jobEnd.noteKept(namespace.name);
    link.resender.startThread(link.target);
    LOG.log(
        WARNING,
        "a change in {0} did not get through, so its old value will be evicted later: {1}",
        namespace.name,
        error.getMessage());
  }

  /** Makes a call after the earlier writes that it could overtake. */
  private void write(Name name, boolean waits, Function<Deadline, CompletableFuture<Void>> call) {
    if (link.target.isOff) {
      return;
    }
    Deadline deadline = link.deadline();
    if (waits) {
      Waits.join(earlierWrites(name).thenCompose(unused -> call.apply(deadline)));
      return;
    }
    var ended = new CompletableFuture<Void>();
    jobEnd.noteWrite(ended);
    var unused =
        takeTurn(name, ended)
            // On the event loop, a long line of writes that fail at once needs no deep stack.
            .thenComposeAsync(earlier -> call.apply(deadline), link.loop)
            .whenComplete(
                (result, error) -> {
                  if (error != null) {
                    LOG.log(ERROR, "a change in " + namespace.name + " was lost", error);
                  }
                  lastWrites.remove(name.text(), ended);
                  ended.complete(null);
                });
  }

  /** Makes later calls wait for a write, and returns what that write must wait for. */
  private synchronized CompletableFuture<?> takeTurn(Name name, CompletableFuture<Void> ended) {
    CompletableFuture<?> earlier = earlierWrites(name);
    if (name.scope() == Scope.TAG) {
      lastClear = ended;
    } else {
      lastWrites.put(name.text(), ended);
    }
    return earlier;
  }

  private CompletableFuture<?> earlierWrites(Name name) {
    if (name.scope() != Scope.TAG) {
      return earlierWrites(name.text());
    }
    var ofEveryKey = lastWrites.values().toArray(CompletableFuture<?>[]::new);
    return CompletableFuture.allOf(lastClear, CompletableFuture.allOf(ofEveryKey));
  }

  private CompletableFuture<?> earlierWrites(String key) {
    CompletableFuture<?> ofKey = lastWrites.get(key);
    return ofKey == null ? lastClear : CompletableFuture.allOf(lastClear, ofKey);
  }

  private boolean add(AddRequest request, Deadline deadline) {
    Backlog backlog = link.resender.backlog;
    long sentIn = backlog.epoch();
    var method = CacheServiceGrpc.getAddMethod();
    boolean isAdded = Waits.join(store(method, request.getKey(), request, deadline)).getAdded();
    if (isAdded) {
      backlog.settle(List.of(nameOf(request.getKey())), sentIn);
    }
    return isAdded;
  }

  private CompletableFuture<Void> set(SetRequest request, Deadline deadline) {
    return store(CacheServiceGrpc.getSetMethod(), request.getKey(), request, deadline)
        .thenRun(() -> {});
  }

  /** Sends a value. One that fits no message is only reported, for the metrics and inspect. */
  private <Q extends Message, R> CompletableFuture<R> store(
      MethodDescriptor<Q, R> method, String key, Q request, Deadline deadline) {
    return link.callLater(
        Link.Kind.AT_MOST_ONCE,
        deadline,
        connection -> {
          if (request.getSerializedSize() <= connection.limits.getMaxMessageBytes()) {
            return connection.call(method, request, deadline);
          }
          var report = FillRequest.newBuilder().setNamespace(namespace.name).setKey(key);
          return connection
              .call(
                  CacheServiceGrpc.getFillMethod(),
                  report.setFailure(Loads.TOO_LARGE).build(),
                  deadline)
              .thenCompose(
                  unused -> CompletableFuture.failedFuture(PannierException.of(Loads.TOO_LARGE)));
        });
  }

  private <Q, R> CompletableFuture<R> send(
      MethodDescriptor<Q, R> method, Q request, Link.Kind kind, Deadline deadline) {
    return link.callLater(kind, deadline, connection -> connection.call(method, request, deadline));
  }

  /** Handles an outage or a limit. A mistake, such as an unknown namespace, reaches the caller. */
  private static <R> CompletableFuture<R> onFailure(
      CompletableFuture<R> call, Function<PannierException, CompletableFuture<R>> handler) {
    return Waits.recover(
        call,
        PannierException.class,
        error ->
            error instanceof InvalidRequest || error instanceof PannierException.CodecFailure
                ? CompletableFuture.failedFuture(error)
                : handler.apply(error));
  }

  /** Keeps what follows a future off the event loop, and off the threads of other requests. */
  private static <R> CompletableFuture<R> handedOver(CompletableFuture<R> future) {
    return future.whenCompleteAsync((result, error) -> {}, Threads.CALLBACKS);
  }

  private Read<T> answer(GetResponse reply) {
    hasWarnedOfReads.set(false);
    return readOf(reply);
  }

  private Read<T> readOf(GetResponse reply) {
    T value = namespace.decode(Loads.valueOf(reply)).orElse(null);
    return new Read<>(value, reply.getUnsure() ? 0 : reply.getAsOf(), reply.getMissedAt());
  }

  private Read<T> unsureMiss(PannierException error) {
    warnOfReads(error);
    return new Read<>(null, 0, 0);
  }

  private void warnOfReads(PannierException error) {
    if (!hasWarnedOfReads.getAndSet(true)) {
      LOG.log(WARNING, "reads in {0} count as misses: {1}", namespace.name, error.getMessage());
    }
  }

  private void warnNotStored(PannierException error) {
    LOG.log(WARNING, "a value in {0} was not stored: {1}", namespace.name, error.getMessage());
  }

  private SetRequest.Builder setOf(String key) {
    return SetRequest.newBuilder().setNamespace(namespace.name).setKey(Names.checked(key));
  }

  private CacheRecord.Builder recordOf(String key, T value) {
    return optionsOfKey.apply(key).toRecord().setValue(namespace.encode(value));
  }

  private Key keyOf(String text) {
    return new Key(namespace.name, text);
  }

  private Name nameOf(String key) {
    return new Name(namespace.name, Scope.KEY, key, /* copiesOnly= */ false);
  }
}
