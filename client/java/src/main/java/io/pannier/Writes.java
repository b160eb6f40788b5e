package io.pannier;

import com.google.protobuf.MessageLite;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.pannier.Backlog.Name;
import io.pannier.PannierException.InvalidRequest;
import io.pannier.PannierException.LimitExceeded;
import io.pannier.v1.AddRequest;
import io.pannier.v1.CacheRecord;
import io.pannier.v1.CacheServiceGrpc;
import io.pannier.v1.DescribeResponse;
import io.pannier.v1.SetManyRequest;
import io.pannier.v1.SetRequest;
import io.pannier.v1.SetResponse;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;

/** Sends the calls that change keys. None is ever sent twice. */
final class Writes {
  private final Link link;

  Writes(Link link) {
    this.link = link;
  }

  <Q, R> R once(MethodDescriptor<Q, R> method, Key key, Q request) {
    link.resender.localLoads.forget(key);
    return link.call(Link.Kind.AT_MOST_ONCE, link.context(), method, request);
  }

  boolean add(AddRequest request) {
    var key = new Key(request.getNamespace(), request.getKey());
    try {
      return once(CacheServiceGrpc.getAddMethod(), key, request).getAdded();
    } catch (LimitExceeded error) {
      throw explain(error, key, request.getRecord(), request);
    }
  }

  SetResult set(SetRequest request) {
    try {
      return send(request);
    } catch (PannierException | CancellationException error) {
      endOldCopies(List.of(request), error);
      throw error;
    }
  }

  /** Takes Sets of one namespace, and gives each key a result or a failure, unless it throws. */
  void setMany(
      List<SetRequest> sets,
      Map<String, SetResult> results,
      Map<String, PannierException> failures) {
    sets.forEach(set -> link.resender.localLoads.forget(keyOf(set)));
    try {
      var limits = link.connection(link.context()).limits;
      for (List<SetRequest> part : Names.split(sets, Names::size, limits)) {
        if (Names.size(part.get(0)) > Names.room(limits)) {
          SetRequest set = part.get(0);
          report(keyOf(set), set.getRecord());
          failures.put(set.getKey(), link.tooLarge.count(keyOf(set), set.getRecord(), limits));
        } else if (!sendTogether(part, results, failures)) {
          part.forEach(set -> sendAlone(set, results, failures));
        }
      }
    } catch (PannierException | CancellationException error) {
      // The source has changed for the keys that were never sent, too.
      endOldCopies(
          sets.stream()
              .filter(
                  set -> !results.containsKey(set.getKey()) && !failures.containsKey(set.getKey()))
              .toList(),
          error);
      throw error;
    }
  }

  /** Returns false if the sidecar is 0.2.0, which has no SetMany. */
  private boolean sendTogether(
      List<SetRequest> sets,
      Map<String, SetResult> results,
      Map<String, PannierException> failures) {
    var request =
        SetManyRequest.newBuilder()
            .setNamespace(sets.get(0).getNamespace())
            .addAllSets(sets)
            .build();
    List<SetResponse> replies;
    try {
      var method = CacheServiceGrpc.getSetManyMethod();
      replies = link.call(Link.Kind.AT_MOST_ONCE, link.context(), method, request).getResultsList();
    } catch (PannierException error) {
      if (error.code == Status.Code.UNIMPLEMENTED) {
        return false;
      }
      throw error;
    }
    for (int index = 0; index < sets.size(); index++) {
      SetResponse reply = replies.get(index);
      if (reply.hasFailure()) {
        SetRequest set = sets.get(index);
        var error = PannierException.of(reply.getFailure());
        fail(set, explain(error, keyOf(set), set.getRecord(), set), failures);
      } else {
        results.put(sets.get(index).getKey(), resultOf(reply));
      }
    }
    return true;
  }

  private void sendAlone(
      SetRequest set, Map<String, SetResult> results, Map<String, PannierException> failures) {
    try {
      results.put(set.getKey(), send(set));
    } catch (PannierException.Unreachable | PannierException.DeadlineExceeded error) {
      throw error;
    } catch (PannierException error) {
      fail(set, error, failures);
    }
  }

  private SetResult send(SetRequest set) {
    try {
      return resultOf(once(CacheServiceGrpc.getSetMethod(), keyOf(set), set));
    } catch (LimitExceeded error) {
      throw explain(error, keyOf(set), set.getRecord(), set);
    }
  }

  /** The error for a write that has failed. If that was for its size, it names the key. */
  private PannierException explain(
      PannierException error, Key key, CacheRecord record, MessageLite request) {
    if (!(error instanceof LimitExceeded)) {
      return error;
    }
    DescribeResponse limits;
    try {
      limits = link.connection(link.fallbackContext()).limits;
    } catch (PannierException away) {
      return error;
    }
    if (!TooLarge.isPastLimit(key, record, limits)) {
      return error;
    }
    if (request.getSerializedSize() > limits.getMaxMessageBytes()) {
      report(key, record); // It was refused unread.
    }
    return link.tooLarge.count(key, record, limits);
  }

  private void report(Key key, CacheRecord record) {
    var report = TooLarge.reportOf(key, record);
    try {
      link.call(
          Link.Kind.REPEATABLE, link.fallbackContext(), CacheServiceGrpc.getFillMethod(), report);
    } catch (PannierException ignored) {
      // The caller's own error names the key all the same.
    }
  }

  private void fail(
      SetRequest set, PannierException error, Map<String, PannierException> failures) {
    failures.put(set.getKey(), error);
    endOldCopies(List.of(set), error);
  }

  /** Keeps an invalidation of the copies that failed Sets were to replace. */
  private void endOldCopies(List<SetRequest> sets, RuntimeException error) {
    if (error instanceof InvalidRequest || error instanceof LimitExceeded) {
      return;
    }
    // A reader changed nothing at the source, so what is cached is no worse for its failure.
    List<Name> names =
        sets.stream()
            .filter(set -> set.getFromWriter() || set.getAsOf() == 0)
            .map(set -> new Name(set.getNamespace(), Backlog.Scope.KEY, set.getKey(), true))
            .toList();
    if (!names.isEmpty()) {
      link.resender.keep(link, names);
    }
  }

  private static Key keyOf(SetRequest set) {
    return new Key(set.getNamespace(), set.getKey());
  }

  private static SetResult resultOf(SetResponse reply) {
    return new SetResult(reply.getApplied(), reply.getConsistencyToken());
  }
}
