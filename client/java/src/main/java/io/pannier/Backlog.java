package io.pannier;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.stream.Collectors.groupingBy;

import io.pannier.v1.InvalidateRequest;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Comparator;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.Stream;

/**
 * The invalidations that a process still owes its sidecar, bounded in bytes. It does no I/O.
 *
 * <p>An invalidation is <i>unsent</i> until a sidecar answers it. If the answer is UNAVAILABLE it
 * is <i>held</i>: that sidecar has applied it and is retrying Redis, so reads may go on, but a kill
 * would lose it. A reconnect may reach a new sidecar, so it makes the held ones unsent again.
 *
 * <p>A caller's invalidation ends originals too, so nothing can stand in for it. What a failed Set
 * leaves is <i>copies only</i>, and {@code all} for copies stands in for any number of those. The
 * two sorts have their own names and their own room, so neither weakens the other or crowds it out.
 */
final class Backlog {
  private static final System.Logger LOG = System.getLogger("io.pannier");

  /** For each sort: about 25,000 short keys. */
  private static final long MAX_BYTES = 4 << 20;

  /** An entry's objects and its place in a table. */
  private static final int OVERHEAD_BYTES = 140;

  enum Scope {
    KEY,
    TAG,
    ALL
  }

  /** A key's {@code minVersion} is 0 if it has none. */
  record Name(String namespace, Scope scope, String text, boolean copiesOnly, long minVersion) {
    Name(String namespace, Scope scope, String text, boolean copiesOnly) {
      this(namespace, scope, text, copiesOnly, 0);
    }

    static List<Name> allOf(String namespace, Invalidation what, boolean copiesOnly) {
      List<Name> names = new ArrayList<>();
      for (String key : what.keys()) {
        long minVersion = what.minVersions().getOrDefault(key, 0L);
        names.add(new Name(namespace, Scope.KEY, key, copiesOnly, minVersion));
      }
      what.tags().forEach(tag -> names.add(new Name(namespace, Scope.TAG, tag, copiesOnly)));
      if (what.all()) {
        names.add(new Name(namespace, Scope.ALL, "", copiesOnly));
      }
      return names;
    }

    static Name allCopiesOf(String namespace) {
      return new Name(namespace, Scope.ALL, "", true);
    }

    /** Takes names of one namespace and sort. */
    static InvalidateRequest.Builder requestOf(List<Name> names) {
      var request = InvalidateRequest.newBuilder().setNamespace(names.get(0).namespace);
      for (Name name : names) {
        switch (name.scope) {
          case KEY -> request.addKeys(name.text);
          case TAG -> request.addTags(name.text);
          case ALL -> request.setAll(true);
        }
        if (name.minVersion > request.getMinVersionsOrDefault(name.text, 0)) {
          request.putMinVersions(name.text, name.minVersion);
        }
      }
      return request.setCopiesOnly(names.get(0).copiesOnly);
    }

    /** Returns the bytes that it takes in a request. */
    int size() {
      return Names.size(text) * (minVersion == 0 ? 1 : 2);
    }

    long weight() {
      return 2L * text.length() + OVERHEAD_BYTES;
    }
  }

  /** Each name has the epoch in which it was last added, so an earlier send cannot settle it. */
  private final Map<Name, Long> unsent = new HashMap<>();

  private final Map<Name, Long> held = new HashMap<>();
  private final AtomicLong epoch = new AtomicLong();
  private long reconnectedIn;
  private long lost;
  private long callersBytes;
  private long copiesOnlyBytes;
  private volatile boolean hasUnsent;

  /** The namespaces that have found no room since the backlog was last empty. */
  private final Set<String> warnedOf = new HashSet<>();

  static String notKept(String namespace) {
    return "an invalidation in "
        + namespace
        + " is lost: it was not kept, since too many are waiting: the namespace's copies"
        + " will be dropped instead, but an original that it named may stay";
  }

  /** Grows with each addition and reconnect. A reply from an earlier epoch may be old. */
  long epoch() {
    return epoch.get();
  }

  boolean hasUnsent() {
    return hasUnsent;
  }

  synchronized boolean isEmpty() {
    return unsent.isEmpty() && held.isEmpty();
  }

  synchronized int size() {
    return unsent.size() + held.size();
  }

  synchronized long lost() {
    return lost;
  }

  /** Counts and logs names that were given up. */
  synchronized void noteLost(String namespace, int names, String why) {
    lost += names;
    LOG.log(WARNING, "invalidations in {0} were lost ({1} in all): {2}", namespace, names, why);
  }

  /** Returns the namespaces that have names which no sidecar has answered. */
  synchronized List<String> namespacesWithUnsent() {
    return unsent.keySet().stream().map(Name::namespace).distinct().sorted().toList();
  }

  /** Takes names of one namespace, and returns whether all of them found room. */
  synchronized boolean addUnsent(List<Name> names) {
    return add(names, unsent);
  }

  /** Adds what a sidecar applied but could not record. Takes the epoch from before it was sent. */
  synchronized boolean addHeld(List<Name> names, long sentIn) {
    return add(names, sentIn < reconnectedIn ? unsent : held);
  }

  /** Returns the names to send, in one list for each namespace and sort. */
  synchronized Collection<List<Name>> due(boolean withHeld) {
    return Stream.concat(unsent.keySet().stream(), withHeld ? held.keySet().stream() : Stream.of())
        .collect(groupingBy(name -> List.of(name.namespace, name.copiesOnly)))
        .values();
  }

  /** Forgets the names, unless they were added again after the epoch in which they were sent. */
  synchronized void settle(List<Name> names, long sentIn) {
    for (Name name : names) {
      if (unsent.getOrDefault(name, held.getOrDefault(name, Long.MAX_VALUE)) <= sentIn) {
        remove(name);
      }
    }
    if (isEmpty()) {
      warnedOf.clear();
    }
    hasUnsent = !unsent.isEmpty();
  }

  synchronized void hold(List<Name> names, long sentIn) {
    for (Name name : names) {
      if (sentIn >= reconnectedIn && unsent.getOrDefault(name, Long.MAX_VALUE) <= sentIn) {
        held.put(name, unsent.remove(name));
      }
    }
    hasUnsent = !unsent.isEmpty();
  }

  synchronized void noteReconnect() {
    unsent.putAll(held);
    held.clear();
    reconnectedIn = beginEpoch();
  }

  private boolean add(List<Name> names, Map<Name, Long> table) {
    boolean foundRoom = true;
    for (Name name : names) {
      if (hasRoom(name)) {
        // A name that is still unsent stays so, since a later call than this one may have added it.
        put(name, unsent.containsKey(name) ? unsent : table);
      } else {
        foundRoom = false;
        lost++;
      }
      if (copiesOnlyBytes > MAX_BYTES) {
        tradeCopies();
      }
    }
    if (!foundRoom) {
      String namespace = names.get(0).namespace;
      put(Name.allCopiesOf(namespace), unsent);
      if (warnedOf.add(namespace)) {
        LOG.log(WARNING, notKept(namespace));
      }
    }
    beginEpoch();
    return foundRoom;
  }

  /** Adds a name only if it has room, so that nothing stands in for it. */
  synchronized boolean addIfRoom(Name name, boolean isHeld, long sentIn) {
    return hasRoom(name) && (isHeld ? addHeld(List.of(name), sentIn) : addUnsent(List.of(name)));
  }

  synchronized boolean hasAnyOf(String namespace) {
    return due(true).stream().anyMatch(names -> names.get(0).namespace.equals(namespace));
  }

  synchronized boolean hasRoom(Name name) {
    boolean isKept = unsent.containsKey(name) || held.containsKey(name);
    return name.copiesOnly
        || name.scope == Scope.ALL
        || isKept
        || callersBytes + name.weight() <= MAX_BYTES;
  }

  /** The flag goes first, so a read of the new epoch knows that it must send. */
  private long beginEpoch() {
    hasUnsent = !unsent.isEmpty();
    return epoch.incrementAndGet();
  }

  private void put(Name name, Map<Name, Long> table) {
    remove(name);
    table.put(name, epoch.get() + 1);
    count(name, name.weight());
  }

  private void remove(Name name) {
    if (unsent.remove(name) != null || held.remove(name) != null) {
      count(name, -name.weight());
    }
  }

  private void count(Name name, long bytes) {
    if (name.copiesOnly) {
      copiesOnlyBytes += bytes;
    } else {
      callersBytes += bytes;
    }
  }

  /** Trades the fullest namespace's copies-only keys for all of its copies. */
  private void tradeCopies() {
    List<Name> fullest =
        due(true).stream()
            .filter(names -> names.get(0).copiesOnly)
            .max(Comparator.comparingLong(names -> names.stream().mapToLong(Name::weight).sum()))
            .orElseThrow();
    fullest.forEach(this::remove);
    put(Name.allCopiesOf(fullest.get(0).namespace), unsent);
  }
}
