package io.pannier;

import static java.lang.System.Logger.Level.ERROR;
import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.CompletableFuture.completedFuture;

import com.google.protobuf.ByteString;
import io.grpc.MethodDescriptor;
import io.pannier.Backlog.Name;
import io.pannier.Backlog.Scope;
import io.pannier.PannierException.CodecFailure;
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
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.SetRequest;
import io.pannier.v1.WhenLoading;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.BooleanSupplier;
import java.util.function.Function;
import java.util.function.Supplier;
import java.util.stream.Stream;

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
   * @param undecodable the CRCs of the values that were passed over, for the {@link #fill}
   */
  public record Read<T>(T value, long asOf, long missedAt, List<Integer> undecodable) {}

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

  /** Returns the key's value if the near cache has one that decodes, or null. It never blocks. */
  public T peek(String key) {
    GetResponse copy = earlierWrites(key).isDone() ? near.hit(namespace.keyOf(key)) : null;
    try {
      return copy == null ? null : readOf(key, copy, List.of()).value;
    } catch (CodecFailure error) {
      return null;
    }
  }

  /**
   * Asks the sidecar for a key.
   *
   * @param willFill whether the caller fills a miss. If so, a value that does not decode is one
   */
  public Read<T> read(String key, BooleanSupplier willFill) {
    earlierWrites(key).join();
    CallContext context = link.fallbackContext();
    GetResponse reply;
    try {
      reply = reads.one(namespace.keyOf(key), GetRequest.newBuilder(), context);
    } catch (PannierException error) {
      return missAfter(error);
    }
    try {
      return answer(key, reply, List.of());
    } catch (CodecFailure error) {
      if (!willFill.getAsBoolean()) {
        throw error;
      }
      return Waits.join(readPast(key, reply, error, List.of(), context));
    }
  }

  /** Like {@link #read}, but returns at once. */
  public CompletableFuture<Read<T>> readLater(String key, boolean willFill) {
    CallContext context = link.fallbackContext();
    return earlierWrites(key).thenCompose(unused -> ask(key, List.of(), willFill, context));
  }

  /** Asks for a key, passing over the values that have these CRCs. */
  private CompletableFuture<Read<T>> ask(
      String key, List<Integer> undecodable, boolean willFill, CallContext context) {
    var options = GetRequest.newBuilder().addAllUndecodable(undecodable);
    return Waits.recover(
        handedOver(reads.oneLater(namespace.keyOf(key), options, context))
            .thenCompose(
                reply -> {
                  try {
                    return completedFuture(answer(key, reply, undecodable));
                  } catch (CodecFailure error) {
                    if (!willFill) {
                      throw error;
                    }
                    return readPast(key, reply, error, undecodable, context);
                  }
                }),
        PannierException.class,
        error -> completedFuture(missAfter(error)));
  }

  /** Asks again after a reply that does not decode, for a miss or for the caller's own shape. */
  private CompletableFuture<Read<T>> readPast(
      String key, GetResponse reply, CodecFailure error, List<Integer> named, CallContext context) {
    namespace.warnOfUndecodable(error);
    if (named.size() == Wanted.MAX_UNDECODABLE) {
      return completedFuture(new Read<>(null, 0, 0, List.of()));
    }
    int crc = Wanted.crcOf(reply.getValue());
    if (named.contains(crc) && Set.copyOf(named).size() == named.size()) {
      // A 0.2.0 sidecar ignores the CRCs, so the copy is invalidated, once, before the next read.
      link.resender.keep(link, List.of(new Name(namespace.name, Scope.KEY, key, true)));
    }
    List<Integer> all = Stream.concat(named.stream(), Stream.of(crc)).toList();
    return ask(key, all, /* willFill= */ true, context);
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
      link.counts.loads.increment();
      return loader.get();
    }
  }

  /** Like {@link #getOrLoad}, but returns at once. The loader is called on another thread. */
  public CompletableFuture<T> getOrLoadLater(String key, Supplier<CompletableFuture<T>> loader) {
    var wanted = new Wanted<>(namespace, optionsOfKey.apply(key));
    wanted.add(key, null);
    if (!wanted.hasPending()) {
      return loads.call(wanted, key, loader);
    }
    CallContext caller = link.fallbackContext();
    Supplier<CompletableFuture<ByteString>> encoding =
        () -> loader.get().thenApply(namespace::encode);
    CompletableFuture<Void> obtained =
        earlierWrites(key).thenCompose(unused -> loads.obtainLater(wanted, key, caller, encoding));
    return handedOver(obtained).thenApply(unused -> wanted.valueOf(key));
  }

  /** Stores a copy after a miss, unless the key has changed since. */
  public void fill(String key, T value, Read<T> miss, boolean waits) {
    if (miss.asOf == 0) {
      return;
    }
    SetRequest request = setOf(key).setRecord(recordOf(key, value)).setAsOf(miss.asOf).build();
    write(
        nameOf(key),
        waits,
        context ->
            onFailure(
                miss.undecodable.isEmpty()
                    ? set(request, context)
                    : replace(request, miss.undecodable, context),
                error -> {
                  warnNotStored(error);
                  return DONE;
                }));
  }

  /**
   * Stores a copy over one that does not decode. It takes a lease for that, since only then does
   * the sidecar keep the old shape for the release that reads it.
   */
  private CompletableFuture<Void> replace(
      SetRequest set, List<Integer> undecodable, CallContext context) {
    var options =
        GetRequest.newBuilder()
            .setWantLease(true)
            .setWhenLoading(WhenLoading.WHEN_LOADING_RETURN)
            .addAllUndecodable(undecodable);
    return reads
        .oneLater(namespace.keyOf(set.getKey()), options, context)
        .thenCompose(
            reply -> {
              if (reply.getLease().isEmpty()) {
                return DONE;
              }
              var leases = new Leases(link, namespace.name, Map.of(set.getKey(), reply));
              leases.fill(set);
              return leases.end(context);
            });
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
        context ->
            Waits.recover(
                set(request, context),
                LimitExceeded.class,
                error -> {
                  warnNotStored(error);
                  return set(removal, context);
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
    CallContext context = link.context();
    earlierWrites(key).join();
    try {
      // The value that refused the Add may expire before it is read.
      while (!add(request, context)) {
        T present = read(key, () -> false).value;
        if (present != null || missedAt != 0) {
          return present != null ? present : value;
        }
      }
      return null;
    } catch (LimitExceeded error) {
      if (!error.isOfSize) {
        throw error;
      }
      warnNotStored(error);
      return readOf(
              key, reads.one(namespace.keyOf(key), GetRequest.newBuilder(), context), List.of())
          .value;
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
        context ->
            send(CacheServiceGrpc.getDeleteMethod(), request, Link.Kind.AT_MOST_ONCE, context)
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
        context -> send(method, request, Link.Kind.IN_ANY_ORDER, context).thenRun(() -> {}));
  }

  /** Makes a write that must end the old value. If it fails, an invalidation is kept instead. */
  private void change(
      Name name,
      boolean waits,
      boolean isRetriedBySidecar,
      Function<CallContext, CompletableFuture<Void>> call) {
    Backlog backlog = link.resender.backlog;
    if (!waits && !backlog.hasRoom(name)) {
      backlog.noteLost(namespace.name, 1, NO_ROOM);
      throw new Unavailable("a change in " + namespace.name + " cannot be sent; " + NO_ROOM);
    }
    link.resender.localLoads.forget(List.of(name));
    write(
        name,
        waits,
        context -> {
          long sentIn = backlog.epoch();
          return onFailure(
              // An invalidation that is still kept would end this later value.
              call.apply(context).thenRun(() -> backlog.settle(List.of(name), sentIn)),
              error -> {
                boolean isAnswer = error instanceof Unavailable && !(error instanceof Unreachable);
                keep(name, isRetriedBySidecar && isAnswer, sentIn, error);
                return DONE;
              });
        });
  }

  private void keep(Name name, boolean isHeld, long sentIn, PannierException error) {
    if (!link.resender.backlog.addIfRoom(name, isHeld, sentIn)) {
      link.resender.backlog.noteLost(namespace.name, 1, NO_ROOM);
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
  private void write(
      Name name, boolean waits, Function<CallContext, CompletableFuture<Void>> call) {
    if (link.target.isOff) {
      return;
    }
    CallContext context = link.fallbackContext();
    if (waits) {
      Waits.join(earlierWrites(name).thenCompose(unused -> call.apply(context)));
      return;
    }
    var ended = new CompletableFuture<Void>();
    jobEnd.noteWrite(ended);
    var unused =
        takeTurn(name, ended)
            // On the event loop, a long line of writes that fail at once needs no deep stack.
            .thenComposeAsync(earlier -> call.apply(context), link.loop)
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

  private boolean add(AddRequest request, CallContext context) {
    Backlog backlog = link.resender.backlog;
    long sentIn = backlog.epoch();
    var method = CacheServiceGrpc.getAddMethod();
    boolean isAdded =
        link.counts
            .countingErrors(
                () ->
                    Waits.join(
                        store(method, request.getKey(), request.getRecord(), request, context)))
            .getAdded();
    if (isAdded) {
      backlog.settle(List.of(nameOf(request.getKey())), sentIn);
    }
    return isAdded;
  }

  private CompletableFuture<Void> set(SetRequest request, CallContext context) {
    return store(
            CacheServiceGrpc.getSetMethod(),
            request.getKey(),
            request.getRecord(),
            request,
            context)
        .thenRun(() -> {});
  }

  /** Sends a value. One that is too large is only reported. */
  private <Q, R> CompletableFuture<R> store(
      MethodDescriptor<Q, R> method,
      String text,
      CacheRecord record,
      Q request,
      CallContext context) {
    var key = new Key(namespace.name, text);
    return link.callLater(
        Link.Kind.AT_MOST_ONCE,
        context,
        connection -> {
          if (!TooLarge.isPastLimit(key, record, connection.limits)) {
            return connection.call(method, request, context);
          }
          return connection
              .call(CacheServiceGrpc.getFillMethod(), TooLarge.reportOf(key, record), context)
              .thenCompose(
                  unused ->
                      CompletableFuture.failedFuture(
                          link.tooLarge.count(key, record, connection.limits)));
        });
  }

  private <Q, R> CompletableFuture<R> send(
      MethodDescriptor<Q, R> method, Q request, Link.Kind kind, CallContext context) {
    return link.callLater(kind, context, connection -> connection.call(method, request, context));
  }

  /** Handles an outage or a limit. A mistake, such as an unknown namespace, reaches the caller. */
  private <R> CompletableFuture<R> onFailure(
      CompletableFuture<R> call, Function<PannierException, CompletableFuture<R>> handler) {
    return Waits.recover(
        call,
        PannierException.class,
        error -> {
          link.counts.errors.increment();
          return error instanceof InvalidRequest
              ? CompletableFuture.failedFuture(error)
              : handler.apply(error);
        });
  }

  /** Keeps what follows a future off the event loop, and off the threads of other requests. */
  private static <R> CompletableFuture<R> handedOver(CompletableFuture<R> future) {
    return future.whenCompleteAsync((result, error) -> {}, Threads.CALLBACKS);
  }

  private Read<T> answer(String key, GetResponse reply, List<Integer> undecodable) {
    hasWarnedOfReads.set(false);
    return readOf(key, reply, undecodable);
  }

  private Read<T> readOf(String key, GetResponse reply, List<Integer> undecodable) {
    T value = namespace.valueOf(key, reply).orElse(null);
    return new Read<>(
        value, reply.getUnsure() ? 0 : reply.getAsOf(), reply.getMissedAt(), undecodable);
  }

  /** Takes a failed read for an unsure miss, unless the fault is the caller's. */
  private Read<T> missAfter(PannierException error) {
    if (error instanceof CodecFailure) {
      throw error;
    }
    link.counts.errors.increment();
    if (error instanceof InvalidRequest) {
      throw error;
    }
    link.counts.fallbacks.increment();
    warnOfReads(error);
    return new Read<>(null, 0, 0, List.of());
  }

  private void warnOfReads(PannierException error) {
    if (!hasWarnedOfReads.getAndSet(true)) {
      LOG.log(WARNING, "reads in {0} count as misses: {1}", namespace.name, error.getMessage());
    }
  }

  private void warnNotStored(PannierException error) {
    if (error.isOfSize) {
      link.tooLarge.warn(namespace.name, error);
    } else {
      LOG.log(WARNING, "a value in {0} was not stored: {1}", namespace.name, error.getMessage());
    }
  }

  private SetRequest.Builder setOf(String key) {
    return SetRequest.newBuilder().setNamespace(namespace.name).setKey(Names.checked(key));
  }

  private CacheRecord.Builder recordOf(String key, T value) {
    return optionsOfKey.apply(key).toRecord().setValue(namespace.encode(value));
  }

  private Name nameOf(String key) {
    return new Name(namespace.name, Scope.KEY, key, /* copiesOnly= */ false);
  }
}
