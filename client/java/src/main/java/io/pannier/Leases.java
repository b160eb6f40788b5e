package io.pannier;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.CompletableFuture.completedFuture;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.google.protobuf.ByteString;
import io.grpc.Status;
import io.pannier.v1.Absence;
import io.pannier.v1.CacheRecord;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.Failure;
import io.pannier.v1.FillManyRequest;
import io.pannier.v1.FillManyResponse;
import io.pannier.v1.FillRequest;
import io.pannier.v1.FillResponse;
import io.pannier.v1.GetResponse;
import io.pannier.v1.RenewLeasesRequest;
import io.pannier.v1.SetRequest;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Future;

/** The leases that one reply granted. They are renewed until they are filled or given back. */
final class Leases {
  private static final System.Logger LOG = System.getLogger("io.pannier");

  /** One renewal may be lost before the lease runs out. */
  private static final int RENEWALS_PER_LEASE = 3;

  private static final Failure GAVE_UP =
      Failure.newBuilder()
          .setCode(Status.Code.UNKNOWN.value())
          .setMessage("the loader gave its lease back")
          .build();

  private final Link link;
  private final String namespace;
  private final Map<String, FillRequest.Builder> fills = new LinkedHashMap<>();
  private final Set<String> tooLarge = ConcurrentHashMap.newKeySet();
  private final Future<?> renewing;
  private volatile boolean areAllLost;

  Leases(Link link, String namespace, Map<String, GetResponse> leased) {
    this.link = link;
    this.namespace = namespace;
    var renewal = RenewLeasesRequest.newBuilder().setNamespace(namespace);
    leased.forEach(
        (key, reply) -> {
          fills.put(key, givingBack(key, reply));
          renewal.putLeases(key, reply.getLease());
        });
    long ttl = leased.values().stream().mapToLong(GetResponse::getLeaseTtlMs).min().orElseThrow();
    long every = Math.max(ttl / RENEWALS_PER_LEASE, 1);
    renewing =
        link.loop.scheduleWithFixedDelay(() -> renew(renewal.build()), every, every, MILLISECONDS);
  }

  static FillRequest.Builder givingBack(String key, GetResponse leased) {
    return FillRequest.newBuilder().setKey(key).setLease(leased.getLease()).setFailure(GAVE_UP);
  }

  /** Notes what a key's lease is to be filled with. A null value is "not found". */
  void fill(String key, ByteString value, CacheRecord.Builder terms) {
    FillRequest.Builder fill = fills.get(key);
    if (value != null) {
      fill.setRecord(terms.setValue(value));
    } else if (terms.getTagsCount() > 0) {
      fill.setAbsent(Absence.newBuilder().addAllTags(terms.getTagsList()));
    } else {
      // Nobody has said which tags concern the key, so any tag must end its "not found".
      fill.setNotFound(true);
    }
  }

  /** Notes a value that was read before the lease was granted, at the Set's moment. */
  void fill(SetRequest set) {
    fills.get(set.getKey()).setRecord(set.getRecord()).setAsOf(set.getAsOf());
  }

  /** Sends the fills. The caller has its values either way, so a failure is only logged. */
  CompletableFuture<Void> end(CallContext context) {
    renewing.cancel(false);
    return Waits.recover(
        link.callLater(Link.Kind.REPEATABLE, context, connection -> send(connection, context)),
        RuntimeException.class,
        error -> {
          link.counts.errors.increment();
          warnNotCached(error.getMessage());
          return completedFuture(null);
        });
  }

  private CompletableFuture<Void> send(Connection connection, CallContext context) {
    for (FillRequest.Builder fill : fills.values()) {
      var key = new Key(namespace, fill.getKey());
      CacheRecord record = fill.getRecord();
      boolean fits = Names.size(fill.build()) <= Names.room(connection.limits);
      if ((TooLarge.isPastLimit(key, record, connection.limits) || !fits)
          && tooLarge.add(key.text())) {
        link.tooLarge.warn(namespace, link.tooLarge.count(key, record, connection.limits));
      }
      // One that fits is still sent, for the callers that wait for it.
      if (!fits) {
        fill.mergeFrom(TooLarge.reportOf(key, record));
      }
    }
    List<FillRequest> all = fills.values().stream().map(FillRequest.Builder::build).toList();
    return CompletableFuture.allOf(
        Names.split(all, Names::size, connection.limits).stream()
            .map(part -> FillManyRequest.newBuilder().setNamespace(namespace).addAllFills(part))
            .map(
                part ->
                    connection
                        .call(CacheServiceGrpc.getFillManyMethod(), part.build(), context)
                        .thenAccept(reply -> warnOfFailures(part.getFillsList(), reply)))
            .toArray(CompletableFuture<?>[]::new));
  }

  private void renew(RenewLeasesRequest request) {
    if (areAllLost) {
      // This ends the repeats, which a future that never completes would keep for ever.
      throw new CancellationException("the leases have ended");
    }
    var method = CacheServiceGrpc.getRenewLeasesMethod();
    var context = CallContext.untraced(link.deadline());
    // A renewal that fails is made up for by the next.
    var unused =
        link.connect()
            .thenCompose(connection -> connection.call(method, request, context))
            .thenAccept(reply -> areAllLost = reply.getLostKeysCount() == request.getLeasesCount());
  }

  private void warnOfFailures(List<FillRequest> sent, FillManyResponse reply) {
    for (int index = 0; index < reply.getResultsCount(); index++) {
      FillResponse result = reply.getResults(index);
      if (result.hasFailure() && !tooLarge.contains(sent.get(index).getKey())) {
        warnNotCached(result.getFailure().getMessage());
      }
    }
  }

  private void warnNotCached(String why) {
    LOG.log(WARNING, "a load in {0} was not cached: {1}", namespace, why);
  }
}
