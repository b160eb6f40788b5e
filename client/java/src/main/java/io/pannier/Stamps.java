package io.pannier;

import static java.lang.System.Logger.Level.WARNING;
import static java.nio.charset.StandardCharsets.US_ASCII;
import static java.util.concurrent.CompletableFuture.completedFuture;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.grpc.Deadline;
import io.grpc.Status;
import io.grpc.netty.shaded.io.netty.channel.EventLoop;
import io.grpc.netty.shaded.io.netty.channel.epoll.Epoll;
import io.grpc.netty.shaded.io.netty.channel.unix.DomainSocketAddress;
import io.grpc.netty.shaded.io.netty.channel.unix.FileDescriptor;
import io.grpc.netty.shaded.io.netty.channel.unix.Socket;
import io.pannier.v1.Reuse;
import io.pannier.v1.StampFile;
import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.VarHandle;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.util.concurrent.CompletableFuture;

/**
 * A sidecar's stamps, mapped into memory. docs/near-cache.md has the format.
 *
 * <p>They come from the stamp socket, as memory that cannot shrink. A mapping of the stamp file
 * would fault if the file were truncated, and the JVM throws that fault at some later line.
 */
final class Stamps {
  private static final System.Logger LOG = System.getLogger("io.pannier");
  private static final String SOCKET_SUFFIX = ".fd";
  private static final int POLL_MILLIS = 1;

  /** What {@code recvFd} returns when it would block. */
  private static final int NOTHING_YET = 0;

  private static final ByteBuffer MAGIC = ByteBuffer.wrap("PANNIER1".getBytes(US_ASCII));
  private static final int ID_WORD = 1;
  private static final int MOMENT_WORD = 2;
  // These two are equal until the sidecar stops or dies.
  private static final int ALIVE_WORD = 4;
  private static final int LOCK_WORD = 5;
  private static final int HEADER_WORDS = 16;
  private static final VarHandle WORDS =
      MethodHandles.byteBufferViewVarHandle(long[].class, ByteOrder.nativeOrder());

  private final ByteBuffer memory;
  private final long id;

  private Stamps(ByteBuffer memory, long id) {
    this.memory = memory;
    this.id = id;
  }

  /** Gives null unless this process can reach the stamps of that very sidecar. */
  static CompletableFuture<Stamps> map(StampFile file, EventLoop loop, Deadline deadline) {
    String path = file.getPath() + SOCKET_SUFFIX;
    if (file.getId() == 0 || !new File(path).exists()) {
      return completedFuture(null);
    }
    // The JDK cannot receive a descriptor. The native library in gRPC's jar can.
    if (!Epoll.isAvailable()) {
      LOG.log(
          WARNING,
          "the near cache is off, since gRPC could not load its epoll library",
          Epoll.unavailabilityCause());
      return completedFuture(null);
    }
    Socket socket = Socket.newSocketDomain();
    var result = new CompletableFuture<Stamps>();
    try {
      socket.connect(new DomainSocketAddress(path));
      poll(socket, file.getId(), loop, deadline, result);
    } catch (IOException error) {
      result.complete(null);
    }
    return result.whenComplete((stamps, error) -> close(socket));
  }

  /** Waits for the socket's descriptor without blocking the loop, and maps it. */
  private static void poll(
      Socket socket, long id, EventLoop loop, Deadline deadline, CompletableFuture<Stamps> result) {
    try {
      int descriptor = socket.recvFd();
      if (descriptor != NOTHING_YET) {
        result.complete(descriptor < 0 ? null : mapDescriptor(descriptor, id));
      } else if (deadline.isExpired()) {
        result.completeExceptionally(
            PannierException.of(
                Status.DEADLINE_EXCEEDED.withDescription(
                    "the sidecar did not send its stamps in time")));
      } else {
        var unused =
            loop.schedule(
                () -> poll(socket, id, loop, deadline, result), POLL_MILLIS, MILLISECONDS);
      }
    } catch (IOException error) {
      result.complete(null);
    }
  }

  private static Stamps mapDescriptor(int descriptor, long id) throws IOException {
    try (var channel = FileChannel.open(Path.of("/proc/self/fd/" + descriptor))) {
      ByteBuffer memory = channel.map(FileChannel.MapMode.READ_ONLY, 0, channel.size());
      var stamps = new Stamps(memory, id);
      return stamps.has(HEADER_WORDS)
              && memory.slice(0, Long.BYTES).equals(MAGIC)
              && stamps.word(ID_WORD) == id
          ? stamps
          : null;
    } finally {
      close(new FileDescriptor(descriptor));
    }
  }

  private static void close(FileDescriptor descriptor) {
    try {
      descriptor.close();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }

  long moment() {
    return word(MOMENT_WORD);
  }

  boolean covers(Reuse reuse) {
    return reuse.getFileId() == id && has(reuse.getKeySlot()) && has(reuse.getNamespaceSlot());
  }

  /** Tells whether the sidecar lives, and has raised neither of the two stamps. */
  boolean areUnchanged(Reuse reuse) {
    return word(reuse.getKeySlot()) == reuse.getKeyStamp()
        && word(reuse.getNamespaceSlot()) == reuse.getNamespaceStamp()
        && word(LOCK_WORD) == word(ALIVE_WORD);
  }

  private boolean has(int slot) {
    return slot >= HEADER_WORDS && slot < memory.capacity() / Long.BYTES;
  }

  private long word(int slot) {
    return (long) WORDS.getVolatile(memory, slot * Long.BYTES);
  }
}
