package io.pannier.spring;

import java.lang.StackWalker.StackFrame;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Stream;
import org.springframework.cache.interceptor.AbstractCacheInvoker;
import org.springframework.util.ClassUtils;
import reactor.core.scheduler.Schedulers;

/** What the stack says of a cache's caller, since Spring's Cache interface says nothing of it. */
final class Caller {
  /** Enough to see past this package and a decorator or two. */
  private static final int FRAMES_TO_ANNOTATION = 10;

  private static final boolean HAS_REACTOR =
      ClassUtils.isPresent("reactor.core.scheduler.Schedulers", Caller.class.getClassLoader());

  private Caller() {}

  static boolean isAnnotation() {
    String invoker = AbstractCacheInvoker.class.getName();
    return StackWalker.getInstance()
        .walk(
            frames ->
                frames
                    .limit(FRAMES_TO_ANNOTATION)
                    .anyMatch(frame -> frame.getClassName().equals(invoker)));
  }

  static boolean isOnEventLoop() {
    return HAS_REACTOR && Schedulers.isInNonBlockingThread();
  }

  /** Returns false on an event loop, and for an annotation that follows a future or a publisher. */
  static boolean mayBlock() {
    if (isOnEventLoop()) {
      return false;
    }
    String caller = firstOutside("org.springframework.cache.");
    return !caller.startsWith("reactor.") && !caller.startsWith(CompletableFuture.class.getName());
  }

  /** Returns the name of the annotated method, as its proxy has it. */
  static String method() {
    return firstOutside("org.springframework.");
  }

  private static String firstOutside(String packages) {
    return StackWalker.getInstance()
        .walk(
            frames ->
                frames
                    .dropWhile(frame -> isOurs(frame) || frame.getClassName().startsWith(packages))
                    .findFirst()
                    .map(frame -> frame.getClassName() + "." + frame.getMethodName())
                    .orElse(""));
  }

  private static boolean isOurs(StackFrame frame) {
    return Stream.of(Caller.class, PannierCache.class)
        .anyMatch(type -> type.getName().equals(frame.getClassName()));
  }
}
