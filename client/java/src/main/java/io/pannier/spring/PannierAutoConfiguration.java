package io.pannier.spring;

import io.micrometer.core.instrument.Tag;
import io.micrometer.core.instrument.binder.MeterBinder;
import io.pannier.PannierClient;
import io.pannier.Stats;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnBean;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnExpression;
import org.springframework.boot.autoconfigure.condition.ConditionalOnMissingBean;
import org.springframework.boot.cache.metrics.CacheMeterBinderProvider;
import org.springframework.boot.context.properties.EnableConfigurationProperties;
import org.springframework.boot.context.properties.bind.Bindable;
import org.springframework.boot.context.properties.bind.Binder;
import org.springframework.boot.health.contributor.Health;
import org.springframework.boot.health.contributor.HealthIndicator;
import org.springframework.cache.CacheManager;
import org.springframework.cache.interceptor.CacheAspectSupport;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.core.env.Environment;

/**
 * Gives a Spring Boot application a client, a cache manager, meters and a health indicator, unless
 * it has its own. Boot 3 and 4 have Actuator's types in different packages, so each has its beans.
 */
@AutoConfiguration(
    beforeName = {
      "org.springframework.boot.autoconfigure.cache.CacheAutoConfiguration",
      "org.springframework.boot.cache.autoconfigure.CacheAutoConfiguration"
    })
@EnableConfigurationProperties(PannierProperties.class)
public final class PannierAutoConfiguration {
  private static final String HEALTH = "pannierHealthIndicator";
  private static final String IS_HEALTH_ENABLED =
      "${management.health.pannier.enabled:${management.health.defaults.enabled:true}}";

  /**
   * The status while the sidecar is away. Actuator leaves it out of the application's own. DOWN
   * would fail the probes of a pod that still serves, and of all pods at once after a bad rollout.
   */
  private static final String DEGRADED = "DEGRADED";

  PannierAutoConfiguration() {}

  @Bean
  @ConditionalOnMissingBean
  PannierClient pannierClient(PannierProperties properties) {
    return properties.toBuilder().build();
  }

  /** With {@code spring.cache.type}, the application has chosen one of Boot's own managers. */
  @Bean
  @ConditionalOnBean(CacheAspectSupport.class)
  @ConditionalOnMissingBean(value = CacheManager.class, name = "cacheResolver")
  @ConditionalOnExpression("'${spring.cache.type:}'.isEmpty()")
  PannierCacheManager cacheManager(
      PannierClient client, PannierProperties properties, Environment environment) {
    var cache = properties.cache();
    var manager = new PannierCacheManager(client, cache.namespace()).withDefaults(cache.ttl());
    cache.ttls().forEach(manager::withCache);
    // Actuator gives meters to the caches that exist at startup.
    Binder.get(environment)
        .bind("spring.cache.cache-names", Bindable.listOf(String.class))
        .orElse(List.of())
        .forEach(manager::getCache);
    return manager;
  }

  private static String statusOf(Stats stats) {
    return stats.connected() ? "UP" : DEGRADED;
  }

  private static Map<String, Long> detailsOf(Stats stats) {
    return Map.of(
        "keptInvalidations", stats.keptInvalidations(),
        "lostInvalidations", stats.lostInvalidations());
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(MeterBinder.class)
  static class ClientMeters {
    @Bean
    MeterBinder pannierMetrics(Map<String, PannierClient> clients) {
      return registry -> clients.forEach((name, client) -> Meters.bind(name, client, registry));
    }
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass({MeterBinder.class, CacheMeterBinderProvider.class})
  static class CacheMeters {
    @Bean
    CacheMeterBinderProvider<PannierCache> pannierCacheMeterBinderProvider() {
      return new CacheMeterBinderProvider<>() {
        @Override
        public MeterBinder getMeterBinder(PannierCache cache, Iterable<Tag> tags) {
          return new Meters.OfCache(cache, tags);
        }
      };
    }
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass({
    MeterBinder.class,
    org.springframework.boot.actuate.metrics.cache.CacheMeterBinderProvider.class
  })
  static class CacheMetersOfBoot3 {
    @Bean
    org.springframework.boot.actuate.metrics.cache.CacheMeterBinderProvider<PannierCache>
        pannierBoot3CacheMeterBinderProvider() {
      return new org.springframework.boot.actuate.metrics.cache.CacheMeterBinderProvider<>() {
        @Override
        public MeterBinder getMeterBinder(PannierCache cache, Iterable<Tag> tags) {
          return new Meters.OfCache(cache, tags);
        }
      };
    }
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(HealthIndicator.class)
  @ConditionalOnExpression(IS_HEALTH_ENABLED)
  static class ClientHealth {
    @Bean(HEALTH)
    @ConditionalOnMissingBean(name = HEALTH)
    HealthIndicator health(Map<String, PannierClient> clients) {
      return () -> {
        Stats stats = worstOf(clients);
        return Health.status(statusOf(stats)).withDetails(detailsOf(stats)).build();
      };
    }
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(org.springframework.boot.actuate.health.HealthIndicator.class)
  @ConditionalOnExpression(IS_HEALTH_ENABLED)
  static class ClientHealthOfBoot3 {
    @Bean(HEALTH)
    @ConditionalOnMissingBean(name = HEALTH)
    org.springframework.boot.actuate.health.HealthIndicator health(
        Map<String, PannierClient> clients) {
      return () -> {
        Stats stats = worstOf(clients);
        return org.springframework.boot.actuate.health.Health.status(statusOf(stats))
            .withDetails(detailsOf(stats))
            .build();
      };
    }
  }

  /** Returns the stats of a client that is not connected, or else of any. */
  private static Stats worstOf(Map<String, PannierClient> clients) {
    return clients.values().stream()
        .map(PannierClient::stats)
        .min(Comparator.comparing(Stats::connected))
        .orElseThrow();
  }
}
