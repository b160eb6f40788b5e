package io.pannier.spring;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.pannier.PannierClient;
import io.pannier.World;
import io.pannier.spring.Pod.Find;
import io.pannier.spring.Pod.Users;
import java.util.List;
import java.util.concurrent.Callable;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;
import org.springframework.cache.CacheManager;
import org.springframework.cache.transaction.TransactionAwareCacheManagerProxy;
import org.springframework.transaction.TransactionDefinition;
import org.springframework.transaction.support.DefaultTransactionDefinition;

class TransactionsIT {
  @AutoClose private final PannierClient client = PannierClient.create();
  private final CacheManager manager = new PannierCacheManager(client, "spring");
  @AutoClose private final Pod plain = new Pod(manager);
  @AutoClose private final Pod aware = new Pod(new TransactionAwareCacheManagerProxy(manager));
  private final Users users = aware.users;
  private final List<Find> bothWays = List.of(users::find, users::findOnce);
  private final List<Find> everyWay =
      List.of(users::find, users::findOnce, plain.users::find, plain.users::findOnce);
  private final Transactions transactions = new Transactions();

  private static Object elsewhere(Callable<Object> call) throws Exception {
    return World.together(1, call).get(0);
  }

  @Test
  void anEvictionWaitsForTheCommitAndEndsWhatWasReadMeanwhile() throws Exception {
    for (Find way : bothWays) {
      String id = World.unique();
      var transaction = transactions.getTransaction(null);
      users.delete(id);
      assertEquals("old", elsewhere(() -> way.find(id, () -> "old")));
      transactions.commit(transaction);

      transaction = transactions.getTransaction(null);
      assertEquals("new", way.find(id, () -> "new"));
      transactions.commit(transaction);
      assertEquals("new", way.find(id, () -> "loaded again"));
    }
  }

  @Test
  void aLoadThatIsPutAtTheCommitLosesToAnEarlierEviction() throws Exception {
    String id = World.unique();
    var transaction = transactions.getTransaction(null);
    users.find(id, () -> "old");
    elsewhere(
        () -> {
          users.delete(id);
          return users.find(id, () -> "new");
        });
    transactions.commit(transaction);
    assertEquals("new", users.find(id, () -> "loaded again"));
  }

  @Test
  void aRollbackLeavesNothingThatItsTransactionLoaded() throws Exception {
    for (Find way : everyWay) {
      String id = World.unique();
      var transaction = transactions.getTransaction(null);
      way.find(id, () -> "never committed");
      transactions.rollback(transaction);
      assertEquals("committed", way.find(id, () -> "committed"));
    }
  }

  @Test
  void aRollbackToASavepointEvictsOnlyWhatWasLoadedAfterIt() throws Exception {
    var nested = new DefaultTransactionDefinition(TransactionDefinition.PROPAGATION_NESTED);
    for (Find way : everyWay) {
      String id = World.unique();
      var transaction = transactions.getTransaction(null);
      for (String round : List.of("first", "second")) {
        var savepoint = transactions.getTransaction(nested);
        way.find(id + round, () -> "rolled back");
        transactions.rollback(savepoint);
        way.find(id, () -> round);
      }
      transactions.commit(transaction);
      assertEquals("committed", way.find(id + "first", () -> "committed"));
      assertEquals("committed", way.find(id + "second", () -> "committed"));
      assertEquals("first", way.find(id, () -> "loaded again"));
    }
  }

  @Test
  void aPutFollowsAnEvictionInItsTransaction() throws Exception {
    for (Users each : List.of(users, plain.users)) {
      String id = World.unique();
      var transaction = transactions.getTransaction(null);
      each.delete(id);
      each.save(id, "saved");
      transactions.commit(transaction);
      assertEquals("saved", each.find(id, () -> "loaded"));
    }
  }

  @Test
  void aPutIsStoredAtOnceAndOutlivesARollback() throws Exception {
    String id = World.unique();
    var transaction = transactions.getTransaction(null);
    plain.users.find(id, () -> "loaded");
    plain.users.save(id, "saved");
    assertEquals("saved", elsewhere(() -> users.find(id, () -> "loaded again")));
    transactions.rollback(transaction);
    assertEquals("saved", users.find(id, () -> "loaded again"));
  }
}
