package io.pannier.spring;

import java.util.ArrayList;
import java.util.IdentityHashMap;
import java.util.List;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.util.ClassUtils;

/** A copy that was loaded in a transaction may hold its writes, so a rollback must evict it. */
final class Rollbacks {
  private static final boolean HAS_TRANSACTIONS =
      ClassUtils.isPresent(
          "org.springframework.transaction.support.TransactionSynchronization",
          Rollbacks.class.getClassLoader());

  private Rollbacks() {}

  /** Does nothing unless this thread is in a transaction that may write. */
  static void onRollback(Runnable undo) {
    if (HAS_TRANSACTIONS) {
      UndoLog.add(undo);
    }
  }

  /** Returns an object that stands for this thread's transaction, or null if it is in none. */
  static Object currentTransaction() {
    return HAS_TRANSACTIONS ? UndoLog.current() : null;
  }

  /** A class of its own, which an application without spring-tx never loads. */
  private static final class UndoLog implements TransactionSynchronization {
    private final List<Runnable> undos = new ArrayList<>();

    /** How many undos came before each savepoint. One that is older than this log had none. */
    private final IdentityHashMap<Object, Integer> savepoints = new IdentityHashMap<>();

    static void add(Runnable undo) {
      if (TransactionSynchronizationManager.isSynchronizationActive()
          && !TransactionSynchronizationManager.isCurrentTransactionReadOnly()) {
        ofTransaction().undos.add(undo);
      }
    }

    static Object current() {
      return TransactionSynchronizationManager.isSynchronizationActive() ? ofTransaction() : null;
    }

    private static UndoLog ofTransaction() {
      for (var each : TransactionSynchronizationManager.getSynchronizations()) {
        if (each instanceof UndoLog log) {
          return log;
        }
      }
      var log = new UndoLog();
      TransactionSynchronizationManager.registerSynchronization(log);
      return log;
    }

    @Override
    public void savepoint(Object savepoint) {
      savepoints.put(savepoint, undos.size());
    }

    @Override
    public void savepointRollback(Object savepoint) {
      undoFrom(savepoints.getOrDefault(savepoint, 0));
    }

    @Override
    public void afterCompletion(int status) {
      if (status != STATUS_COMMITTED) {
        undoFrom(0);
      }
    }

    private void undoFrom(int first) {
      List<Runnable> undone = undos.subList(Math.min(first, undos.size()), undos.size());
      undone.forEach(Runnable::run);
      undone.clear();
    }
  }
}
