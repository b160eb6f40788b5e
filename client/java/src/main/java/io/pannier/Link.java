package io.pannier;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.Deadline;
import io.grpc.MethodDescriptor;
import io.grpc.netty.shaded.io.netty.channel.EventLoop;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.nio.NioEventLoopGroup;
import io.grpc.netty.shaded.io.netty.util.concurrent.DefaultThreadFactory;
import io.pannier.CallContext.Patience;
import io.pannier.PannierException.DeadlineExceeded;
import io.pannier.PannierException.Unreachable;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.DescribeRequest;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.function.Function;

/** A client's tie to its sidecar: calls that wait for it, and that outlive a connection. */
final class Link implements AutoCloseable {
  private static final long RETRY_MILLIS = 10;

  // A sidecar that has gone is waited for during connectWait divided by one of these.
  private static final int RESTART_DIVISOR = 2;
  private static final int FALLBACK_DIVISOR = 8;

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
  final Probe probe;
  final Stats.Counts counts = new Stats.Counts();
  final TooLarge tooLarge = new TooLarge(counts, this::renewLimits);
  private final Duration timeout;
  private final Duration connectWait;

  /** It waits for the sidecar on behalf of the callers that must not block, oldest first. */
  private final Executor waiter = Threads.pool("pannier-waiter", 1);

  /** Null until a sidecar has answered. */
  private volatile Connection current;

  /** When a call first found the sidecar away. Null while it is there. */
  private volatile Deadline awaySince;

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
    probe = new Probe(this::describe, loop, timeout);
  }

  Deadline deadline() {
    return Waits.after(timeout);
  }

  /** Returns the context of a call that begins now, and that fails without the sidecar. */
  CallContext context() {
    return new CallContext(deadline(), Patience.NEEDS_SIDECAR, Tracing.traceparent());
  }

  /** Like {@link #context}, for a call that can do without the sidecar. */
  CallContext fallbackContext() {
    return new CallContext(deadline(), Patience.FALLS_BACK, Tracing.traceparent());
  }

  long moment() {
    Connection connection = current;
    return connection == null || connection.stamps == null ? 0 : connection.stamps.moment();
  }

  /** If there is no connection it starts one, so an idle client sees its sidecar come back. */
  synchronized boolean isConnected() {
    if (isClosed || target.isOff) {
      return false;
    }
    CompletableFuture<Connection> latest = connect();
    return latest.isDone() && !latest.isCompletedExceptionally() && !probe.isFrozen();
  }

  <Q, R> R call(Kind kind, CallContext context, MethodDescriptor<Q, R> method, Q request) {
    return call(kind, context, connection -> connection.call(method, request, context));
  }

  <R> R call(Kind kind, CallContext context, Function<Connection, CompletableFuture<R>> start) {
    for (boolean isRepeat = false; ; isRepeat = true) {
      Connection connection = readyFor(kind, context);
      try {
        R reply = Waits.await(watched(start.apply(connection), context), context.deadline());
        probe.noteAnswer();
        return reply;
      } catch (Unreachable error) {
        connection.retire();
        if (kind == Kind.AT_MOST_ONCE) {
          throw unreachable(error.getMessage());
        }
        // One failure only shows that the connection was old.
        if (isRepeat) {
          pause(error, context);
        }
      } catch (PannierException error) {
        throw noted(error, context);
      }
    }
  }

  /** Like {@link #call}, but returns at once. Its future may complete on the event loop. */
  <R> CompletableFuture<R> callLater(
      Kind kind, CallContext context, Function<Connection, CompletableFuture<R>> start) {
    return callLater(kind, context, start, kind != Kind.AT_MOST_ONCE);
  }

  private <R> CompletableFuture<R> callLater(
      Kind kind,
      CallContext context,
      Function<Connection, CompletableFuture<R>> start,
      boolean mayRepeat) {
    Connection known = current;
    CallContext bounded = withinTimeout(context);
    CompletableFuture<Connection> ready =
        known != null && known.isUsable() && !mustResend(kind) && !probe.isFrozen()
            ? CompletableFuture.completedFuture(known)
            : CompletableFuture.supplyAsync(() -> readyFor(kind, bounded), waiter);
    return ready.thenCompose(
        connection ->
            Waits.recover(
                Waits.within(watched(start.apply(connection), context), context.deadline(), loop)
                    .thenApply(
                        reply -> {
                          probe.noteAnswer();
                          return reply;
                        }),
                PannierException.class,
                error -> {
                  if (!(error instanceof Unreachable)) {
                    throw noted(error, context);
                  }
                  connection.retire();
                  if (!mayRepeat) {
                    throw unreachable(error.getMessage());
                  }
                  return callLater(kind, context, start, false);
                }));
  }

  private <R> CompletableFuture<R> watched(CompletableFuture<R> request, CallContext context) {
    if (context.patience() == Patience.AWAITS_LOAD) {
      probe.watch(request);
    }
    return request;
  }

  /** Tells the probe of a request's failure, and returns the error for its caller. */
  private PannierException noted(PannierException error, CallContext context) {
    if (!(error instanceof DeadlineExceeded)) {
      probe.noteAnswer();
      return error;
    }
    if (context.patience() != Patience.AWAITS_LOAD) {
      probe.noteTimeout();
      return error;
    }
    // Only the probe ends such a wait early.
    return context.deadline().isExpired() ? error : frozen();
  }

  /** Returns a connection, once the kept invalidations that the call must follow are sent. */
  private Connection readyFor(Kind kind, CallContext context) {
    Connection connection = connection(context);
    if (!mustResend(kind)) {
      return connection;
    }
    resender.send(this, withinTimeout(context), false);
    return connection(context);
  }

  private boolean mustResend(Kind kind) {
    return kind != Kind.IN_ANY_ORDER && resender.backlog.hasUnsent();
  }

  /** The long deadline of a wait for a load does not hold for what comes before that wait. */
  private CallContext withinTimeout(CallContext context) {
    return context.patience() == Patience.AWAITS_LOAD
        ? new CallContext(deadline(), Patience.FALLS_BACK, context.traceparent())
        : context;
  }

  Connection connection(CallContext context) {
    if (probe.isFrozen()) {
      throw frozen();
    }
    Connection connection = current;
    while (connection == null || !connection.isUsable()) {
      try {
        return Waits.await(connect().copy(), context.deadline());
      } catch (Unreachable error) {
        pause(error, context);
      } catch (DeadlineExceeded error) {
        probe.noteTimeout();
        throw error;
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
    // An attempt under way needs the loop to end, and would otherwise leave its channel open.
    CompletableFuture<Void> disconnected =
        attempt == null
            ? CompletableFuture.completedFuture(null)
            : attempt.thenAccept(Connection::close);
    var unused = disconnected.whenComplete((result, error) -> endLoop());
  }

  private void endLoop() {
    // The quiet second lets the calls under way hear that they have ended.
    var unused = loop.parent().shutdownGracefully(1, 5, SECONDS);
  }

  private CompletableFuture<?> describe(Deadline deadline) {
    var method = CacheServiceGrpc.getDescribeMethod();
    var request = DescribeRequest.getDefaultInstance();
    return connect()
        .thenCompose(ready -> ready.call(method, request, CallContext.untraced(deadline)));
  }

  private void renewLimits() {
    Connection connection = current;
    if (connection != null && connection.isUsable()) {
      connection.renewLimits(deadline());
    }
  }

  private Connection adopt(Connection connection) {
    resender.backlog.noteReconnect();
    awaySince = null;
    current = connection;
    return connection;
  }

  /** Pauses before another attempt. Once the sidecar has been away too long, it throws at once. */
  private void pause(Unreachable error, CallContext context) {
    Deadline since = awaySince;
    if (since == null) {
      since = Waits.after(Duration.ZERO);
      awaySince = since;
    }
    int divisor = context.patience() == Patience.NEEDS_SIDECAR ? RESTART_DIVISOR : FALLBACK_DIVISOR;
    Duration wait = current == null ? connectWait : connectWait.dividedBy(divisor);
    Deadline until = since.offset(NANOSECONDS.convert(wait), NANOSECONDS);
    if (context.deadline().minimum(until).timeRemaining(MILLISECONDS) <= RETRY_MILLIS) {
      throw unreachable(error.getMessage());
    }
    Waits.sleep(RETRY_MILLIS);
  }

  private Unreachable frozen() {
    return unreachable("it is frozen");
  }

  private Unreachable unreachable(String why) {
    return new Unreachable("no sidecar answers at " + target.address + ": " + why);
  }
}
