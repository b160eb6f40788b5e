package io.pannier;

import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * What to invalidate in a namespace.
 *
 * @param keys these keys
 * @param tags every value that has any of these tags
 * @param all every key
 * @param waitForFleet return only when no member of the fleet can still serve the old values
 * @param minVersions for any of the keys: never cache a version below this
 */
public record Invalidation(
    List<String> keys,
    List<String> tags,
    boolean all,
    boolean waitForFleet,
    Map<String, Long> minVersions) {
  /** Copies the collections, and refuses a version that is negative or of another key. */
  public Invalidation {
    keys = Names.checked(keys);
    tags = Names.checked(tags);
    minVersions = Map.copyOf(minVersions);
    if (!minVersions.isEmpty() && !Set.copyOf(keys).containsAll(minVersions.keySet())) {
      throw new PannierException.InvalidRequest("minVersions names a key that is not in keys");
    }
    if (minVersions.values().stream().anyMatch(version -> version < 0)) {
      throw new PannierException.InvalidRequest("minVersions has a negative version");
    }
  }

  /** Makes an invalidation with no minimum versions. */
  public Invalidation(List<String> keys, List<String> tags, boolean all, boolean waitForFleet) {
    this(keys, tags, all, waitForFleet, Map.of());
  }

  /** Returns an invalidation of these keys. */
  public static Invalidation ofKeys(String... keys) {
    return new Invalidation(List.of(keys), List.of(), false, false);
  }

  /** Returns an invalidation of these tags. */
  public static Invalidation ofTags(String... tags) {
    return new Invalidation(List.of(), List.of(tags), false, false);
  }

  /** Returns an invalidation of the whole namespace. */
  public static Invalidation ofAll() {
    return new Invalidation(List.of(), List.of(), true, false);
  }

  /** Returns this invalidation as a purge, which waits for the fleet. */
  public Invalidation waitingForFleet() {
    return new Invalidation(keys, tags, all, true, minVersions);
  }

  /** Returns this invalidation with the versions that its keys now have at their source. */
  public Invalidation withMinVersions(Map<String, Long> minVersions) {
    return new Invalidation(keys, tags, all, waitForFleet, minVersions);
  }
}
