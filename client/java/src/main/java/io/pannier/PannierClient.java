package io.pannier;

import io.grpc.ChannelCredentials;
import java.time.Duration;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Function;

/** A client of one sidecar. Make one for the process: it is safe for any number of threads. */
public final class PannierClient implements AutoCloseable {
  private final Link link;
  private final NearCache near;
  private final Reads reads;
  private final Loads loads;
  private final JobEnd jobEnd;
  private final Set<String> warnedOfUndecodable = ConcurrentHashMap.newKeySet();
  private final AtomicBoolean isClosed = new AtomicBoolean();

  private PannierClient(Builder builder) {
    var target = new Target(builder.address, builder.token.strip(), builder.tls);
    var resender = Resender.of(target);
    link = new Link(target, resender, builder.timeout, builder.connectWait);
    near = new NearCache(builder.nearCacheBytes, resender.backlog, link.counts.nearHits);
    reads = new Reads(link, near);
    loads = new Loads(link, reads, builder.loadTimeout);
    jobEnd = new JobEnd(link);
    if (!target.isOff) {
      // Loading gRPC's classes takes a while, which should not count against the first call.
      var unused = link.connect();
    }
  }

  /** Returns a client with the default settings. The sidecar need not be there yet. */
  public static PannierClient create() {
    return builder().build();
  }

  /** Returns the default settings, for changing. */
  public static Builder builder() {
    return new Builder();
  }

  /** Returns a namespace from the sidecar's settings, whose values are raw bytes. */
  public Namespace<byte[]> namespace(String name) {
    return namespace(name, Codec.bytes());
  }

  /** Returns a namespace from the sidecar's settings, whose values go through a codec. */
  public <T> Namespace<T> namespace(String name, Codec<T> codec) {
    return new Namespace<>(name, codec, link, near, reads, loads, warnedOfUndecodable);
  }

  /** Returns what the client has done so far, and whether it is connected. It never waits. */
  public Stats stats() {
    return link.counts.toStats(link.resender.backlog, link.isConnected());
  }

  /** Returns one cache of a framework's adapter. Applications use {@link #namespace} instead. */
  public <T> StandIn<T> standIn(
      String namespace, Codec<T> codec, Function<String, WriteOptions> optionsOfKey) {
    jobEnd.watch();
    return new StandIn<>(
        namespace(namespace, codec), optionsOfKey, link, near, reads, loads, jobEnd);
  }

  /** Tries for up to two seconds to send the kept invalidations, and closes the connection. */
  @Override
  public void close() {
    if (isClosed.compareAndSet(false, true)) {
      jobEnd.awaitWrites();
      link.resender.tryOnceMore(link);
      jobEnd.stopWatchingIfSettled();
      reads.close();
      link.close();
    }
  }

  /** A client's settings. */
  public static final class Builder {
    private String address = variable("PANNIER_ADDRESS", "127.0.0.1:7420");
    private String token = variable("PANNIER_TOKEN", "");
    private ChannelCredentials tls;
    private Duration timeout = Duration.ofSeconds(5);
    private Duration loadTimeout = Duration.ofMinutes(1);
    private Duration connectWait = Duration.ofSeconds(2);
    private long nearCacheBytes = 32 << 20;

    private Builder() {}

    /**
     * Takes {@code host:port}, {@code unix:///path}, or {@code off} to cache nothing. The default
     * is $PANNIER_ADDRESS.
     */
    public Builder address(String address) {
      this.address = Objects.requireNonNull(address, "address");
      return this;
    }

    /** Sets the token of a guarded {@code host:port}. The default is $PANNIER_TOKEN. */
    public Builder token(String token) {
      this.token = Objects.requireNonNull(token, "token");
      return this;
    }

    /** Turns TLS on for a {@code host:port}, as with {@code TlsChannelCredentials.create()}. */
    public Builder tls(ChannelCredentials tls) {
      this.tls = tls;
      return this;
    }

    /** Sets each request's deadline. The default is 5 seconds. */
    public Builder timeout(Duration timeout) {
      this.timeout = positive("timeout", timeout);
      return this;
    }

    /** Sets how long a caller waits for another caller's load. The default is a minute. */
    public Builder loadTimeout(Duration loadTimeout) {
      this.loadTimeout = positive("loadTimeout", loadTimeout);
      return this;
    }

    /**
     * Sets how long calls wait for a sidecar that is starting. After that they fail at once, until
     * it is back. The default is 2 seconds.
     */
    public Builder connectWait(Duration connectWait) {
      this.connectWait = connectWait.isZero() ? connectWait : positive("connectWait", connectWait);
      return this;
    }

    /** Bounds the near cache; 0 turns it off. The default is 32 MiB. */
    public Builder nearCacheBytes(long bytes) {
      if (bytes < 0) {
        throw new IllegalArgumentException("nearCacheBytes is 0 or more, not " + bytes);
      }
      nearCacheBytes = bytes;
      return this;
    }

    /** Returns a client, without waiting for the sidecar. */
    public PannierClient build() {
      return new PannierClient(this);
    }

    private static String variable(String name, String otherwise) {
      String value = System.getenv(name);
      return value == null || value.isEmpty() ? otherwise : value;
    }

    private static Duration positive(String name, Duration duration) {
      if (duration.isZero() || duration.isNegative()) {
        throw new IllegalArgumentException(name + " is positive, not " + duration);
      }
      return duration;
    }
  }
}
