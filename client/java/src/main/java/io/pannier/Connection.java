package io.pannier;

import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.ConnectivityState;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.netty.shaded.io.netty.channel.EventLoop;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.DescribeRequest;
import io.pannier.v1.DescribeResponse;
import java.util.concurrent.CompletableFuture;
import java.util.function.BinaryOperator;

/**
 * One connection to one run of a sidecar.
 *
 * <p>It is retired when it breaks, and never reconnects. So gRPC's backoff delays nothing, and the
 * limits and stamps are always those of the sidecar that answers.
 */
final class Connection {
  private static final Metadata.Key<String> CONTENT_TYPE =
      Metadata.Key.of("content-type", Metadata.ASCII_STRING_MARSHALLER);

  volatile DescribeResponse limits;

  /** Null if this process cannot reach the sidecar's stamps. */
  final Stamps stamps;

  final ReadStream reads;
  private final ManagedChannel channel;

  private Connection(
      ManagedChannel channel, EventLoop loop, DescribeResponse limits, Stamps stamps) {
    this.channel = channel;
    this.limits = limits;
    this.stamps = stamps;
    reads = new ReadStream(this, loop);
  }

  static CompletableFuture<Connection> open(Target target, EventLoop loop, Deadline deadline) {
    ManagedChannel channel = target.open(loop);
    var request = DescribeRequest.getDefaultInstance();
    return call(
            channel,
            CacheServiceGrpc.getDescribeMethod(),
            request,
            CallContext.untraced(deadline),
            (a, b) -> b)
        .thenComposeAsync(
            limits ->
                Stamps.map(limits.getStampFile(), loop, deadline)
                    .thenApply(stamps -> new Connection(channel, loop, limits, stamps).start()),
            loop)
        .whenComplete(
            (connection, error) -> {
              if (error != null) {
                channel.shutdownNow();
              }
            });
  }

  private Connection start() {
    reads.start();
    channel.notifyWhenStateChanged(ConnectivityState.READY, this::retire);
    return this;
  }

  boolean isUsable() {
    return !channel.isShutdown();
  }

  /** A reload may have raised a limit, and it leaves the connection open. */
  void renewLimits(Deadline deadline) {
    var request = DescribeRequest.getDefaultInstance();
    var unused =
        call(CacheServiceGrpc.getDescribeMethod(), request, CallContext.untraced(deadline))
            .thenAccept(reply -> limits = reply);
  }

  /** Lets the calls under way finish, and begins no other. */
  void retire() {
    channel.shutdown();
    reads.flushSoon();
  }

  void close() {
    channel.shutdownNow();
  }

  <Q, R> ClientCall<Q, R> newCall(MethodDescriptor<Q, R> method, CallOptions options) {
    return channel.newCall(method, options);
  }

  <Q, R> CompletableFuture<R> call(MethodDescriptor<Q, R> method, Q request, CallContext context) {
    return call(method, request, context, (earlier, later) -> later);
  }

  /** Gives the call's replies, merged into one. Cancelling the future cancels the call. */
  <Q, R> CompletableFuture<R> call(
      MethodDescriptor<Q, R> method, Q request, CallContext context, BinaryOperator<R> merge) {
    return call(channel, method, request, context, merge);
  }

  private static <Q, R> CompletableFuture<R> call(
      ManagedChannel channel,
      MethodDescriptor<Q, R> method,
      Q request,
      CallContext context,
      BinaryOperator<R> merge) {
    // In a gRPC server's handler, the end of that request must not cancel a fill or an
    // invalidation.
    Context detached = Context.current().fork();
    Context callers = detached.attach();
    ClientCall<Q, R> call;
    try {
      call =
          channel.newCall(
              method, Tracing.sending(context.traceparent()).withDeadline(context.deadline()));
    } finally {
      detached.detach(callers);
    }
    var result =
        new CompletableFuture<R>() {
          @Override
          public boolean cancel(boolean mayInterrupt) {
            boolean isCancelled = super.cancel(mayInterrupt);
            call.cancel("the caller gave up", null);
            return isCancelled;
          }
        };
    call.start(
        new ClientCall.Listener<>() {
          private R reply;

          @Override
          public void onMessage(R message) {
            reply = reply == null ? message : merge.apply(reply, message);
          }

          @Override
          public void onClose(Status status, Metadata trailers) {
            if (status.isOk()) {
              result.complete(reply);
            } else {
              result.completeExceptionally(errorOf(status, trailers));
            }
          }
        },
        new Metadata());
    call.request(Integer.MAX_VALUE);
    call.sendMessage(request);
    call.halfClose();
    return result;
  }

  /**
   * gRPC reports a broken connection with codes that a sidecar also uses. But a sidecar refuses a
   * call in one block of headers, which names a content type.
   */
  static PannierException errorOf(Status status, Metadata trailers) {
    boolean mayBeTheConnection =
        switch (status.getCode()) {
          case UNAVAILABLE, UNKNOWN, INTERNAL, CANCELLED -> true;
          default -> false;
        };
    if (mayBeTheConnection && !trailers.containsKey(CONTENT_TYPE)) {
      Throwable cause = status.getCause();
      return new PannierException.Unreachable(
          cause == null ? status.getDescription() : cause.toString());
    }
    return PannierException.of(status);
  }
}
