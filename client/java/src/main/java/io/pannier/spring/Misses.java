package io.pannier.spring;

import java.lang.ref.WeakReference;
import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;
import org.springframework.util.ClassUtils;
import org.springframework.web.context.request.RequestContextHolder;

/**
 * The misses of a program's own gets, each kept for the one write that may answer it.
 *
 * <p>A caller is a thread, within one web request. An event loop serves many callers, so its misses
 * are not kept. A write whose miss is not known is simply stored, as on Redis.
 */
final class Misses {
  static final Duration LIFETIME = Duration.ofMinutes(1);
  private static final int MOST_PER_THREAD = 1000;

  private static final boolean HAS_REQUESTS =
      ClassUtils.isPresent(
          "org.springframework.web.context.request.RequestContextHolder",
          Misses.class.getClassLoader());

  private static final ThreadLocal<Misses> OF_THREAD = new ThreadLocal<>();

  private record Miss(long missedAt, long atNanos) {}

  /** Null outside a request. */
  private final WeakReference<Object> request;

  private final Map<String, Miss> oldestFirst = new LinkedHashMap<>();

  private Misses(Object request) {
    this.request = request == null ? null : new WeakReference<>(request);
  }

  static void remember(String key, long missedAt, long nowNanos) {
    if (missedAt == 0 || Caller.isOnEventLoop()) {
      return;
    }
    Misses misses = ofCaller();
    if (misses == null) {
      misses = new Misses(currentRequest());
      OF_THREAD.set(misses);
    }
    misses.oldestFirst.put(key, new Miss(missedAt, nowNanos));
    if (misses.oldestFirst.size() > MOST_PER_THREAD) {
      misses.oldestFirst.remove(misses.oldestFirst.keySet().iterator().next());
    }
  }

  /** Forgets the caller's miss of a key, and returns its {@code missedAt}, or 0 if it has none. */
  static long take(String key, long nowNanos) {
    Misses misses = ofCaller();
    Miss miss = misses == null ? null : misses.oldestFirst.remove(key);
    return miss != null && nowNanos - miss.atNanos < LIFETIME.toNanos() ? miss.missedAt : 0;
  }

  static void forget(String key) {
    Misses misses = OF_THREAD.get();
    if (misses != null) {
      misses.oldestFirst.remove(key);
    }
  }

  static void forgetAll(String prefix) {
    Misses misses = OF_THREAD.get();
    if (misses != null) {
      misses.oldestFirst.keySet().removeIf(key -> key.startsWith(prefix));
    }
  }

  /** Returns null unless the thread has misses from the request that it is serving. */
  private static Misses ofCaller() {
    Misses misses = OF_THREAD.get();
    return misses != null && misses.isOf(currentRequest()) ? misses : null;
  }

  private boolean isOf(Object current) {
    return current == null ? request == null : request != null && request.refersTo(current);
  }

  private static Object currentRequest() {
    return HAS_REQUESTS ? RequestContextHolder.getRequestAttributes() : null;
  }
}
