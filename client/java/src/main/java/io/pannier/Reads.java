package io.pannier;

import static java.lang.System.Logger.Level.DEBUG;

import io.grpc.MethodDescriptor;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.GetManyRequest;
import io.pannier.v1.GetManyResponse;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.Outcome;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.LinkedHashMap;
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
  private static final MethodDescriptor<GetManyRequest, GetManyResponse> GET_MANY =
      Payloads.parsingInPlace(CacheServiceGrpc.getGetManyMethod(), GetManyResponse.parser());

  private final Link link;
  private final NearCache near;

  Reads(Link link, NearCache near) {
    this.link = link;
    this.near = near;
  }

  static boolean isFound(GetResponse reply) {
    return reply.getOutcome() == Outcome.OUTCOME_FOUND;
  }

  /** Tells whether the reply is a value or a "not found". */
  static boolean isAnswer(GetResponse reply) {
    return isFound(reply) || reply.getOutcome() == Outcome.OUTCOME_NOT_FOUND;
  }

  /** Takes a request with only its options. Throws if the read fails. */
  GetResponse one(Key key, GetRequest.Builder options, CallContext context) {
    options.setNamespace(key.namespace()).setKey(Names.checked(key.text()));
    if (link.target.isOff) {
      return MISS;
    }
    Connection known = link.connection(context);
    GetRequest request = withNearHits(key, options, known);
    NearCache.Sent sent = near.now();
    GetResponse reply =
        link.call(
            Link.Kind.REPEATABLE, context, connection -> connection.reads.read(request, context));
    return orThrow(accept(key, reply, known, sent));
  }

  /** Like {@link #one}, but returns at once. */
  CompletableFuture<GetResponse> oneLater(
      Key key, GetRequest.Builder options, CallContext context) {
    options.setNamespace(key.namespace()).setKey(Names.checked(key.text()));
    if (link.target.isOff) {
      return CompletableFuture.completedFuture(MISS);
    }
    var used = new AtomicReference<Connection>();
    NearCache.Sent sent = near.now();
    return link.callLater(
            Link.Kind.REPEATABLE,
            context,
            connection -> {
              used.set(connection);
              return connection.reads.read(withNearHits(key, options, connection), context);
            })
        .thenApply(reply -> orThrow(accept(key, reply, used.get(), sent)));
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
    while (!missing.isEmpty()) {
      replies.putAll(some(namespace, missing, GetRequest.newBuilder(), link.context()));
      missing.removeIf(replies::containsKey);
    }
    return replies;
  }

  /** Makes one GetMany, and returns the replies of as many keys as fit it: one at least. */
  Map<String, GetResponse> some(
      String namespace, List<String> keys, GetRequest.Builder options, CallContext context) {
    Connection known = link.connection(context);
    List<String> part = keys.isEmpty() ? keys : Names.split(keys, Names::size, known.limits).get(0);
    part.forEach(key -> Names.checkFits(key, known.limits));
    var request =
        GetManyRequest.newBuilder()
            .setNamespace(namespace)
            .addAllKeys(part)
            .setWantLease(options.getWantLease())
            .setWhenLoading(options.getWhenLoading())
            .addAllUndecodable(options.getUndecodableList());
    if (near.worksWith(known)) {
      request.setWantReuse(true).setOtherNearHits(near.takeOtherHits(namespace));
      part.forEach(key -> request.addNearHits(near.takeHits(new Key(namespace, key))));
    }
    NearCache.Sent sent = near.now();
    List<GetResponse> results =
        link.call(Link.Kind.REPEATABLE, context, GET_MANY, request.build()).getResultsList();
    boolean hasAnyFit = !results.stream().allMatch(reply -> reply.getFailure().getDidNotFit());
    Map<String, GetResponse> replies = new LinkedHashMap<>();
    for (int index = 0; index < part.size(); index++) {
      GetResponse reply = results.get(index);
      if (!(hasAnyFit && reply.getFailure().getDidNotFit())) {
        String key = part.get(index);
        replies.put(key, accept(new Key(namespace, key), reply, known, sent));
      }
    }
    return replies;
  }

  /** Empties the near cache, and reports its last hits for the sidecar's metrics. */
  void close() {
    var context = CallContext.untraced(Waits.after(LAST_REPORT));
    try {
      near.clear().forEach(name -> some(name, List.of(), GetRequest.newBuilder(), context));
    } catch (PannierException | CancellationException error) {
      System.getLogger("io.pannier").log(DEBUG, "the last near hits were not reported", error);
    }
  }

  private GetRequest withNearHits(Key key, GetRequest.Builder options, Connection connection) {
    if (near.worksWith(connection)) {
      options.setWantReuse(true).setNearHits(near.takeHits(key));
      options.setOtherNearHits(near.takeOtherHits(key.namespace()));
    }
    return options.build();
  }

  private GetResponse accept(Key key, GetResponse reply, Connection known, NearCache.Sent sent) {
    if (isAnswer(reply)) {
      link.counts.sidecarHits.increment();
    }
    near.keep(key, reply, known, sent);
    return reply;
  }

  private static GetResponse orThrow(GetResponse reply) {
    if (reply.hasFailure()) {
      throw PannierException.of(reply.getFailure());
    }
    return reply;
  }
}
