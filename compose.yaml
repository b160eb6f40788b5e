# For development. The host's programs find sidecar-a at 127.0.0.1:7420, the clients' default.
# With it come a second sidecar, a Redis, an origin that serves deploy/compose/origin, and a Redis
# client that goes through a sidecar. See docs/kubernetes.md.
name: pannier

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-pannier-image: &pannier-image
  <<: *locked-down
  build: .

x-sidecar: &sidecar
  <<: *pannier-image
  command: [serve, --config, /etc/pannier/pannier.yaml]
  environment:
    REDIS_URL: redis://redis:6379
    ORIGIN_URL: http://origin:8080
  volumes: ["./deploy/compose:/etc/pannier:ro"]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:7421/healthz')"]
    interval: 2s
    start_period: 30s
  depends_on: [redis, origin]

services:
  sidecar-a:
    <<: *sidecar
    # The API has no TLS and no token here, so publish it on the host's loopback only.
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7431:7421"]

  sidecar-b:
    <<: *sidecar
    ports: ["127.0.0.1:7430:7420", "127.0.0.1:7432:7421"]

  # It shares sidecar-a's loopback, as in a pod, so the Redis proxy is at 127.0.0.1:6379.
  app:
    <<: *locked-down
    image: redis:7.4-alpine
    user: redis
    network_mode: service:sidecar-a
    command: [redis-cli, -r, "-1", -i, "0.1", GET, "products:boots"]
    init: true
    logging: {driver: none}
    depends_on:
      sidecar-a: {condition: service_healthy}

  origin:
    <<: *pannier-image
    entrypoint: [python, -m, http.server, "8080", --directory, /srv]
    init: true
    volumes: ["./deploy/compose/origin:/srv:ro"]

  redis:
    <<: *locked-down
    image: redis:7.4-alpine
    user: redis
    command: [redis-server, --save, "", --maxmemory, 128mb, --maxmemory-policy, volatile-lru]
