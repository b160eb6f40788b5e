package io.pannier;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.Deadline;
import io.pannier.PannierException.DeadlineExceeded;
import java.time.Duration;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.function.Function;

/**
 * Tells a frozen sidecar from a slow origin or loader, by a request that waits for neither.
 *
 * <p>Probes are sent only while there is a doubt: a call has timed out and nothing has been
 * answered since, or a caller waits for another's load. The pause before a probe and its deadline
 * are each half of the timeout, so such a caller notices a freeze within the timeout.
 */
final class Probe {
  /** One or two may be a pause that is already over. */
  private static final int TIMEOUTS_WHEN_FROZEN = 3;

  private final Function<Deadline, CompletableFuture<?>> send;
  private final ScheduledExecutorService timers;
  private final Duration halfTimeout;
  private final Set<Future<?>> waiters = ConcurrentHashMap.newKeySet();

  /** Since the last answer of any kind. */
  private volatile int timeouts;

  private volatile boolean isUnanswered;
  private boolean isRunning;

  Probe(
      Function<Deadline, CompletableFuture<?>> send,
      ScheduledExecutorService timers,
      Duration timeout) {
    this.send = send;
    this.timers = timers;
    halfTimeout = timeout.dividedBy(2);
  }

  boolean isFrozen() {
    return isUnanswered && timeouts >= TIMEOUTS_WHEN_FROZEN;
  }

  /** It writes nothing while all is well, since every call makes it. */
  void noteAnswer() {
    if (timeouts > 0) {
      clearDoubt();
    }
  }

  synchronized void noteTimeout() {
    timeouts = Math.min(timeouts + 1, TIMEOUTS_WHEN_FROZEN);
    start(Duration.ZERO);
  }

  /** Cancels a request that waits for another's load, if a probe goes unanswered meanwhile. */
  @SuppressWarnings("CollectionUndefinedEquality") // A request is equal only to itself.
  synchronized void watch(CompletableFuture<?> request) {
    waiters.add(request);
    var unused = request.whenComplete((reply, error) -> waiters.remove(request));
    start(halfTimeout);
  }

  private synchronized void clearDoubt() {
    timeouts = 0;
    isUnanswered = false;
  }

  private void start(Duration pause) {
    if (!isRunning && !timers.isShutdown()) {
      isRunning = true;
      var unused = timers.schedule(this::probe, NANOSECONDS.convert(pause), NANOSECONDS);
    }
  }

  private void probe() {
    Deadline deadline = Waits.after(halfTimeout);
    var unused =
        Waits.within(send.apply(deadline), deadline, timers)
            .whenComplete(
                (reply, error) -> {
                  Throwable cause = error instanceof CompletionException ? error.getCause() : error;
                  // A sidecar that has gone is not frozen, and calls find that out by themselves.
                  end(cause instanceof DeadlineExceeded).forEach(waiter -> waiter.cancel(false));
                });
  }

  /** Takes in a probe's result, and returns the waiters that must give up. */
  private synchronized List<Future<?>> end(boolean isLate) {
    isRunning = false;
    if (isLate) {
      isUnanswered = timeouts > 0;
    } else {
      clearDoubt();
    }
    if (timeouts > 0 || !waiters.isEmpty()) {
      start(timeouts > 0 ? Duration.ZERO : halfTimeout);
    }
    return isLate ? List.copyOf(waiters) : List.of();
  }
}
