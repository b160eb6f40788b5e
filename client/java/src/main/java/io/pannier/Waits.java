package io.pannier;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.Deadline;
import java.time.Duration;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeoutException;
import java.util.function.Function;

/** How a caller waits, with a thread or a future. An interrupt cancels a wait, and stays set. */
final class Waits {
  private Waits() {}

  static Deadline after(Duration timeout) {
    return Deadline.after(NANOSECONDS.convert(timeout), NANOSECONDS);
  }

  /** Cancels the future if the wait ends first. Pass a copy of one that others wait for too. */
  static <R> R await(CompletableFuture<R> future, Deadline deadline) {
    try {
      return future.get(deadline.timeRemaining(NANOSECONDS), NANOSECONDS);
    } catch (ExecutionException error) {
      throw causeOf(error);
    } catch (TimeoutException error) {
      return giveUp(future, late());
    } catch (CancellationException byProbe) {
      throw late();
    } catch (InterruptedException error) {
      return giveUp(future, cancellation());
    }
  }

  /** Waits through interrupts, for a future that has its own deadline. */
  static <R> R join(CompletableFuture<R> future) {
    try {
      return future.join();
    } catch (CompletionException error) {
      throw causeOf(error);
    }
  }

  /** Like {@link #await}, with no thread. */
  static <R> CompletableFuture<R> within(
      CompletableFuture<R> future, Deadline deadline, ScheduledExecutorService timers) {
    var timer = deadline.runOnExpiration(() -> future.cancel(false), timers);
    return recover(
        future.whenComplete((result, error) -> timer.cancel(false)),
        CancellationException.class,
        error -> CompletableFuture.failedFuture(late()));
  }

  /** A catch clause for a future. */
  static <R, E extends Throwable> CompletableFuture<R> recover(
      CompletableFuture<R> future, Class<E> kind, Function<E, CompletableFuture<R>> handler) {
    return future.exceptionallyCompose(
        error -> {
          Throwable cause = error instanceof CompletionException ? error.getCause() : error;
          return kind.isInstance(cause)
              ? handler.apply(kind.cast(cause))
              : CompletableFuture.failedFuture(error);
        });
  }

  static void sleep(long millis) {
    try {
      Thread.sleep(millis);
    } catch (InterruptedException error) {
      throw cancellation();
    }
  }

  static CancellationException cancellation() {
    Thread.currentThread().interrupt();
    return new CancellationException("the thread was interrupted");
  }

  private static PannierException late() {
    return new PannierException.DeadlineExceeded("no answer came in time");
  }

  /** An answer that came at the last moment is taken, since it may hold a lease. */
  private static <R> R giveUp(CompletableFuture<R> future, RuntimeException reason) {
    if (future.cancel(false) || future.isCompletedExceptionally()) {
      throw reason;
    }
    return future.join();
  }

  /** The failure was made on the client's own thread, whose stack would tell the caller nothing. */
  private static RuntimeException causeOf(Exception error) {
    return error.getCause().fillInStackTrace() instanceof RuntimeException cause
        ? cause
        : new IllegalStateException(error);
  }
}
