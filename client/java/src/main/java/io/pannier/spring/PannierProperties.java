package io.pannier.spring;

import io.pannier.PannierClient;
import java.time.Duration;
import java.util.Map;
import java.util.Optional;
import org.springframework.boot.context.properties.ConfigurationProperties;
import org.springframework.boot.context.properties.bind.DefaultValue;
import org.springframework.util.unit.DataSize;

/** The {@code pannier.*} properties. A null one leaves the client's own default. */
@ConfigurationProperties("pannier")
record PannierProperties(
    String address,
    String token,
    Duration timeout,
    Duration loadTimeout,
    Duration connectWait,
    DataSize nearCacheBytes,
    @DefaultValue Cache cache) {

  /** The cache manager's properties. {@code ttls} has the caches with a TTL of their own. */
  record Cache(
      @DefaultValue("default") String namespace,
      Duration ttl,
      @DefaultValue Map<String, Duration> ttls) {}

  PannierClient.Builder toBuilder() {
    var builder = PannierClient.builder();
    Optional.ofNullable(address).filter(text -> !text.isEmpty()).ifPresent(builder::address);
    Optional.ofNullable(token).ifPresent(builder::token);
    Optional.ofNullable(timeout).ifPresent(builder::timeout);
    Optional.ofNullable(loadTimeout).ifPresent(builder::loadTimeout);
    Optional.ofNullable(connectWait).ifPresent(builder::connectWait);
    Optional.ofNullable(nearCacheBytes).map(DataSize::toBytes).ifPresent(builder::nearCacheBytes);
    return builder;
  }

  /** Leaves the token out. */
  @Override
  public String toString() {
    return "PannierProperties[address=" + address + "]";
  }
}
