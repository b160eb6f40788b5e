package io.pannier.spring;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;

import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.HexFormat;
import java.util.List;
import org.springframework.cache.interceptor.SimpleKey;
import org.springframework.core.convert.ConversionFailedException;
import org.springframework.core.convert.TypeDescriptor;
import org.springframework.format.support.DefaultFormattingConversionService;
import org.springframework.util.ObjectUtils;
import org.springframework.util.ReflectionUtils;

/** Spells keys as RedisCache does by default, so that two are equal exactly when they are there. */
final class Keys {
  private static final String SEPARATOR = "::";

  /** This many code points always fit the sidecar's default limit. */
  private static final int LONGEST_WHOLE = 250;

  /** What a longer key keeps before its hash. The command line spells it the same way. */
  private static final int KEPT_START = 200;

  private static final TypeDescriptor TEXT = TypeDescriptor.valueOf(String.class);
  private static final DefaultFormattingConversionService CONVERSIONS =
      new DefaultFormattingConversionService();

  static {
    CONVERSIONS.addConverter(SimpleKey.class, String.class, SimpleKey::toString);
  }

  private Keys() {}

  static String of(String cache, Object key) {
    return fitted(cache + SEPARATOR + spell(key));
  }

  /** Returns the tag whose invalidation clears the cache. */
  static String tagOf(String cache) {
    return fitted(cache) + SEPARATOR;
  }

  /**
   * Returns the tags of a value, given its key from {@link #of}. Redis clears by prefix, so "a" and
   * "a::b" both clear "a::b::c", whichever of them stored it.
   */
  static List<String> tagsOf(String cache, String key) {
    // A shortened key may have lost the end of its cache's name.
    String name = key.startsWith(cache + SEPARATOR) ? key : cache + SEPARATOR;
    List<String> tags = new ArrayList<>();
    for (int end = name.indexOf(SEPARATOR); end >= 0; end = name.indexOf(SEPARATOR, end + 1)) {
      tags.add(tagOf(name.substring(0, end)));
    }
    return tags;
  }

  private static String spell(Object key) {
    // The conversion service would spell these numbers the same, but more slowly.
    if (key instanceof String || key instanceof Long || key instanceof Integer) {
      return key.toString();
    }
    if (CONVERSIONS.canConvert(TypeDescriptor.forObject(key), TEXT)) {
      try {
        return CONVERSIONS.convert(key, String.class);
      } catch (ConversionFailedException error) {
        if (key instanceof Collection<?> items) {
          return spellEach(items);
        } else if (ObjectUtils.isArray(key)) {
          return spellEach(Arrays.asList(ObjectUtils.toObjectArray(key)));
        }
        throw error;
      }
    }
    if (ReflectionUtils.findMethod(key.getClass(), "toString").getDeclaringClass()
        == Object.class) {
      throw new IllegalStateException(
          "a "
              + key.getClass().getName()
              + " cannot be a cache key: give it a toString, or name its id, as in key = \"#a.id\"");
    }
    return key.toString();
  }

  private static String spellEach(Collection<?> items) {
    return items.stream().map(Keys::spell).collect(joining(",", "[", "]"));
  }

  /** Shortens a long name. A lone surrogate becomes "?", as it does on its way to Redis. */
  private static String fitted(String name) {
    byte[] bytes = name.getBytes(UTF_8);
    String text = new String(bytes, UTF_8);
    if (text.codePointCount(0, text.length()) <= LONGEST_WHOLE) {
      return text;
    }
    try {
      return text.substring(0, text.offsetByCodePoints(0, KEPT_START))
          + "#"
          + HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(bytes));
    } catch (NoSuchAlgorithmException error) {
      throw new AssertionError("every JVM has SHA-256", error);
    }
  }
}
