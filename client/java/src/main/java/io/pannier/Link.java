package io.pannier;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.Deadline;
import io.grpc.netty.shaded.io.netty.channel.EventLoop;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.nio.NioEventLoopGroup;
import io.grpc.netty.shaded.io.netty.util.concurrent.DefaultThreadFactory;
import io.pannier.PannierException.Unreachable;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.function.Function;

/** A client's tie to its sidecar: calls that wait for it, and that outlive a connection. */
final class Link implements AutoCloseable {
  private static final long RETRY_MILLIS = 10;

  /** What a call needs, beyond a connection. */
  enum Kind {
    /** It neither reads nor stores a value, so it need not wait for kept invalidations. */
    IN_ANY_ORDER,
    /** It follows the kept invalidations, and does no harm if it is carried out twice. */
    REPEATABLE,
    /** It follows the kept invalidations, and is never sent twice. */
    AT_MOST_ONCE
  }

  final Target target;
  final Resender resender;
  final EventLoop loop;
  private final Duration timeout;
  private final Duration connectWait;

  /** It waits for the sidecar on behalf of the callers that must not block, oldest first. */
  private final Executor waiter = Threads.pool("pannier-waiter", 1);

  private volatile Connection current;

  /** Until when calls wait for a sidecar that is away. Null while it is there. */
  private volatile Deadline patience;

  private CompletableFuture<Connection> attempt;
  private boolean isClosed;

  // grpc-java 1.80 has Netty 4.1, which lacks this group's successor and its own next().
  @SuppressWarnings("deprecation")
  Link(Target target, Resender resender, Duration timeout, Duration connectWait) {
    this.target = target;
    this.resender = resender;
    this.timeout = timeout;
    this.connectWait = connectWait;
    EventLoopGroup group = new NioEventLoopGroup(1, new DefaultThreadFactory("pannier", true));
    loop = group.next();
  }

  Deadline deadline() {
    return Waits.after(timeout);
  }

  long moment() {
    Connection connection = current;
    return connection == null || connection.stamps == null ? 0 : connection.stamps.moment();
  }

  <R> R call(Kind kind, Deadline deadline, Function<Connection, CompletableFuture<R>> start) {
    for (boolean isRepeat = false; ; isRepeat = true) {
      Connection connection = readyFor(kind, deadline);
      try {
        return Waits.await(start.apply(connection), deadline);
      } catch (Unreachable error) {
        connection.retire();
        if (kind == Kind.AT_MOST_ONCE) {
          throw unreachable(error);
        }
        // One failure only shows that the connection was old.
        if (isRepeat) {
          pause(error, deadline);
        }
      }
    }
  }

  /** Like {@link #call}, but returns at once. Its future may complete on the event loop. */
  <R> CompletableFuture<R> callLater(
      Kind kind, Deadline deadline, Function<Connection, CompletableFuture<R>> start) {
    return callLater(kind, deadline, start, kind != Kind.AT_MOST_ONCE);
  }

  private <R> CompletableFuture<R> callLater(
      Kind kind,
      Deadline deadline,
      Function<Connection, CompletableFuture<R>> start,
      boolean mayRepeat) {
    Connection known = current;
    Deadline readyBy = deadline.minimum(deadline());
    CompletableFuture<Connection> ready =
        known != null && known.isUsable() && !mustResend(kind)
            ? CompletableFuture.completedFuture(known)
            : CompletableFuture.supplyAsync(() -> readyFor(kind, readyBy), waiter);
    return ready.thenCompose(
        connection ->
            Waits.recover(
                Waits.within(start.apply(connection), deadline, loop),
                Unreachable.class,
                error -> {
                  connection.retire();
                  if (!mayRepeat) {
                    throw unreachable(error);
                  }
                  return callLater(kind, deadline, start, false);
                }));
  }

  /** Returns a connection, once the kept invalidations that the call must follow are sent. */
  private Connection readyFor(Kind kind, Deadline deadline) {
    Connection connection = connection(deadline);
    if (!mustResend(kind)) {
      return connection;
    }
    resender.send(this, deadline, false);
    return connection(deadline);
  }

  private boolean mustResend(Kind kind) {
    return kind != Kind.IN_ANY_ORDER && resender.backlog.hasUnsent();
  }

  Connection connection(Deadline deadline) {
    Connection connection = current;
    while (connection == null || !connection.isUsable()) {
      try {
        return Waits.await(connect().copy(), deadline);
      } catch (Unreachable error) {
        pause(error, deadline);
      }
    }
    return connection;
  }

  /** Gives the connection, or one attempt to make it, which all callers share. */
  synchronized CompletableFuture<Connection> connect() {
    if (isClosed) {
      throw new IllegalStateException("the client is closed");
    }
    if (attempt == null
        || attempt.isCompletedExceptionally()
        || (attempt.isDone() && !current.isUsable())) {
      attempt = Connection.open(target, loop, deadline()).thenApply(this::adopt);
    }
    return attempt;
  }

  @Override
  public synchronized void close() {
    isClosed = true;
    if (attempt != null) {
      var unused = attempt.thenAccept(Connection::close);
    }
    // The quiet second lets the calls under way hear that they have ended.
    var unused = loop.parent().shutdownGracefully(1, 5, SECONDS);
  }

  private Connection adopt(Connection connection) {
    resender.backlog.noteReconnect();
    patience = null;
    current = connection;
    return connection;
  }

  /** Once the sidecar has been away for {@code connectWait}, calls fail with no wait at all. */
  private void pause(Unreachable error, Deadline deadline) {
    Deadline until = patience;
    if (until == null) {
      until = Waits.after(connectWait);
      patience = until;
    }
    if (deadline.minimum(until).timeRemaining(MILLISECONDS) <= RETRY_MILLIS) {
      throw unreachable(error);
    }
    Waits.sleep(RETRY_MILLIS);
  }

  private Unreachable unreachable(Unreachable error) {
    return new Unreachable("no sidecar answers at " + target.address + ": " + error.getMessage());
  }
}
