package io.pannier;

import com.google.protobuf.CodedOutputStream;
import com.google.protobuf.MessageLite;
import io.pannier.v1.DescribeResponse;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.function.ToIntFunction;

/** Keys and tags on their way into requests. */
final class Names {
  /** Room for a request's namespace, token and flags. */
  private static final int ENVELOPE_BYTES = 512;

  /** Room for what comes with each name: a field's header, an id, a count of hits. */
  private static final int BYTES_PER_NAME = 32;

  private Names() {}

  /** Protobuf would send a lone surrogate as "?", and two keys would share a value. */
  static String checked(String name) {
    for (int index = 0; index < name.length(); ) {
      int point = name.codePointAt(index);
      if (point >= Character.MIN_SURROGATE && point <= Character.MAX_SURROGATE) {
        throw new PannierException.InvalidRequest("a key or tag has a lone surrogate");
      }
      index += Character.charCount(point);
    }
    return name;
  }

  static List<String> checked(Collection<String> names) {
    return names.stream().distinct().map(Names::checked).toList();
  }

  /** Returns how many bytes of names or values fit in one request. */
  static long room(DescribeResponse limits) {
    return limits.getMaxMessageBytes() - ENVELOPE_BYTES;
  }

  static int size(String name) {
    return CodedOutputStream.computeStringSizeNoTag(name) + BYTES_PER_NAME;
  }

  static int size(MessageLite item) {
    return item.getSerializedSize() + BYTES_PER_NAME;
  }

  /** Sending it again could never help, so it is invalid and not merely past a limit. */
  static void checkFits(String name, DescribeResponse limits) {
    if (size(name) > room(limits)) {
      throw new PannierException.InvalidRequest("a key or tag is past limits.max_message_bytes");
    }
  }

  /** Splits items into runs that fit one request. An item that fits none is left alone. */
  static <T> List<List<T>> split(List<T> items, ToIntFunction<T> sizeOf, DescribeResponse limits) {
    List<List<T>> runs = new ArrayList<>();
    int start = 0;
    long used = 0;
    for (int index = 0; index < items.size(); index++) {
      int size = sizeOf.applyAsInt(items.get(index));
      if (index > start
          && (used + size > room(limits) || index - start == limits.getMaxKeysPerCall())) {
        runs.add(items.subList(start, index));
        start = index;
        used = 0;
      }
      used += size;
    }
    if (start < items.size()) {
      runs.add(items.subList(start, items.size()));
    }
    return runs;
  }
}
