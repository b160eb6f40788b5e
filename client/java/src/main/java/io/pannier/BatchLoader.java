package io.pannier;

import java.util.List;
import java.util.Map;

/** Reads many values from their source. What it throws reaches its caller unchanged. */
@FunctionalInterface
public interface BatchLoader<T, E extends Exception> {
  /** Returns the keys' values. It leaves out the keys that the source does not have. */
  Map<String, ? extends T> load(List<String> keys) throws E;
}
