package io.pannier;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.CompletableFuture.completedFuture;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.google.protobuf.ByteString;
import io.grpc.Deadline;
import io.grpc.Status;
import io.pannier.PannierException.DeadlineExceeded;
import io.pannier.PannierException.Unreachable;
import io.pannier.v1.Absence;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.Failure;
import io.pannier.v1.FillRequest;
import io.pannier.v1.FillResponse;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.Outcome;
import io.pannier.v1.RenewLeasesRequest;
import io.pannier.v1.WhenLoading;
import java.time.Duration;
import java.util.Optional;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Supplier;

/**
 * Cache-aside: the caller that is given a key's lease loads it, and the others wait.
 *
 * <p>The first request never waits for a load, so its short timeout tells a sidecar that is away
 * from a load that is slow.
 */
final class Loads {
  private static final System.Logger LOG = System.getLogger("io.pannier");

  /** One renewal may be lost before the lease runs out. */
  private static final int RENEWALS_PER_LEASE = 3;

  private static final Failure GAVE_UP =
      Failure.newBuilder()
          .setCode(Status.Code.UNKNOWN.value())
          .setMessage("the loader gave its lease back")
          .build();

  static final Failure TOO_LARGE =
      Failure.newBuilder()
          .setCode(Status.Code.RESOURCE_EXHAUSTED.value())
          .setMessage("the value is too large to send")
          .build();

  private final Link link;
  private final Reads reads;
  private final Duration loadTimeout;

  Loads(Link link, Reads reads, Duration loadTimeout) {
    this.link = link;
    this.reads = reads;
    this.loadTimeout = loadTimeout;
  }

  static Optional<ByteString> valueOf(GetResponse reply) {
    return reply.getOutcome() == Outcome.OUTCOME_FOUND
        ? Optional.of(reply.getValue())
        : Optional.empty();
  }

  static FillRequest.Builder givingBack(String namespace, String key, GetResponse leased) {
    return FillRequest.newBuilder()
        .setNamespace(namespace)
        .setKey(key)
        .setLease(leased.getLease())
        .setFailure(GAVE_UP);
  }

  <E extends Exception> Optional<ByteString> obtain(
      Key key, WriteOptions options, Loader<Optional<ByteString>, E> loader) throws E {
    Loader<Optional<ByteString>, E> uncached =
        text -> {
          try (var unused = RunningLoad.enter(key, options)) {
            return loader.load(text);
          }
        };
    if (link.target.isOff || RunningLoad.isLoading(key)) {
      return uncached.load(key.text());
    }
    Optional<GetResponse> reply = ask(key);
    if (reply.isEmpty()) {
      return link.resender.localLoads.load(key, uncached, Waits.after(loadTimeout));
    }
    link.resender.localLoads.forget(key);
    return reply.get().getLease().isEmpty()
        ? valueOf(reply.get())
        : loadLeased(key, reply.get(), options, loader);
  }

  /**
   * Like {@link #obtain}, but no thread waits. The loader is called on {@link Threads#CALLBACKS}.
   */
  CompletableFuture<Optional<ByteString>> obtainLater(
      Key key, WriteOptions options, Supplier<CompletableFuture<ByteString>> loader) {
    Supplier<CompletableFuture<Optional<ByteString>>> load =
        () ->
            completedFuture(null)
                .thenComposeAsync(
                    unused -> RunningLoad.call(key, options, loader), Threads.CALLBACKS)
                .thenApply(Optional::of);
    LocalLoads localLoads = link.resender.localLoads;
    Deadline loadDeadline = Waits.after(loadTimeout);
    CompletableFuture<GetResponse> asked =
        reads
            .oneLater(key, leasing(WhenLoading.WHEN_LOADING_RETURN), link.deadline())
            .thenCompose(
                reply -> outwait(key, reply, WhenLoading.WHEN_LOADING_UNSPECIFIED, loadDeadline));
    return Waits.recover(asked, PannierException.class, Loads::noAnswer)
        .thenCompose(
            reply -> {
              if (reply == null) {
                return localLoads.loadLater(key, load, loadTimeout);
              }
              localLoads.forget(key);
              return reply.getLease().isEmpty()
                  ? completedFuture(valueOf(reply))
                  : loadLeasedLater(key, reply, options, load);
            });
  }

  private static CompletableFuture<GetResponse> noAnswer(PannierException error) {
    if (error instanceof PannierException.InvalidRequest) {
      throw error;
    }
    return completedFuture(null);
  }

  /** Asks again for as long as another caller is loading the key. */
  private CompletableFuture<GetResponse> outwait(
      Key key, GetResponse reply, WhenLoading whenLoading, Deadline deadline) {
    return isLoadingElsewhere(reply)
        ? reads
            .oneLater(key, leasing(whenLoading), deadline)
            .thenCompose(next -> outwait(key, next, WhenLoading.WHEN_LOADING_WAIT, deadline))
        : completedFuture(reply);
  }

  private CompletableFuture<Optional<ByteString>> loadLeasedLater(
      Key key,
      GetResponse leased,
      WriteOptions options,
      Supplier<CompletableFuture<Optional<ByteString>>> load) {
    FillRequest.Builder fill = givingBack(key.namespace(), key.text(), leased);
    Future<?> renewing = keepRenewing(key, leased);
    CompletableFuture<Optional<ByteString>> loaded = load.get();
    return loaded
        .thenAccept(value -> fill.setRecord(options.toRecord().setValue(value.orElseThrow())))
        .handle((unused, error) -> renewing.cancel(false))
        .thenCompose(unused -> sendLater(fill))
        .thenCompose(unused -> loaded)
        .exceptionallyCompose(
            error ->
                leased.getOutcome() == Outcome.OUTCOME_FOUND
                    ? completedFuture(afterFailedRefresh(key, leased, error))
                    : CompletableFuture.failedFuture(error));
  }

  /** Returns an answer or a lease, or nothing if the sidecar is away. */
  private Optional<GetResponse> ask(Key key) {
    GetResponse reply;
    try {
      reply = ask(key, WhenLoading.WHEN_LOADING_RETURN, link.deadline());
    } catch (Unreachable | DeadlineExceeded error) {
      return Optional.empty();
    }
    Deadline deadline = Waits.after(loadTimeout);
    try {
      var whenLoading = WhenLoading.WHEN_LOADING_UNSPECIFIED;
      while (isLoadingElsewhere(reply)) {
        reply = ask(key, whenLoading, deadline);
        whenLoading = WhenLoading.WHEN_LOADING_WAIT;
      }
      return Optional.of(reply);
    } catch (Unreachable error) {
      return Optional.empty();
    } catch (DeadlineExceeded error) {
      throw new DeadlineExceeded("another caller's load outlasted loadTimeout");
    }
  }

  private GetResponse ask(Key key, WhenLoading whenLoading, Deadline deadline) {
    return reads.one(key, leasing(whenLoading), deadline);
  }

  private static GetRequest.Builder leasing(WhenLoading whenLoading) {
    return GetRequest.newBuilder().setWantLease(true).setWhenLoading(whenLoading);
  }

  private static boolean isLoadingElsewhere(GetResponse reply) {
    return reply.getLease().isEmpty()
        && reply.getOutcome() != Outcome.OUTCOME_FOUND
        && reply.getOutcome() != Outcome.OUTCOME_NOT_FOUND;
  }

  private <E extends Exception> Optional<ByteString> loadLeased(
      Key key, GetResponse leased, WriteOptions options, Loader<Optional<ByteString>, E> loader)
      throws E {
    FillRequest.Builder fill = givingBack(key.namespace(), key.text(), leased);
    Future<?> renewing = keepRenewing(key, leased);
    try (var running = RunningLoad.enter(key, options)) {
      Optional<ByteString> value = loader.load(key.text());
      if (value.isPresent()) {
        fill.setRecord(running.terms.setValue(value.get()));
      } else if (running.terms.getTagsCount() > 0) {
        fill.setAbsent(Absence.newBuilder().addAllTags(running.terms.getTagsList()));
      } else {
        // Nobody has said which tags concern the key, so any tag must end its "not found".
        fill.setNotFound(true);
      }
      return value;
    } catch (Exception error) {
      if (leased.getOutcome() != Outcome.OUTCOME_FOUND || isCancellation(error)) {
        throw error;
      }
      return afterFailedRefresh(key, leased, error);
    } finally {
      renewing.cancel(false);
      send(fill);
    }
  }

  private static Optional<ByteString> afterFailedRefresh(
      Key key, GetResponse leased, Throwable error) {
    LOG.log(WARNING, "a refresh in " + key.namespace() + " failed; serving what is cached", error);
    return valueOf(leased);
  }

  private static boolean isCancellation(Exception error) {
    return error instanceof InterruptedException
        || error instanceof CancellationException
        || Thread.currentThread().isInterrupted();
  }

  private Future<?> keepRenewing(Key key, GetResponse leased) {
    var request =
        RenewLeasesRequest.newBuilder()
            .setNamespace(key.namespace())
            .putLeases(key.text(), leased.getLease())
            .build();
    var method = CacheServiceGrpc.getRenewLeasesMethod();
    var isLost = new AtomicBoolean();
    Runnable renew =
        () -> {
          if (isLost.get()) {
            // This ends the repeats, which a future that never completes would keep for ever.
            throw new CancellationException("the lease has ended");
          }
          // A renewal that fails is made up for by the next.
          var unused =
              link.connect()
                  .thenCompose(connection -> connection.call(method, request, link.deadline()))
                  .thenAccept(reply -> isLost.set(reply.getLostKeysCount() > 0));
        };
    long every = Math.max(leased.getLeaseTtlMs() / RENEWALS_PER_LEASE, 1);
    return link.loop.scheduleWithFixedDelay(renew, every, every, MILLISECONDS);
  }

  /** The caller has its value either way. An interrupted one must still give its lease back. */
  private void send(FillRequest.Builder fill) {
    boolean wasInterrupted = Thread.interrupted();
    Deadline deadline = link.deadline();
    try {
      // A copy, so that an interrupt ends only the wait and not the fill.
      link.call(
          Link.Kind.REPEATABLE, deadline, connection -> start(fill, connection, deadline).copy());
    } catch (PannierException | IllegalStateException error) {
      warnNotCached(fill, error);
    } finally {
      if (wasInterrupted) {
        Thread.currentThread().interrupt();
      }
    }
  }

  private CompletableFuture<FillResponse> sendLater(FillRequest.Builder fill) {
    Deadline deadline = link.deadline();
    return Waits.recover(
        link.callLater(
            Link.Kind.REPEATABLE, deadline, connection -> start(fill, connection, deadline)),
        RuntimeException.class,
        error -> {
          warnNotCached(fill, error);
          return completedFuture(null);
        });
  }

  private static CompletableFuture<FillResponse> start(
      FillRequest.Builder fill, Connection connection, Deadline deadline) {
    if (fill.build().getSerializedSize() > connection.limits.getMaxMessageBytes()) {
      LOG.log(WARNING, "a value in {0} is past limits.max_message_bytes", fill.getNamespace());
      fill.setFailure(TOO_LARGE);
    }
    return connection.call(CacheServiceGrpc.getFillMethod(), fill.build(), deadline);
  }

  private static void warnNotCached(FillRequest.Builder fill, Exception error) {
    LOG.log(WARNING, "a load in {0} was not cached: {1}", fill.getNamespace(), error.getMessage());
  }
}
