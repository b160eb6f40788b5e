package io.pannier;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.MINUTES;

import java.util.concurrent.Executor;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.atomic.AtomicBoolean;

/** The client's own threads. They serve many requests, so they inherit the state of none. */
final class Threads {
  /** Where futures complete and their loaders run, since the event loop must never block. */
  static final Executor CALLBACKS = new GrowingPool();

  private Threads() {}

  /** Returns a pool whose threads end when it is idle, so it needs no closing. */
  static ThreadPoolExecutor pool(String name, int threads) {
    var pool =
        new ThreadPoolExecutor(
            threads,
            Integer.MAX_VALUE,
            1,
            MINUTES,
            new LinkedBlockingQueue<>(),
            task -> daemon(name, task));
    pool.allowCoreThreadTimeOut(true);
    return pool;
  }

  static Thread daemon(String name, Runnable task) {
    var thread = new Thread(null, task, name, 0, /* inheritThreadLocals= */ false);
    thread.setContextClassLoader(Threads.class.getClassLoader());
    thread.setDaemon(true);
    return thread;
  }

  /**
   * A pool that gains a thread at each tick at which a task has been kept waiting.
   *
   * <p>A fixed pool would deadlock when its tasks wait for later ones. One that never queues would
   * start hundreds of threads when a load answers all of its waiters at once.
   */
  private static final class GrowingPool implements Executor {
    private static final long TICK_MILLIS = 10;
    private static final int USUAL_THREADS = Runtime.getRuntime().availableProcessors();

    private final ThreadPoolExecutor pool = pool("pannier-callback", USUAL_THREADS);
    private final ScheduledThreadPoolExecutor clock =
        new ScheduledThreadPoolExecutor(1, task -> daemon("pannier-clock", task));
    private final AtomicBoolean isTickDue = new AtomicBoolean();

    private record Queued(Runnable task, long atNanos) implements Runnable {
      @Override
      public void run() {
        task.run();
      }
    }

    GrowingPool() {
      clock.setKeepAliveTime(1, MINUTES);
      clock.allowCoreThreadTimeOut(true);
    }

    @Override
    public void execute(Runnable task) {
      pool.execute(new Queued(task, System.nanoTime()));
      tickSoon();
    }

    private void tickSoon() {
      if (!pool.getQueue().isEmpty() && isTickDue.compareAndSet(false, true)) {
        var unused = clock.schedule(this::tick, TICK_MILLIS, MILLISECONDS);
      }
    }

    private void tick() {
      if (pool.getQueue().peek() instanceof Queued oldest
          && System.nanoTime() - oldest.atNanos >= MILLISECONDS.toNanos(TICK_MILLIS)) {
        // Raising the size starts a thread, which stays until it has been idle for a minute.
        pool.setCorePoolSize(pool.getPoolSize() + 1);
        pool.setCorePoolSize(USUAL_THREADS);
      }
      isTickDue.set(false);
      tickSoon();
    }
  }
}
