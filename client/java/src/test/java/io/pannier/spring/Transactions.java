package io.pannier.spring;

import org.springframework.transaction.SavepointManager;
import org.springframework.transaction.TransactionDefinition;
import org.springframework.transaction.support.AbstractPlatformTransactionManager;
import org.springframework.transaction.support.DefaultTransactionStatus;
import org.springframework.transaction.support.TransactionSynchronizationManager;

/** Spring's own handling of transactions and savepoints, with no database behind it. */
@SuppressWarnings("serial")
final class Transactions extends AbstractPlatformTransactionManager {
  Transactions() {
    setNestedTransactionAllowed(true);
  }

  @Override
  protected Object doGetTransaction() {
    return new SavepointManager() {
      @Override
      public Object createSavepoint() {
        return new Object();
      }

      @Override
      public void rollbackToSavepoint(Object savepoint) {}

      @Override
      public void releaseSavepoint(Object savepoint) {}
    };
  }

  @Override
  protected boolean isExistingTransaction(Object transaction) {
    return TransactionSynchronizationManager.isActualTransactionActive();
  }

  @Override
  protected void doBegin(Object transaction, TransactionDefinition definition) {}

  @Override
  protected void doCommit(DefaultTransactionStatus status) {}

  @Override
  protected void doRollback(DefaultTransactionStatus status) {}
}
