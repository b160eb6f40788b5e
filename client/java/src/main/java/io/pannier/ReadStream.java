package io.pannier;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.grpc.ClientCall;
import io.grpc.Deadline;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.netty.shaded.io.netty.channel.EventLoop;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.GetStreamRequest;
import io.pannier.v1.GetStreamResponse;
import io.pannier.v1.StreamAnswer;
import io.pannier.v1.StreamRead;
import java.util.HashMap;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * A connection's GetStream call, which carries every thread's reads.
 *
 * <p>Callers only add to two queues. The event loop does the rest, so the reads that arrive while
 * it is busy leave in one message.
 */
final class ReadStream extends ClientCall.Listener<GetStreamResponse> {
  /** How long the return of a lease that nobody waits for may take. */
  private static final long GIVE_BACK_MILLIS = 5000;

  private static final MethodDescriptor<GetStreamRequest, GetStreamResponse> GET_STREAM =
      Payloads.parsingInPlace(CacheServiceGrpc.getGetStreamMethod(), GetStreamResponse.parser());

  private final Connection connection;
  private final EventLoop loop;
  private final Queue<Read> unsent = new ConcurrentLinkedQueue<>();
  private final Queue<Read> cancelled = new ConcurrentLinkedQueue<>();
  private final AtomicBoolean isFlushDue = new AtomicBoolean();

  private final Map<Integer, Read> unanswered = new HashMap<>();
  private ClientCall<GetStreamRequest, GetStreamResponse> call;
  private int lastId;
  private boolean isHalfClosed;

  private final class Read extends CompletableFuture<GetResponse> {
    final GetRequest request;
    final CallContext context;
    volatile int id;

    Read(GetRequest request, CallContext context) {
      this.request = request;
      this.context = context;
    }

    @Override
    public boolean cancel(boolean mayInterrupt) {
      boolean isCancelled = super.cancel(mayInterrupt);
      // Taking an unsent read out bounds the queue while the sidecar is frozen.
      if (isCancelled && !unsent.remove(this)) {
        cancelled.add(this);
        flushSoon();
      }
      return isCancelled;
    }
  }

  ReadStream(Connection connection, EventLoop loop) {
    this.connection = connection;
    this.loop = loop;
  }

  void start() {
    var options = Tracing.sending("").withExecutor(this::runOnLoop);
    call = connection.newCall(GET_STREAM, options);
    call.start(this, new Metadata());
    call.request(Integer.MAX_VALUE);
  }

  CompletableFuture<GetResponse> read(GetRequest request, CallContext context) {
    // The sidecar would end the stream, which other reads share.
    if (request.getSerializedSize() > Names.room(connection.limits)) {
      throw new PannierException.InvalidRequest("a read is past limits.max_message_bytes");
    }
    var read = new Read(request, context);
    unsent.add(read);
    flushSoon();
    return read;
  }

  void flushSoon() {
    if (!loop.isShuttingDown() && isFlushDue.compareAndSet(false, true)) {
      loop.execute(this::flush);
    }
  }

  @Override
  public void onReady() {
    flushSoon();
  }

  @Override
  public void onMessage(GetStreamResponse message) {
    for (StreamAnswer answer : message.getAnswersList()) {
      Read read = unanswered.remove(answer.getId());
      if (read != null) {
        deliver(read, answer.getResponse());
      }
    }
  }

  @Override
  public void onClose(Status status, Metadata trailers) {
    isHalfClosed = true;
    connection.retire();
    for (Read read : unanswered.values()) {
      read.completeExceptionally(status.isOk() ? closed() : Connection.errorOf(status, trailers));
    }
    unanswered.clear();
    flush();
  }

  private void deliver(Read read, GetResponse reply) {
    if (reply.getFailure().getIsStopping()) {
      // The sidecar's successor can answer it.
      read.completeExceptionally(closed());
    } else if (!read.complete(reply) && !reply.getLease().isEmpty()) {
      var unused =
          connection.call(
              CacheServiceGrpc.getFillMethod(),
              Leases.givingBack(read.request.getKey(), reply)
                  .setNamespace(read.request.getNamespace())
                  .build(),
              CallContext.untraced(Deadline.after(GIVE_BACK_MILLIS, MILLISECONDS)));
    }
  }

  private void flush() {
    isFlushDue.set(false);
    if (connection.isUsable()) {
      while (!(unsent.isEmpty() && cancelled.isEmpty()) && call.isReady()) {
        call.sendMessage(nextMessage());
      }
      return;
    }
    for (Read read = unsent.poll(); read != null; read = unsent.poll()) {
      read.completeExceptionally(closed());
    }
    if (!isHalfClosed) {
      isHalfClosed = true;
      call.halfClose();
    }
  }

  /** Cancellations go first and alone, so that they take no room from reads. */
  private GetStreamRequest nextMessage() {
    var message = GetStreamRequest.newBuilder();
    long room = Names.room(connection.limits);
    long most = Math.min(connection.limits.getMaxKeysPerCall(), room / Integer.BYTES);
    while (message.getCancelledIdsCount() < most && !cancelled.isEmpty()) {
      message.addCancelledIds(cancelled.remove().id);
    }
    if (message.getCancelledIdsCount() > 0) {
      return message.build();
    }
    while (message.getReadsCount() < most) {
      Read read = unsent.peek();
      if (read == null) {
        break;
      }
      room -= read.request.getSerializedSize() + Names.size("");
      if (room < 0 && message.getReadsCount() > 0) {
        break;
      }
      if (unsent.remove(read)) {
        message.addReads(begin(read));
      }
    }
    return message.build();
  }

  private StreamRead begin(Read read) {
    do {
      lastId++;
    } while (unanswered.putIfAbsent(lastId, read) != null);
    read.id = lastId;
    long millis = Math.max(read.context.deadline().timeRemaining(MILLISECONDS), 0) + 1;
    return StreamRead.newBuilder()
        .setId(lastId)
        .setRequest(read.request)
        .setTraceparent(read.context.traceparent())
        .setTimeoutMs((int) Math.min(millis, Integer.MAX_VALUE))
        .build();
  }

  private void runOnLoop(Runnable task) {
    if (loop.inEventLoop()) {
      task.run();
    } else {
      loop.execute(task);
    }
  }

  private static PannierException closed() {
    return new PannierException.Unreachable("the connection was closed");
  }
}
