package io.pannier;

import static java.lang.System.Logger.Level.DEBUG;
import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.Deadline;
import io.grpc.Status;
import io.pannier.Backlog.Name;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.Unauthenticated;
import io.pannier.PannierException.Unavailable;
import io.pannier.PannierException.Unreachable;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.InvalidateRequest;
import io.pannier.v1.InvalidateResponse;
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
  String invalidate(Link link, List<Name> names, boolean waitForFleet) {
    if (names.isEmpty() || link.target.isOff) {
      return "";
    }
    String namespace = names.get(0).namespace();
    localLoads.forget(names);
    Unavailable unrecorded = null;
    boolean foundRoom = true;
    String token = "";
    try {
      var limits = link.connection(link.context()).limits;
      List<List<Name>> parts = Names.split(names, Name::size, limits);
      for (int index = 0; index < parts.size(); index++) {
        // The log is applied in order, so confirming the last part confirms them all.
        boolean waits = waitForFleet && index == parts.size() - 1;
        long sentIn = backlog.epoch();
        try {
          var request = Name.requestOf(parts.get(index)).setWaitForFleet(waits).build();
          token = call(link, request, link.context()).getConsistencyToken();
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
      throw keep(link, names) ? error : error.withNote(Backlog.notKept(namespace));
    } catch (CancellationException error) {
      keep(link, names);
      throw error;
    }
    if (unrecorded != null) {
      throw foundRoom ? unrecorded : unrecorded.withNote(Backlog.notKept(namespace));
    }
    return token;
  }

  /** Takes names of one namespace, and returns whether all of them found room. */
  boolean keep(Link link, List<Name> names) {
    boolean foundRoom = backlog.addUnsent(names);
    localLoads.forget(names);
    startThread(link.target);
    return foundRoom;
  }

  /** Returns when the sidecar has applied all that was kept before the call. */
  void send(Link link, CallContext context, boolean withHeld) {
    var limits = link.connection(context).limits;
    try {
      if (!turn.tryLock(context.deadline().timeRemaining(NANOSECONDS), NANOSECONDS)) {
        link.probe.noteTimeout();
        throw new PannierException.DeadlineExceeded("kept invalidations were not sent in time");
      }
    } catch (InterruptedException error) {
      throw Waits.cancellation();
    }
    try {
      long sentIn = backlog.epoch();
      for (List<Name> names : backlog.due(withHeld)) {
        for (List<Name> part : Names.split(names, Name::size, limits)) {
          sendPart(link, part, sentIn, context);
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
      send(link, CallContext.untraced(deadline), withHeld);
    } catch (PannierException | CancellationException error) {
      LOG.log(DEBUG, "kept invalidations were not sent: {0}", error.getMessage());
    }
  }

  private void sendPart(Link link, List<Name> names, long sentIn, CallContext context) {
    String namespace = names.get(0).namespace();
    try {
      var request = Name.requestOf(names).setSkipInvalid(true).build();
      int skipped = call(link, request, context).getSkippedCount();
      if (skipped > 0) {
        backlog.noteLost(namespace, skipped, "a key or tag is empty or too long");
      }
    } catch (Unreachable | Unauthenticated error) {
      throw error;
    } catch (Unavailable error) {
      backlog.hold(names, sentIn);
      return;
    } catch (InvalidRequest error) {
      if (names.size() > 1 && error.code == Status.Code.INVALID_ARGUMENT) {
        // A 0.2.0 sidecar refuses them all for one bad name.
        names.forEach(name -> sendPart(link, List.of(name), sentIn, context));
        return;
      }
      backlog.noteLost(namespace, names.size(), error.getMessage());
    }
    backlog.settle(names, sentIn);
  }

  private static InvalidateResponse call(
      Link link, InvalidateRequest request, CallContext context) {
    return link.call(
        Link.Kind.IN_ANY_ORDER,
        context,
        connection -> {
          if (request.getSerializedSize() > connection.limits.getMaxMessageBytes()) {
            throw new InvalidRequest("a key or tag is past limits.max_message_bytes");
          }
          return connection.call(CacheServiceGrpc.getInvalidateMethod(), request, context);
        });
  }

  synchronized void startThread(Target target) {
    if (hasThread) {
      return;
    }
    var atExit = new Thread(() -> sendAtExit(target), "pannier-exit");
    try {
      Runtime.getRuntime().addShutdownHook(atExit);
    } catch (IllegalStateException error) {
      LOG.log(
          WARNING,
          "the JVM is exiting, so kept invalidations in {0} may be lost",
          backlog.namespacesWithUnsent());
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
    for (String namespace : backlog.namespacesWithUnsent()) {
      // The logging system may have shut down already.
      System.err.printf(
          "pannier: invalidations in %s are lost at exit, since %s never got them%n",
          namespace, target.address);
    }
  }
}
