package io.pannier;

import static java.lang.System.Logger.Level.DEBUG;
import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.Deadline;
import io.pannier.Backlog.Name;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.Unauthenticated;
import io.pannier.PannierException.Unavailable;
import io.pannier.PannierException.Unreachable;
import io.pannier.v1.CacheServiceGrpc;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;
import java.util.concurrent.locks.ReentrantLock;

/**
 * Sends invalidations, and keeps those that do not get through until the sidecar is back.
 *
 * <p>All the clients of one sidecar in a process share one. Whoever is about to read sends what is
 * kept first. So does a thread, which lives only while something is kept.
 */
final class Resender {
  private static final System.Logger LOG = System.getLogger("io.pannier");
  private static final Map<List<String>, Resender> BY_TARGET = new ConcurrentHashMap<>();

  /** How often the thread looks for the sidecar. */
  private static final Duration POLL = Duration.ofMillis(50);

  /** How often it repeats what a sidecar could not record. Each repeat costs that one a load. */
  private static final Duration REPEAT = Duration.ofSeconds(2);

  /** How long a client's close, and the end of the process, wait for the sidecar. */
  private static final Duration LAST_TRY = Duration.ofSeconds(2);

  private static final Duration THREAD_TIMEOUT = Duration.ofSeconds(5);

  final Backlog backlog = new Backlog();
  final LocalLoads localLoads = new LocalLoads();

  /** If every waiting read sent the same, each would revoke the loads of those before it. */
  private final ReentrantLock turn = new ReentrantLock();

  private boolean hasThread;

  static Resender of(Target target) {
    return BY_TARGET.computeIfAbsent(List.of(target.address, target.token), key -> new Resender());
  }

  /** Returns the consistency token. Unless the request is invalid, a failure keeps it. */
  String invalidate(Link link, String namespace, Invalidation what, boolean copiesOnly) {
    List<Name> names = Name.allOf(namespace, what, copiesOnly);
    if (names.isEmpty() || link.target.isOff) {
      return "";
    }
    localLoads.forget(namespace, what);
    Unavailable unrecorded = null;
    boolean foundRoom = true;
    String token = "";
    try {
      var limits = link.connection(link.deadline()).limits;
      List<List<Name>> parts = Names.split(names, Name::text, limits);
      for (int index = 0; index < parts.size(); index++) {
        // The log is applied in order, so confirming the last part confirms them all.
        boolean waits = what.waitForFleet() && index == parts.size() - 1;
        long sentIn = backlog.epoch();
        try {
          token = call(link, parts.get(index), waits, link.deadline());
        } catch (Unreachable error) {
          throw error;
        } catch (Unavailable error) {
          // Without Redis each part still holds on this pod, so the others are sent too.
          foundRoom &= backlog.addHeld(parts.get(index), sentIn);
          startThread(link.target);
          unrecorded = error;
        }
      }
    } catch (InvalidRequest error) {
      throw error;
    } catch (PannierException error) {
      throw keep(link, namespace, what, copiesOnly)
          ? error
          : error.withNote(Backlog.notKept(namespace));
    } catch (CancellationException error) {
      keep(link, namespace, what, copiesOnly);
      throw error;
    }
    if (unrecorded != null) {
      throw foundRoom ? unrecorded : unrecorded.withNote(Backlog.notKept(namespace));
    }
    return token;
  }

  /** Returns whether all of it found room. */
  boolean keep(Link link, String namespace, Invalidation what, boolean copiesOnly) {
    boolean foundRoom = backlog.addUnsent(Name.allOf(namespace, what, copiesOnly));
    localLoads.forget(namespace, what);
    startThread(link.target);
    return foundRoom;
  }

  /** Returns when the sidecar has applied all that was kept before the call. */
  void send(Link link, Deadline deadline, boolean withHeld) {
    var limits = link.connection(deadline).limits;
    try {
      if (!turn.tryLock(deadline.timeRemaining(NANOSECONDS), NANOSECONDS)) {
        throw new PannierException.DeadlineExceeded("kept invalidations were not sent in time");
      }
    } catch (InterruptedException error) {
      throw Waits.cancellation();
    }
    try {
      long sentIn = backlog.epoch();
      for (List<Name> names : backlog.due(withHeld)) {
        for (List<Name> part : Names.split(names, Name::text, limits)) {
          sendPart(link, part, sentIn, deadline);
        }
      }
    } finally {
      turn.unlock();
    }
  }

  void tryOnceMore(Link link) {
    if (!backlog.isEmpty()) {
      trySend(link, Waits.after(LAST_TRY), true);
    }
  }

  private void trySend(Link link, Deadline deadline, boolean withHeld) {
    try {
      send(link, deadline, withHeld);
    } catch (PannierException | CancellationException error) {
      LOG.log(DEBUG, "kept invalidations were not sent: {0}", error.getMessage());
    }
  }

  private void sendPart(Link link, List<Name> names, long sentIn, Deadline deadline) {
    try {
      call(link, names, false, deadline);
    } catch (Unreachable | Unauthenticated error) {
      throw error;
    } catch (Unavailable error) {
      backlog.hold(names, sentIn);
      return;
    } catch (InvalidRequest error) {
      int half = names.size() / 2;
      if (half > 0) {
        // One bad name refuses the whole request, and must not take the others with it.
        sendPart(link, names.subList(0, half), sentIn, deadline);
        sendPart(link, names.subList(half, names.size()), sentIn, deadline);
        return;
      }
      LOG.log(WARNING, "a kept invalidation was refused: {0}", error.getMessage());
    }
    backlog.settle(names, sentIn);
  }

  private static String call(Link link, List<Name> names, boolean waits, Deadline deadline) {
    var request = Name.requestOf(names).setWaitForFleet(waits).build();
    return link.call(
            Link.Kind.IN_ANY_ORDER,
            deadline,
            connection -> {
              Names.checkFits(names.get(0).text(), connection.limits);
              return connection.call(CacheServiceGrpc.getInvalidateMethod(), request, deadline);
            })
        .getConsistencyToken();
  }

  synchronized void startThread(Target target) {
    if (hasThread) {
      return;
    }
    var atExit = new Thread(() -> sendAtExit(target), "pannier-exit");
    try {
      Runtime.getRuntime().addShutdownHook(atExit);
    } catch (IllegalStateException error) {
      LOG.log(WARNING, "the JVM is exiting, so a kept invalidation may be lost");
    }
    var thread = new Thread(() -> run(target, atExit), "pannier-resender");
    thread.setDaemon(true);
    thread.start();
    hasThread = true;
  }

  /** It has a link of its own, since it outlives the client that kept something. */
  private void run(Target target, Thread atExit) {
    try (var link = new Link(target, this, THREAD_TIMEOUT, Duration.ZERO)) {
      Deadline repeatAt = Waits.after(REPEAT);
      while (isThreadNeeded()) {
        // Some frameworks interrupt the threads that they find, but this one's work must go on.
        var unused = Thread.interrupted();
        LockSupport.parkNanos(POLL.toNanos());
        boolean withHeld = repeatAt.isExpired();
        if (withHeld) {
          repeatAt = Waits.after(REPEAT);
        }
        trySend(link, link.deadline(), withHeld);
      }
    }
    try {
      Runtime.getRuntime().removeShutdownHook(atExit);
    } catch (IllegalStateException error) {
      LOG.log(DEBUG, "the JVM is exiting, and nothing is kept");
    }
  }

  private synchronized boolean isThreadNeeded() {
    hasThread = !backlog.isEmpty();
    return hasThread;
  }

  void sendAtExit(Target target) {
    try (var link = new Link(target, this, LAST_TRY, LAST_TRY)) {
      tryOnceMore(link);
    }
    if (backlog.hasUnsent()) {
      // The logging system may have shut down already.
      System.err.println(
          "pannier: exiting with invalidations that " + target.address + " never got");
    }
  }
}
