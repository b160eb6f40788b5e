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
 * <p>A caller is a thread, within one web request or else one transaction. Elsewhere a thread may
 * run many tasks, so only an annotation's miss counts, and only for an annotation's put. An event
 * loop's misses are never kept. A write whose miss is not known is simply stored, as on Redis.
 */
final class Misses {
  static final Duration LIFETIME = Duration.ofMinutes(1);
  private static final int MOST_PER_THREAD = 1000;

  private static final boolean HAS_REQUESTS =
      ClassUtils.isPresent(
          "org.springframework.web.context.request.RequestContextHolder",
          Misses.class.getClassLoader());

  /** Each thread's misses, oldest first. */
  private static final ThreadLocal<Map<Key, Miss>> OF_THREAD =
      ThreadLocal.withInitial(LinkedHashMap::new);

  private record Key(String namespace, String text) {}

  /** The scope is the request or transaction of the miss, and null if there was neither. */
  private record Miss(long missedAt, long atNanos, WeakReference<Object> scope) {
    boolean isOfCaller() {
      Object current = currentScope();
      return current == null
          ? scope == null && Caller.isAnnotation()
          : scope != null && scope.refersTo(current);
    }
  }

  private final String namespace;

  Misses(String namespace) {
    this.namespace = namespace;
  }

  void remember(String key, long missedAt, long nowNanos) {
    if (missedAt == 0 || Caller.isOnEventLoop()) {
      return;
    }
    Object scope = currentScope();
    if (scope == null && !Caller.isAnnotation()) {
      return;
    }
    Map<Key, Miss> misses = OF_THREAD.get();
    misses.put(
        new Key(namespace, key),
        new Miss(missedAt, nowNanos, scope == null ? null : new WeakReference<>(scope)));
    if (misses.size() > MOST_PER_THREAD) {
      misses.remove(misses.keySet().iterator().next());
    }
  }

  /** Forgets the caller's miss of a key, and returns its {@code missedAt}, or 0 if it has none. */
  long take(String key, long nowNanos) {
    Miss miss = OF_THREAD.get().remove(new Key(namespace, key));
    boolean isRecent = miss != null && nowNanos - miss.atNanos < LIFETIME.toNanos();
    return isRecent && miss.isOfCaller() ? miss.missedAt : 0;
  }

  void forget(String key) {
    OF_THREAD.get().remove(new Key(namespace, key));
  }

  void forgetAll(String prefix) {
    OF_THREAD
        .get()
        .keySet()
        .removeIf(key -> key.namespace.equals(namespace) && key.text.startsWith(prefix));
  }

  private static Object currentScope() {
    Object request = HAS_REQUESTS ? RequestContextHolder.getRequestAttributes() : null;
    return request != null ? request : Rollbacks.currentTransaction();
  }
}
