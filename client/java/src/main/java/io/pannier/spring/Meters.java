package io.pannier.spring;

import io.micrometer.core.instrument.FunctionCounter;
import io.micrometer.core.instrument.Gauge;
import io.micrometer.core.instrument.MeterRegistry;
import io.micrometer.core.instrument.Tag;
import io.micrometer.core.instrument.Tags;
import io.micrometer.core.instrument.binder.cache.CacheMeterBinder;
import io.pannier.PannierClient;
import io.pannier.Stats;
import java.util.Map;
import java.util.function.ToLongFunction;

/** The Micrometer meters of a client and of a cache. */
final class Meters {
  private static final Map<String, ToLongFunction<Stats>> COUNTERS =
      Map.of(
          "pannier.near.hits", Stats::nearHits,
          "pannier.sidecar.hits", Stats::sidecarHits,
          "pannier.loads", Stats::loads,
          "pannier.fallbacks", Stats::fallbacks,
          "pannier.errors", Stats::errors,
          "pannier.too.large", Stats::tooLarge,
          "pannier.lost.invalidations", Stats::lostInvalidations);
  private static final Map<String, ToLongFunction<Stats>> GAUGES =
      Map.of(
          "pannier.kept.invalidations",
          Stats::keptInvalidations,
          "pannier.connected",
          stats -> stats.connected() ? 1 : 0);

  private Meters() {}

  static void bind(String beanName, PannierClient client, MeterRegistry registry) {
    var tags = Tags.of("client", beanName);
    COUNTERS.forEach(
        (name, count) ->
            FunctionCounter.builder(name, client, each -> count.applyAsLong(each.stats()))
                .tags(tags)
                .register(registry));
    GAUGES.forEach(
        (name, level) ->
            Gauge.builder(name, client, each -> level.applyAsLong(each.stats()))
                .tags(tags)
                .register(registry));
  }

  /** Meters hold their object weakly, so they are given the counts and not one use of the cache. */
  static final class OfCache extends CacheMeterBinder<PannierCache.Counts> {
    private final PannierCache.Counts counts;

    OfCache(PannierCache cache, Iterable<Tag> tags) {
      super(cache.counts, cache.getName(), tags);
      counts = cache.counts;
    }

    @Override
    protected long hitCount() {
      return counts.hits().sum();
    }

    @Override
    protected Long missCount() {
      return counts.misses().sum();
    }

    @Override
    protected long putCount() {
      return counts.puts().sum();
    }

    /** Only the sidecar knows the size and the evictions. */
    @Override
    protected Long size() {
      return null;
    }

    @Override
    protected Long evictionCount() {
      return null;
    }

    @Override
    protected void bindImplementationSpecificMetrics(MeterRegistry registry) {
      FunctionCounter.builder("cache.removals", counts, each -> each.removals().sum())
          .tags(getTagsWithCacheName())
          .description("Cache removals")
          .register(registry);
    }
  }
}
