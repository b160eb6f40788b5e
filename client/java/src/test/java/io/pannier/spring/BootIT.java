package io.pannier.spring;

import static io.pannier.World.eventually;
import static io.pannier.World.unique;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertNotNull;
import static org.junit.jupiter.api.Assertions.assertSame;

import io.micrometer.core.instrument.Meter;
import io.micrometer.core.instrument.MeterRegistry;
import io.pannier.PannierClient;
import io.pannier.World;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.springframework.beans.BeanWrapperImpl;
import org.springframework.boot.Banner;
import org.springframework.boot.WebApplicationType;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.boot.builder.SpringApplicationBuilder;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.cache.annotation.EnableCaching;
import org.springframework.cache.concurrent.ConcurrentMapCacheManager;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.data.redis.cache.RedisCacheManager;
import org.springframework.data.redis.connection.RedisConnectionFactory;

/** Real Boot applications with Actuator. It needs the libraries of boot/pom.xml. */
@Tag("boot")
class BootIT {
  @EnableAutoConfiguration
  @EnableCaching
  static class Application {}

  static class Stock {
    @Bean
    CacheManager cacheManager(RedisConnectionFactory redis) throws Exception {
      return RedisCacheManager.builder(ComparisonIT.writerThatWaits(redis))
          .initialCacheNames(Set.of("users"))
          .enableStatistics()
          .build();
    }
  }

  @Test
  void theCachesHaveTheMetersOfRedisCacheManagers() throws Exception {
    try (var ours =
            boot()
                .properties("pannier.cache.namespace=spring", "pannier.cache.ttls.brief=50ms")
                .run();
        var stock = boot().sources(Stock.class).run()) {
      assertInstanceOf(PannierCacheManager.class, ours.getBean(CacheManager.class));
      assertInstanceOf(RedisCacheManager.class, stock.getBean(CacheManager.class));
      Map<String, Double> expected = metersAfterUse(stock);
      // These two are about the locks of RedisCacheWriter, which are off by default.
      expected.keySet().removeIf(name -> name.contains("pending") || name.contains("lock"));
      assertEquals(4, expected.size());
      assertEquals(expected, metersAfterUse(ours));

      var registry = ours.getBean(MeterRegistry.class);
      assertEquals(1, registry.get("pannier.loads").functionCounter().count());
      assertEquals(1, registry.get("pannier.connected").gauge().value());
      assertEquals("UP", healthOf(ours, "pannier"));

      assertNotNull(registry.get("cache.puts").tag("cache", "brief").functionCounter());
      Cache brief = ours.getBean(CacheManager.class).getCache("brief");
      String id = unique();
      brief.put(id, "value");
      eventually(() -> brief.get(id) == null);
    }
  }

  @Test
  void anApplicationsOwnChoicesHoldAndAnAbsentSidecarFailsNoProbe() throws Exception {
    var absent = new World.Absent();
    try (PannierClient own = absent.client();
        var context =
            boot()
                .properties("spring.cache.type=simple")
                .initializers(each -> each.getBeanFactory().registerSingleton("own", own))
                .run()) {
      assertSame(own, context.getBean(PannierClient.class));
      assertInstanceOf(ConcurrentMapCacheManager.class, context.getBean(CacheManager.class));
      assertFalse(own.stats().connected());
      assertEquals("DEGRADED", healthOf(context, "pannier"));
      assertEquals("UP", healthOf(context));

      absent.arrive();
      eventually(() -> own.stats().connected());
      assertEquals("UP", healthOf(context, "pannier"));
    }
  }

  private static SpringApplicationBuilder boot() {
    return new SpringApplicationBuilder(Application.class)
        .web(WebApplicationType.NONE)
        .bannerMode(Banner.Mode.OFF)
        .properties(
            "spring.cache.cache-names=users",
            "spring.data.redis.port=" + System.getenv("STOCK_PORT"),
            "spring.data.redis.host=127.0.0.1",
            "management.health.redis.enabled=false",
            "logging.level.root=warn");
  }

  /** Uses the cache in every way, and returns its meters by their names and tags. */
  private static Map<String, Double> metersAfterUse(ConfigurableApplicationContext context)
      throws Exception {
    CacheManager manager = context.getBean(CacheManager.class);
    try (var pod = new Pod(manager)) {
      String id = unique();
      for (int call = 0; call < 3; call++) {
        pod.users.find(id, () -> "value");
        pod.users.findOnce(id + "once", () -> "value");
      }
      pod.users.save(id, "saved");
      pod.users.findLater(id, () -> "unused").get();
      pod.users.delete(id);
      manager.getCache("users").get(id);
      manager.getCache("users").putIfAbsent(id, "first");
      manager.getCache("users").putIfAbsent(id, "second");
    }
    // A meter would forget an object that only it holds.
    System.gc();
    Map<String, Double> meters = new TreeMap<>();
    for (Meter meter : context.getBean(MeterRegistry.class).getMeters()) {
      if ("users".equals(meter.getId().getTag("cache"))) {
        String name = meter.getId().getName() + meter.getId().getTags();
        meters.put(name, meter.measure().iterator().next().getValue());
      }
    }
    return meters;
  }

  /** It uses reflection, since Boot 3 and 4 have the endpoint in different packages. */
  private static String healthOf(ConfigurableApplicationContext context, String... path)
      throws Exception {
    Object endpoint = context.getBean("healthEndpoint");
    Object health =
        endpoint
            .getClass()
            .getMethod("healthForPath", String[].class)
            .invoke(endpoint, (Object) path);
    return String.valueOf(new BeanWrapperImpl(health).getPropertyValue("status"));
  }
}
