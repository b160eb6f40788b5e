package io.pannier;

import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.net.StandardProtocolFamily;
import java.net.UnixDomainSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.function.BooleanSupplier;

/** The sidecars that tests/clients/test_java.py has started, and ways to wait for them. */
public final class World {
  private World() {}

  /** An address with no sidecar, until {@link #arrive} puts the usual one there. */
  public static final class Absent {
    private final Path path = Path.of(System.getenv("FOLDER"), unique().substring(0, 8));

    public PannierClient client() {
      return PannierClient.builder().address("unix://" + path).connectWait(Duration.ZERO).build();
    }

    public void arrive() throws IOException {
      Files.createSymbolicLink(path, usualSocket());
    }
  }

  /** A way to the usual sidecar that can be frozen. */
  public static final class Relay implements AutoCloseable {
    private final Path path = Path.of(System.getenv("FOLDER"), unique().substring(0, 8));
    private final ServerSocketChannel server =
        ServerSocketChannel.open(StandardProtocolFamily.UNIX);
    private final ExecutorService threads = Executors.newCachedThreadPool();
    private volatile CountDownLatch thawed = new CountDownLatch(0);

    public Relay() throws IOException {
      server.bind(UnixDomainSocketAddress.of(path));
      var sidecar = UnixDomainSocketAddress.of(usualSocket());
      var unused =
          threads.submit(
              () -> {
                while (true) {
                  SocketChannel near = server.accept();
                  SocketChannel far = SocketChannel.open(sidecar);
                  var unusedRequests = threads.submit(() -> pass(near, far));
                  var unusedReplies = threads.submit(() -> pass(far, near));
                }
              });
    }

    public PannierClient.Builder client() {
      return PannierClient.builder().address("unix://" + path);
    }

    public void freeze() {
      thawed = new CountDownLatch(1);
    }

    public void thaw() {
      thawed.countDown();
    }

    @Override
    public void close() {
      threads.shutdownNow();
    }

    private Void pass(SocketChannel from, SocketChannel to) throws Exception {
      try (to) {
        for (var bytes = ByteBuffer.allocate(1 << 16); from.read(bytes) >= 0; bytes.clear()) {
          thawed.await();
          to.write(bytes.flip());
        }
      }
      return null;
    }
  }

  private static Path usualSocket() {
    return Path.of(System.getenv("PANNIER_ADDRESS").substring("unix://".length()));
  }

  /** Returns a client of the sidecar whose address is in this variable. */
  public static PannierClient.Builder sidecar(String variable) {
    return PannierClient.builder().address(System.getenv(variable));
  }

  public static String unique() {
    return UUID.randomUUID().toString();
  }

  public static void eventually(BooleanSupplier condition) {
    var deadline = Waits.after(Duration.ofSeconds(20));
    while (!condition.getAsBoolean()) {
      assertTrue(!deadline.isExpired(), "it never came true");
      Waits.sleep(5);
    }
  }

  /** Runs the call on many threads at once, and returns the results. */
  public static <T> List<T> together(int threads, Callable<T> call) throws Exception {
    var pool = Executors.newFixedThreadPool(threads);
    try {
      List<T> results = new ArrayList<>();
      for (var future : pool.invokeAll(Collections.nCopies(threads, call))) {
        results.add(future.get());
      }
      return results;
    } finally {
      pool.shutdown();
    }
  }
}
