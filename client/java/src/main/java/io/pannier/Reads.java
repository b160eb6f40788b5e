package io.pannier;

import static java.lang.System.Logger.Level.DEBUG;

import io.grpc.Deadline;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.GetManyRequest;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.Outcome;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicReference;

/** Reads from the sidecar, whose replies go into the near cache. */
final class Reads {
  private static final Duration LAST_REPORT = Duration.ofMillis(250);
  private static final GetResponse MISS =
      GetResponse.newBuilder().setOutcome(Outcome.OUTCOME_MISS).build();

  private final Link link;
  private final NearCache near;

  Reads(Link link, NearCache near) {
    this.link = link;
    this.near = near;
  }

  /** Takes a request with only its options. Throws if the read fails. */
  GetResponse one(Key key, GetRequest.Builder options, Deadline deadline) {
    options.setNamespace(key.namespace()).setKey(Names.checked(key.text()));
    if (link.target.isOff) {
      return MISS;
    }
    Connection known = link.connection(deadline);
    GetRequest request = withNearHits(key, options, known);
    NearCache.Sent sent = near.now();
    GetResponse reply =
        link.call(
            Link.Kind.REPEATABLE, deadline, connection -> connection.reads.read(request, deadline));
    return accept(key, reply, known, sent);
  }

  /** Like {@link #one}, but returns at once. */
  CompletableFuture<GetResponse> oneLater(Key key, GetRequest.Builder options, Deadline deadline) {
    options.setNamespace(key.namespace()).setKey(Names.checked(key.text()));
    if (link.target.isOff) {
      return CompletableFuture.completedFuture(MISS);
    }
    var used = new AtomicReference<Connection>();
    NearCache.Sent sent = near.now();
    return link.callLater(
            Link.Kind.REPEATABLE,
            deadline,
            connection -> {
              used.set(connection);
              return connection.reads.read(withNearHits(key, options, connection), deadline);
            })
        .thenApply(reply -> accept(key, reply, used.get(), sent));
  }

  private GetRequest withNearHits(Key key, GetRequest.Builder options, Connection connection) {
    if (near.worksWith(connection)) {
      options.setWantReuse(true).setNearHits(near.takeHits(key));
      options.setOtherNearHits(near.takeOtherHits(key.namespace()));
    }
    return options.build();
  }

  private GetResponse accept(Key key, GetResponse reply, Connection known, NearCache.Sent sent) {
    if (reply.hasFailure()) {
      throw PannierException.of(reply.getFailure());
    }
    near.keep(key, reply, known, sent);
    return reply;
  }

  /** Returns each key's reply, which may be a failure. Only the near cache's misses are asked. */
  Map<String, GetResponse> many(String namespace, List<String> keys) {
    Map<String, GetResponse> replies = new HashMap<>();
    List<String> missing = new ArrayList<>();
    for (String key : keys) {
      GetResponse copy = link.target.isOff ? MISS : near.hit(new Key(namespace, key));
      if (copy == null) {
        missing.add(key);
      } else {
        replies.put(key, copy);
      }
    }
    if (missing.isEmpty()) {
      return replies;
    }
    for (List<String> batch :
        Names.split(missing, key -> key, link.connection(link.deadline()).limits)) {
      int asked;
      do {
        asked = batch.size();
        ask(namespace, batch, replies, link.deadline());
        batch = batch.stream().filter(key -> replies.get(key).getFailure().getDidNotFit()).toList();
      } while (!batch.isEmpty() && batch.size() < asked);
    }
    return replies;
  }

  /** Empties the near cache, and reports its last hits for the sidecar's metrics. */
  void close() {
    Deadline deadline = Waits.after(LAST_REPORT);
    try {
      near.clear().forEach(namespace -> ask(namespace, List.of(), Map.of(), deadline));
    } catch (PannierException | CancellationException error) {
      System.getLogger("io.pannier").log(DEBUG, "the last near hits were not reported", error);
    }
  }

  private void ask(
      String namespace, List<String> keys, Map<String, GetResponse> replies, Deadline deadline) {
    Connection known = link.connection(deadline);
    keys.forEach(key -> Names.checkFits(key, known.limits));
    var request = GetManyRequest.newBuilder().setNamespace(namespace).addAllKeys(keys);
    if (near.worksWith(known)) {
      request.setWantReuse(true).setOtherNearHits(near.takeOtherHits(namespace));
      keys.forEach(key -> request.addNearHits(near.takeHits(new Key(namespace, key))));
    }
    NearCache.Sent sent = near.now();
    var results =
        link.call(
            Link.Kind.REPEATABLE,
            deadline,
            connection ->
                connection.call(CacheServiceGrpc.getGetManyMethod(), request.build(), deadline));
    for (int index = 0; index < keys.size(); index++) {
      replies.put(keys.get(index), results.getResults(index));
      near.keep(new Key(namespace, keys.get(index)), results.getResults(index), known, sent);
    }
  }
}
