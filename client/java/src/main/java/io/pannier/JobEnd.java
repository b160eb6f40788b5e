package io.pannier;

import static java.lang.System.Logger.Level.DEBUG;

import io.grpc.Deadline;
import java.time.Duration;
import java.util.Arrays;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Fails a process that ends while an adapter's eviction has not reached Redis.
 *
 * <p>An adapter only warns of such a failure, so a job would otherwise exit with 0 and leave the
 * old value cached. Only a halt can change the status of a JVM that is exiting, and a halt ends the
 * application's shutdown hooks too. So it waits for the other threads first.
 */
final class JobEnd {
  private static final System.Logger LOG = System.getLogger("io.pannier");

  /** As long as Spring gives a graceful shutdown. */
  private static final Duration OTHERS_SHUTDOWN = Duration.ofSeconds(30);

  private static final long POLL_MILLIS = 50;
  private static final int FAILURE = 1;

  private final Link link;
  private final Thread hook = Threads.daemon("pannier-job-end", this::atExit);
  private final Set<CompletableFuture<?>> writes = ConcurrentHashMap.newKeySet();
  private final Set<String> namespacesWithKept = ConcurrentHashMap.newKeySet();
  private boolean isWatching;

  JobEnd(Link link) {
    this.link = link;
  }

  synchronized void watch() {
    if (!isWatching) {
      isWatching = true;
      changeHooks(() -> Runtime.getRuntime().addShutdownHook(hook));
    }
  }

  void stopWatchingIfSettled() {
    if (!isOwing()) {
      changeHooks(() -> Runtime.getRuntime().removeShutdownHook(hook));
    }
  }

  /** Takes a write that its caller does not wait for. Its future must not fail. */
  @SuppressWarnings("CollectionUndefinedEquality") // A write is equal only to itself.
  void noteWrite(CompletableFuture<?> write) {
    writes.add(write);
    var unused = write.thenRun(() -> writes.remove(write));
  }

  void noteKept(String namespace) {
    namespacesWithKept.add(namespace);
  }

  void awaitWrites() {
    writes.forEach(CompletableFuture::join);
  }

  private boolean isOwing() {
    return namespacesWithKept.stream().anyMatch(link.resender.backlog::hasAnyOf);
  }

  private void atExit() {
    awaitWrites();
    if (!isOwing()) {
      return;
    }
    link.resender.sendAtExit(link.target);
    Deadline deadline = Waits.after(OTHERS_SHUTDOWN);
    while (isOwing()
        && !deadline.isExpired()
        && Thread.getAllStackTraces().entrySet().stream().anyMatch(JobEnd::isAtWork)) {
      Waits.sleep(POLL_MILLIS);
    }
    if (isOwing()) {
      // The logging system may have shut down already.
      System.err.println(
          "pannier: failing, since evictions did not get through "
              + link.target.address
              + " to Redis, and old values may still be cached");
      Runtime.getRuntime().halt(FAILURE);
    }
  }

  /** The thread that began the exit only waits for the hooks, this one among them. */
  private static boolean isAtWork(Map.Entry<Thread, StackTraceElement[]> thread) {
    return !thread.getKey().isDaemon()
        && Arrays.stream(thread.getValue())
            .noneMatch(frame -> frame.getClassName().equals("java.lang.Shutdown"));
  }

  private static void changeHooks(Runnable change) {
    try {
      change.run();
    } catch (IllegalStateException error) {
      LOG.log(DEBUG, "the JVM is exiting already");
    }
  }
}
