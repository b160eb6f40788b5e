package io.pannier;

import com.google.protobuf.ByteString;
import io.pannier.PannierException.CodecFailure;
import io.pannier.v1.GetRequest;
import io.pannier.v1.GetResponse;
import io.pannier.v1.WhenLoading;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.zip.CRC32;

/**
 * The keys of one call that has a loader, and what each of them needs next. It does no I/O.
 *
 * <p>A key is first asked for with no wait, so that the short timeout tells a sidecar that is away
 * from a load that is slow. A value that does not decode is a miss: the key is asked for again,
 * with that value's CRC-32, and the sidecar then grants one caller in the fleet a lease.
 */
final class Wanted<T> {
  /** After this many values that do not decode, a key is loaded uncached. */
  static final int MAX_UNDECODABLE = 3;

  /** A key moves down this list for as long as another caller is loading it. */
  private static final List<WhenLoading> STAGES =
      List.of(
          WhenLoading.WHEN_LOADING_RETURN,
          WhenLoading.WHEN_LOADING_UNSPECIFIED,
          WhenLoading.WHEN_LOADING_WAIT);

  final Namespace<T> namespace;
  final WriteOptions options;
  final Map<String, T> found = new HashMap<>();
  final Map<String, PannierException> failures = new LinkedHashMap<>();

  /** Keys to load under a lease, each with the reply that granted it. */
  final Map<String, GetResponse> leased = new LinkedHashMap<>();

  /** Keys to load with no lease, since the cache cannot give them. */
  final List<String> uncached = new ArrayList<>();

  /** Keys to load with no lease, since the sidecar is away. */
  final List<String> fallenBack = new ArrayList<>();

  /** Keys to invalidate before the next request, since a 0.2.0 sidecar ignores the CRCs. */
  final List<String> toInvalidate = new ArrayList<>();

  /** Keys to ask for, each with its place in {@link #STAGES}. */
  private final Map<String, Integer> pending = new LinkedHashMap<>();

  private final Map<String, List<CodecFailure>> codecFailures = new HashMap<>();
  private final Set<String> invalidated = new HashSet<>();
  private final Set<Integer> undecodable = new HashSet<>();
  private Set<Integer> lastNamed = Set.of();

  Wanted(Namespace<T> namespace, WriteOptions options) {
    this.namespace = namespace;
    this.options = options.checkedForCopy();
  }

  static int crcOf(ByteString value) {
    var crc = new CRC32();
    crc.update(value.asReadOnlyByteBuffer());
    return (int) crc.getValue();
  }

  /** Adds a key, with its near copy or null. */
  void add(String key, GetResponse copy) {
    if (copy != null) {
      take(key, copy);
    } else if (namespace.link.target.isOff || RunningLoad.isLoading(namespace.name, key)) {
      uncached.add(key);
    } else {
      pending.put(key, 0);
    }
  }

  boolean hasPending() {
    return !pending.isEmpty();
  }

  /** Returns the keys to ask for next. Those that need no wait come first. */
  List<String> nextKeys() {
    int stage = nextStage();
    return pending.keySet().stream().filter(key -> pending.get(key) == stage).toList();
  }

  boolean nextWaits() {
    return nextStage() > 0;
  }

  GetRequest.Builder nextOptions() {
    lastNamed = Set.copyOf(undecodable);
    return GetRequest.newBuilder()
        .setWantLease(true)
        .setWhenLoading(STAGES.get(nextStage()))
        .addAllUndecodable(lastNamed);
  }

  void take(String key, GetResponse reply) {
    Integer stage = pending.remove(key);
    if (reply.hasFailure()) {
      failures.put(key, PannierException.of(reply.getFailure()));
    } else if (!reply.getLease().isEmpty()) {
      leased.put(key, reply);
    } else if (!Reads.isAnswer(reply)) {
      pending.put(key, Math.min(stage + 1, STAGES.size() - 1));
    } else if (Reads.isFound(reply)) {
      try {
        found.put(key, namespace.decode(key, reply.getValue()));
      } catch (CodecFailure error) {
        passOver(key, reply.getValue(), error);
      }
    }
  }

  /** Takes a value that was loaded in this process, or null for "not found". */
  void takeLoaded(String key, ByteString value) {
    if (value != null) {
      try {
        found.put(key, namespace.decode(key, value));
      } catch (CodecFailure error) {
        failures.put(key, error);
      }
    }
  }

  /** Like {@link #takeLoaded}, for another caller's load, which may have had another codec. */
  void takeShared(String key, ByteString value) {
    takeLoaded(key, value);
    if (failures.remove(key) != null) {
      uncached.add(key);
    }
  }

  /** Gives up on the sidecar for the keys that it has not answered. */
  void fallBack() {
    fallenBack.addAll(pending.keySet());
    pending.clear();
    toInvalidate.clear();
  }

  /**
   * Takes the refusal of a request, and returns whether its CRCs were the cause. A namespace with
   * an origin refuses them, since no loader can replace its values.
   */
  boolean takeRefusal() {
    if (lastNamed.isEmpty()) {
      return false;
    }
    undecodable.clear();
    codecFailures.forEach(
        (key, errors) -> {
          if (pending.remove(key) != null) {
            failures.put(key, errors.get(0));
          }
        });
    return true;
  }

  /** Returns one key's value or null, or throws its failure. */
  T valueOf(String key) {
    if (failures.containsKey(key)) {
      throw failures.get(key);
    }
    return found.get(key);
  }

  private void passOver(String key, ByteString value, CodecFailure error) {
    namespace.warnOfUndecodable(error);
    List<CodecFailure> errors = codecFailures.computeIfAbsent(key, unused -> new ArrayList<>());
    errors.add(error);
    int crc = crcOf(value);
    if (errors.size() > MAX_UNDECODABLE || RunningLoad.isLoading(namespace.name, key)) {
      uncached.add(key);
      return;
    }
    if (errors.size() > 1 && lastNamed.contains(crc) && invalidated.add(key)) {
      toInvalidate.add(key);
    }
    undecodable.add(crc);
    pending.put(key, 0);
  }

  private int nextStage() {
    return pending.values().stream().min(Integer::compare).orElseThrow();
  }
}
