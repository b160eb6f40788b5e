package io.pannier.proxy;

import io.lettuce.core.ClientOptions;
import io.lettuce.core.RedisClient;
import io.lettuce.core.RedisURI;
import io.lettuce.core.ScriptOutputType;
import io.lettuce.core.api.StatefulRedisConnection;
import io.lettuce.core.api.sync.RedisCommands;
import io.lettuce.core.protocol.ProtocolVersion;
import io.lettuce.core.pubsub.RedisPubSubAdapter;
import java.util.StringJoiner;
import java.util.TreeSet;
import java.util.concurrent.CompletableFuture;
import java.util.regex.Pattern;

/** Lettuce's part in tests/clients/test_redis_clients.py, which has what it must print. */
public final class LettuceScenario {
  private final RedisClient client;
  private final StatefulRedisConnection<String, String> connection;
  private final RedisCommands<String, String> app;
  private final RedisCommands<String, String> otherPod;

  private LettuceScenario(RedisClient client, RedisURI redis) {
    this.client = client;
    connection = client.connect();
    app = connection.sync();
    otherPod = client.connect(redis).sync();
  }

  public static void main(String[] args) throws Exception {
    try (var client = RedisClient.create("redis://127.0.0.1:" + args[0])) {
      var protocol = ProtocolVersion.valueOf("RESP" + args[2]);
      client.setOptions(ClientOptions.builder().protocolVersion(protocol).build());
      new LettuceScenario(client, RedisURI.create("redis://127.0.0.1:" + args[1])).play();
    }
  }

  private void play() throws Exception {
    System.out.println("protocol: " + numberAfter("resp=", app.clientInfo()));
    app.set("price", "old");
    readOften();

    otherPod.set("price", "new");
    while (app.get("price").equals("old")) {
      Thread.onSpinWait();
    }
    System.out.println("another pod's write: " + app.get("price"));

    pipeline();
    transactions();
    script();
    subscribe();
    block();
    readOften();
  }

  private void readOften() {
    int before = getsInRedis();
    var seen = new TreeSet<String>();
    for (int round = 0; round < 100; round++) {
      var values = new StringJoiner(" ").add(app.get("price"));
      app.mget("price", "missing").forEach(value -> values.add(value.getValueOrElse("absent")));
      seen.add(values.toString());
    }
    System.out.printf(
        "100 rounds of GET and MGET: %s, with %d GETs in Redis%n",
        String.join(",", seen), getsInRedis() - before);
  }

  private void pipeline() throws Exception {
    app.set("count", "1");
    connection.setAutoFlushCommands(false);
    var before = connection.async().get("count");
    var sum = connection.async().incr("count");
    var after = connection.async().get("count");
    connection.flushCommands();
    connection.setAutoFlushCommands(true);
    System.out.printf("pipeline: %s %d %s%n", before.get(), sum.get(), after.get());
  }

  private void transactions() {
    app.get("count");
    app.multi();
    app.incr("count");
    app.get("count");
    var results = app.exec().stream().map(String::valueOf).toList();
    System.out.printf("transaction: %s, then %s%n", String.join(" ", results), app.get("count"));

    app.watch("count");
    otherPod.set("count", "10");
    var watched = app.get("count");
    app.multi();
    app.incr("count");
    var outcome = app.exec().wasDiscarded() ? "aborted" : "committed";
    System.out.printf("transaction after another pod's write: %s, then %s%n", outcome, watched);
  }

  private void script() {
    app.get("count");
    Long sum = app.eval("return redis.call('INCR', KEYS[1])", ScriptOutputType.INTEGER, "count");
    System.out.printf("script: %d, then %s%n", sum, app.get("count"));
  }

  private void subscribe() throws Exception {
    var received = new CompletableFuture<String>();
    var subscriber = client.connectPubSub();
    subscriber.addListener(
        new RedisPubSubAdapter<String, String>() {
          @Override
          public void message(String channel, String message) {
            received.complete(message);
          }
        });
    subscriber.sync().subscribe("news");
    app.publish("news", "hello");
    System.out.println("message: " + received.get());
  }

  private void block() throws Exception {
    var popping = client.connect().async().blpop(0, "jobs");
    while (numberAfter("blocked_clients:", otherPod.info("clients")) == 0) {
      Thread.onSpinWait();
    }
    var meanwhile = app.get("price");
    app.rpush("jobs", "job");
    System.out.printf(
        "blocking pop: %s, after a read of %s%n", popping.get().getValue(), meanwhile);
  }

  private int getsInRedis() {
    return numberAfter("cmdstat_get:calls=", otherPod.info("commandstats"));
  }

  /** Redis leaves out the count of a command that has never run, which is 0. */
  private static int numberAfter(String label, String info) {
    var match = Pattern.compile(label + "(\\d+)").matcher(info);
    return match.find() ? Integer.parseInt(match.group(1)) : 0;
  }
}
