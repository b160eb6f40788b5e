package io.pannier.spring;

import io.pannier.PannierClient;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.cache.annotation.CacheEvict;
import org.springframework.cache.annotation.CachePut;
import org.springframework.cache.annotation.Cacheable;
import org.springframework.cache.annotation.EnableCaching;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Configuration;
import reactor.core.publisher.Mono;

/** A Spring application with every kind of annotated method. */
final class Pod implements AutoCloseable {
  /** Each method runs the body that it is given. */
  static class Users {
    @Cacheable(cacheNames = "users", key = "#id")
    public Object find(Object id, Callable<?> body) throws Exception {
      return body.call();
    }

    @Cacheable(cacheNames = "users", key = "#id", sync = true)
    public Object findOnce(Object id, Callable<?> body) throws Exception {
      return body.call();
    }

    @Cacheable(cacheNames = "users", key = "#id")
    public CompletableFuture<Object> findLater(Object id, Callable<?> body) throws Exception {
      return CompletableFuture.completedFuture(body.call());
    }

    @Cacheable(cacheNames = "users", key = "#id", sync = true)
    public CompletableFuture<Object> findOnceLater(Object id, Callable<?> body) throws Exception {
      return CompletableFuture.completedFuture(body.call());
    }

    @Cacheable(cacheNames = "users", key = "#id")
    public Mono<Object> findMono(Object id, Supplier<Mono<Object>> body) {
      return body.get();
    }

    @Cacheable(cacheNames = "users", key = "#id", sync = true)
    public Mono<Object> findOnceMono(Object id, Supplier<Mono<Object>> body) {
      return body.get();
    }

    @CachePut(cacheNames = "users", key = "#id")
    public Object save(Object id, Object value) {
      return value;
    }

    @CachePut(cacheNames = "users", key = "#id")
    public Object saveSlowly(Object id, Callable<?> body) throws Exception {
      return body.call();
    }

    @CachePut(cacheNames = "users", key = "#id")
    public Mono<Object> saveMono(Object id, Object value) {
      return Mono.just(value);
    }

    @CacheEvict(cacheNames = "users", key = "#id")
    public void delete(Object id) {}

    @CacheEvict(cacheNames = "users", key = "#id", beforeInvocation = true)
    public void deleteFirst(Object id) {}

    @CacheEvict(cacheNames = "users", key = "#id")
    public Mono<Object> deleteMono(Object id) {
      return Mono.just(id);
    }

    @CacheEvict(cacheNames = "users", allEntries = true)
    public void deleteAll() {}
  }

  @Configuration
  @EnableCaching
  static class Caching {}

  interface Find {
    Object find(Object id, Callable<?> body) throws Exception;
  }

  /** Null if the manager was given. */
  final PannierClient client;

  final CacheManager manager;
  final Users users;
  final List<Find> everyWay;
  private final AnnotationConfigApplicationContext context =
      new AnnotationConfigApplicationContext();

  Pod(PannierClient client) {
    this(client, new PannierCacheManager(client, "spring"));
  }

  Pod(CacheManager manager) {
    this(null, manager);
  }

  Pod(PannierClient client, CacheManager manager) {
    this.client = client;
    this.manager = manager;
    context.getBeanFactory().registerSingleton("cacheManager", manager);
    context.register(Caching.class, Users.class);
    context.refresh();
    users = context.getBean(Users.class);
    everyWay =
        List.of(
            users::find,
            users::findOnce,
            (id, body) -> users.findLater(id, body).get(),
            (id, body) -> users.findOnceLater(id, body).get(),
            (id, body) -> users.findMono(id, () -> Mono.fromCallable(body)).block(),
            (id, body) -> users.findOnceMono(id, () -> Mono.fromCallable(body)).block());
  }

  Cache withCache(String name, Duration ttl) {
    return ((PannierCacheManager) manager).withCache(name, ttl).getCache(name);
  }

  @Override
  public void close() {
    context.close();
    if (client != null) {
      client.close();
    }
  }
}
