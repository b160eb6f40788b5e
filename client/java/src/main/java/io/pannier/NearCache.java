package io.pannier;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.github.benmanes.caffeine.cache.Cache;
import com.github.benmanes.caffeine.cache.Caffeine;
import io.pannier.v1.GetResponse;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.LongAdder;

/**
 * Replies that the sidecar lets this process reuse, bounded in bytes.
 *
 * <p>A copy is good while its time lasts and its two stamps are unchanged. The sidecar raises a
 * stamp before it acknowledges an invalidation, so a hit needs no message. An invalidation that
 * fails raises no stamp, but it begins a new epoch of the backlog, which ends every copy.
 */
final class NearCache {
  /** A copy's objects and its place in the table. */
  private static final int OVERHEAD_BYTES = 400;

  /** More add nothing to a key's popularity, so they go to a counter that threads share better. */
  private static final int MAX_HITS = 16;

  /** When a request was sent. */
  record Sent(long nanos, long epoch) {}

  private static final class Copy {
    final GetResponse reply;
    final Stamps stamps;
    final long epoch;
    final long untilNanos;
    final AtomicInteger hits = new AtomicInteger();
    final LongAdder otherHits;

    Copy(GetResponse reply, Stamps stamps, Sent sent, LongAdder otherHits) {
      this.otherHits = otherHits;
      this.reply = reply;
      this.stamps = stamps;
      epoch = sent.epoch;
      untilNanos = sent.nanos + MILLISECONDS.toNanos(reply.getReuse().getForMs());
    }
  }

  private final Backlog backlog;
  private final LongAdder allHits;
  private final boolean isOn;
  private final Cache<Key, Copy> copies;

  /** For each namespace, the hits that no key's next read will report. */
  private final Map<String, LongAdder> otherHits = new ConcurrentHashMap<>();

  NearCache(long maxBytes, Backlog backlog, LongAdder allHits) {
    this.allHits = allHits;
    this.backlog = backlog;
    isOn = maxBytes > 0;
    copies =
        Caffeine.newBuilder()
            .executor(Runnable::run)
            .maximumWeight(maxBytes)
            .weigher(NearCache::weigh)
            .removalListener((key, copy, cause) -> copy.otherHits.add(copy.hits.getAndSet(0)))
            .build();
  }

  boolean worksWith(Connection connection) {
    return isOn && connection.stamps != null;
  }

  /** Returns null unless there is a good copy. */
  GetResponse hit(Key key) {
    Copy copy = isOn ? copies.getIfPresent(key) : null;
    if (copy == null
        || copy.epoch != backlog.epoch()
        || !copy.stamps.areUnchanged(copy.reply.getReuse())
        || System.nanoTime() - copy.untilNanos >= 0) {
      return null;
    }
    allHits.increment();
    if (copy.hits.get() < MAX_HITS) {
      copy.hits.incrementAndGet();
    } else {
      copy.otherHits.increment();
    }
    return copy.reply;
  }

  /** Returns how often the key's last reply was reused, for the sidecar to count. */
  int takeHits(Key key) {
    Copy copy = copies.policy().getIfPresentQuietly(key);
    return copy == null ? 0 : copy.hits.getAndSet(0);
  }

  long takeOtherHits(String namespace) {
    return otherHitsOf(namespace).sumThenReset();
  }

  Sent now() {
    return new Sent(System.nanoTime(), backlog.epoch());
  }

  void keep(Key key, GetResponse reply, Connection connection, Sent sent) {
    if (reply.hasReuse()
        && reply.getLease().isEmpty()
        && worksWith(connection)
        && connection.stamps.covers(reply.getReuse())) {
      copies.put(key, new Copy(reply, connection.stamps, sent, otherHitsOf(key.namespace())));
    }
  }

  void drop(Key key) {
    copies.invalidate(key);
  }

  /** Drops every copy, and returns the namespaces that have hits to report. */
  List<String> clear() {
    copies.invalidateAll();
    return otherHits.keySet().stream().filter(name -> otherHitsOf(name).sum() > 0).toList();
  }

  private LongAdder otherHitsOf(String namespace) {
    return otherHits.computeIfAbsent(namespace, name -> new LongAdder());
  }

  private static int weigh(Key key, Copy copy) {
    return copy.reply.getValue().size() + 2 * key.text().length() + OVERHEAD_BYTES;
  }
}
