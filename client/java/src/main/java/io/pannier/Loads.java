package io.pannier;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.CompletableFuture.completedFuture;
import static java.util.concurrent.CompletableFuture.failedFuture;

import com.google.protobuf.ByteString;
import io.grpc.Deadline;
import io.pannier.Backlog.Name;
import io.pannier.PannierException.CodecFailure;
import io.pannier.PannierException.DeadlineExceeded;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.Unreachable;
import io.pannier.v1.GetResponse;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;

/**
 * Cache-aside: the caller that is given a key's lease loads it, and the others wait.
 *
 * <p>{@link Wanted} says what each key needs next, and this class does it, with a thread or with
 * futures. A call fills its leases before it asks again, so two batches never wait for each other.
 */
final class Loads {
  private static final System.Logger LOG = System.getLogger("io.pannier");

  private final Link link;
  private final Reads reads;
  private final LocalLoads localLoads;
  private final Duration loadTimeout;

  Loads(Link link, Reads reads, Duration loadTimeout) {
    this.link = link;
    this.reads = reads;
    this.loadTimeout = loadTimeout;
    localLoads = link.resender.localLoads;
  }

  /** Gives each key a value, a "not found" or a failure. Only a batch's keys fail one by one. */
  <E extends Exception> void obtain(
      Wanted<?> wanted, boolean isBatch, BatchLoader<ByteString, E> loader) throws E {
    CallContext caller = link.fallbackContext();
    Deadline loadDeadline = null;
    while (wanted.hasPending()) {
      if (loadDeadline == null && wanted.nextWaits()) {
        loadDeadline = Waits.after(loadTimeout);
      }
      CallContext context = prepare(wanted, caller, loadDeadline);
      try {
        ask(wanted, isBatch, context).forEach((key, reply) -> take(wanted, key, reply));
      } catch (PannierException error) {
        recover(wanted, error, context);
      }
      if (!wanted.leased.isEmpty()) {
        loadLeased(wanted, loader, caller);
      }
    }
    if (!wanted.fallenBack.isEmpty()) {
      localLoads.load(wanted, keys -> loadUncached(wanted, keys, loader), Waits.after(loadTimeout));
    }
    if (!wanted.uncached.isEmpty()) {
      loadUncached(wanted, wanted.uncached, loader);
    }
  }

  /**
   * Like {@link #obtain}, for one key, but no thread waits. The codec and the loader are called on
   * {@link Threads#CALLBACKS}.
   */
  CompletableFuture<Void> obtainLater(
      Wanted<?> wanted,
      String key,
      CallContext caller,
      Supplier<CompletableFuture<ByteString>> loader) {
    Supplier<CompletableFuture<ByteString>> load =
        () ->
            completedFuture(null)
                .thenComposeAsync(unused -> call(wanted, key, loader), Threads.CALLBACKS)
                .thenApplyAsync(
                    value -> {
                      wanted.takeLoaded(key, value);
                      return value;
                    },
                    Threads.CALLBACKS);
    return askLater(wanted, key, caller, Waits.after(loadTimeout))
        .thenCompose(
            unused -> {
              if (!wanted.leased.isEmpty()) {
                return loadLeasedLater(wanted, key, load, caller);
              }
              return wanted.fallenBack.isEmpty()
                  ? completedFuture(null)
                  : localLoads.loadLater(wanted, key, load, loadTimeout);
            })
        .thenCompose(
            unused ->
                wanted.uncached.isEmpty() ? completedFuture(null) : load.get().thenRun(() -> {}));
  }

  /** Calls a loader that gives a future. Only the call counts as the load, not the wait. */
  <R> R call(Wanted<?> wanted, String key, Supplier<R> loader) {
    try (var unused = enter(wanted, List.of(key))) {
      return loader.get();
    }
  }

  /** Readies the next request, and returns its context. */
  private CallContext prepare(Wanted<?> wanted, CallContext caller, Deadline loadDeadline) {
    if (!wanted.toInvalidate.isEmpty()) {
      // What is kept is sent before the next read.
      var keys = Invalidation.ofKeys(wanted.toInvalidate.toArray(String[]::new));
      link.resender.keep(link, Name.allOf(wanted.namespace.name, keys, /* copiesOnly= */ true));
      wanted.toInvalidate.clear();
    }
    return wanted.nextWaits() ? caller.awaitingLoad(loadDeadline) : caller.until(link.deadline());
  }

  private Map<String, GetResponse> ask(Wanted<?> wanted, boolean isBatch, CallContext context) {
    List<String> keys = wanted.nextKeys();
    if (isBatch) {
      return reads.some(wanted.namespace.name, keys, wanted.nextOptions(), context);
    }
    Key key = wanted.namespace.keyOf(keys.get(0));
    return Map.of(key.text(), reads.one(key, wanted.nextOptions(), context));
  }

  private CompletableFuture<Void> askLater(
      Wanted<?> wanted, String key, CallContext caller, Deadline loadDeadline) {
    if (!wanted.hasPending()) {
      return completedFuture(null);
    }
    CallContext context = prepare(wanted, caller, loadDeadline);
    return Waits.recover(
            reads
                .oneLater(wanted.namespace.keyOf(key), wanted.nextOptions(), context)
                .thenAcceptAsync(reply -> take(wanted, key, reply), Threads.CALLBACKS),
            PannierException.class,
            error -> {
              if (error instanceof InvalidRequest) {
                recover(wanted, error, context);
              } else {
                // Only adapters come this way, and they run their method after any outage.
                link.counts.errors.increment();
                fallBack(wanted);
              }
              return completedFuture(null);
            })
        .thenCompose(unused -> askLater(wanted, key, caller, loadDeadline));
  }

  private void take(Wanted<?> wanted, String key, GetResponse reply) {
    localLoads.forget(wanted.namespace.keyOf(key));
    wanted.take(key, reply);
  }

  /** Goes on after a failed request if the loader can make up for it, and otherwise throws. */
  private void recover(Wanted<?> wanted, PannierException error, CallContext context) {
    if (error instanceof InvalidRequest && wanted.takeRefusal()) {
      return;
    }
    link.counts.errors.increment();
    if (!(error instanceof Unreachable || error instanceof DeadlineExceeded)) {
      throw error;
    }
    if (wanted.nextWaits() && context.deadline().isExpired()) {
      throw new DeadlineExceeded("another caller's load outlasted loadTimeout");
    }
    fallBack(wanted);
  }

  private void fallBack(Wanted<?> wanted) {
    wanted.fallBack();
    link.counts.fallbacks.add(wanted.fallenBack.size());
  }

  private <E extends Exception> void loadLeased(
      Wanted<?> wanted, BatchLoader<ByteString, E> loader, CallContext caller) throws E {
    List<String> keys = List.copyOf(wanted.leased.keySet());
    var leases = new Leases(link, wanted.namespace.name, wanted.leased);
    try (var running = enter(wanted, keys)) {
      Map<String, ? extends ByteString> values = loader.load(keys);
      for (String key : keys) {
        leases.fill(key, values.get(key), running.termsOf(key));
        wanted.takeLoaded(key, values.get(key));
      }
    } catch (Exception error) {
      if (isCancellation(error) || !serveCached(wanted, error)) {
        throw error;
      }
    } finally {
      wanted.leased.clear();
      // An interrupted caller must still give its leases back.
      Waits.join(leases.end(caller.until(link.deadline())));
    }
  }

  private CompletableFuture<Void> loadLeasedLater(
      Wanted<?> wanted,
      String key,
      Supplier<CompletableFuture<ByteString>> load,
      CallContext caller) {
    var leases = new Leases(link, wanted.namespace.name, wanted.leased);
    CompletableFuture<Void> loaded =
        load.get().thenAccept(value -> leases.fill(key, value, wanted.options.toRecord()));
    return loaded
        .exceptionally(error -> null)
        .thenCompose(unused -> leases.end(caller.until(link.deadline())))
        .thenCompose(unused -> loaded)
        .exceptionallyComposeAsync(
            error -> serveCached(wanted, error) ? completedFuture(null) : failedFuture(error),
            Threads.CALLBACKS);
  }

  private <E extends Exception> Map<String, ? extends ByteString> loadUncached(
      Wanted<?> wanted, List<String> keys, BatchLoader<ByteString, E> loader) throws E {
    try (var unused = enter(wanted, keys)) {
      Map<String, ? extends ByteString> values = loader.load(List.copyOf(keys));
      keys.forEach(key -> wanted.takeLoaded(key, values.get(key)));
      return values;
    }
  }

  private RunningLoad enter(Wanted<?> wanted, List<String> keys) {
    RunningLoad running = RunningLoad.enter(wanted.namespace.name, keys, wanted.options);
    link.counts.loads.add(keys.size());
    return running;
  }

  /** Answers a failed load with what is cached, if it was only a refresh of values that decode. */
  private static <T> boolean serveCached(Wanted<T> wanted, Throwable error) {
    if (!wanted.leased.values().stream().allMatch(Reads::isFound)) {
      return false;
    }
    Map<String, T> cached = new HashMap<>();
    try {
      wanted.leased.forEach(
          (key, reply) -> cached.put(key, wanted.namespace.decode(key, reply.getValue())));
    } catch (CodecFailure undecodable) {
      return false;
    }
    wanted.found.putAll(cached);
    String namespace = wanted.namespace.name;
    LOG.log(WARNING, "a refresh in " + namespace + " failed; serving what is cached", error);
    return true;
  }

  private static boolean isCancellation(Exception error) {
    return error instanceof InterruptedException
        || error instanceof CancellationException
        || Thread.currentThread().isInterrupted();
  }
}
