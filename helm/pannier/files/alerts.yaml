# templates/alerts.yaml fills in the names in capitals. The braces are Prometheus's own.
# Reads include near hits.
groups:
  - name: pannier
    rules:
      # A full cache is healthy. It thrashes when it also evicts for more than 1% of its reads.
      - alert: PannierL1Thrashing
        expr: |
          max by (namespace, pannier_fleet, pod) (
            cache_l1_memory_bytes{$FLEET} / cache_l1_max_bytes{$FLEET}
          ) > 0.9
          and
          sum by (namespace, pannier_fleet, pod) (rate(cache_l1_eviction_total{$FLEET}[5m]))
          > 0.01 * sum by (namespace, pannier_fleet, pod) (
            rate(cache_l1_hit_total{$FLEET}[5m]) + rate(cache_l1_miss_total{$FLEET}[5m])
            + rate(cache_near_hit_total{$FLEET}[5m])
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }}'s L1 is {{ $value | humanizePercentage }} full and keeps evicting."
          description: Raise l1.max_bytes, or have scans read with no_admit. `pannier simulate` shows what more memory would give.

      # Under one read a second, a handful of loads would be a large share.
      - alert: PannierOriginShareHigh
        expr: |
          sum by (namespace, pannier_fleet, cache_namespace) (rate(cache_origin_request_total{$FLEET}[5m]))
          / (
            sum by (namespace, pannier_fleet, cache_namespace) (
              rate(cache_l1_hit_total{$FLEET}[5m]) + rate(cache_l1_miss_total{$FLEET}[5m])
              + rate(cache_near_hit_total{$FLEET}[5m])
            ) > 1
          ) > $MAX_ORIGIN_SHARE
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the reads of {{ $labels.cache_namespace }} reach its origin."
          description: Look at the fleet dashboard for replies not cached, invalidations and Redis's evictions, then at the TTL.

      # A hit is a read that the near cache, L1 or Redis answers. Under one read a second, the share
      # is noise. The comparison is with the hours before, which outlast the pods of a deploy.
      - alert: PannierHitRateFell
        expr: |
          (
            1 - sum by (namespace, pannier_fleet, cache_namespace) (
              rate(cache_read_duration_seconds_count{$FLEET, tier!~"l1|l2"}[5m])
            ) / (
              sum by (namespace, pannier_fleet, cache_namespace) (
                rate(cache_l1_hit_total{$FLEET}[5m]) + rate(cache_l1_miss_total{$FLEET}[5m])
                + rate(cache_near_hit_total{$FLEET}[5m])
              ) > 1
            )
          ) < 0.8 * (
            1 - sum by (namespace, pannier_fleet, cache_namespace) (
              increase(cache_read_duration_seconds_count{$FLEET, tier!~"l1|l2"}[3h] offset 10m)
            ) / (
              sum by (namespace, pannier_fleet, cache_namespace) (
                increase(cache_l1_hit_total{$FLEET}[3h] offset 10m)
                + increase(cache_l1_miss_total{$FLEET}[3h] offset 10m)
                + increase(cache_near_hit_total{$FLEET}[3h] offset 10m)
              ) > 1000
            )
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate of {{ $labels.cache_namespace }} has fallen to {{ $value | humanizePercentage }}, by over a fifth."
          description: Run `pannier top` in one of its pods to see which key prefixes miss, and `pannier inspect` on such a key to see why.

      # Every pod reports the same Redis, hence max. A failover's jump in the count passes in 5m.
      - alert: PannierRedisEvicting
        expr: |
          max by (namespace, pannier_fleet) (rate(cache_redis_evicted_keys_total{$FLEET}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The Redis of {{ $labels.pannier_fleet }} evicts {{ $value | humanize }} keys a second."
          description: Evicted values miss, and evicted sessions and counters are lost. Raise maxmemory, or store less. `pannier doctor --config /etc/pannier/pannier.yaml` names the server.

      # In a Cluster, these are the figures of the fullest primary.
      - alert: PannierRedisFull
        expr: |
          max by (namespace, pannier_fleet) (
            cache_redis_memory_bytes{$FLEET} / (cache_redis_max_memory_bytes{$FLEET} > 0)
          ) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The Redis of {{ $labels.pannier_fleet }} uses {{ $value | humanizePercentage }} of its maxmemory."
          description: At its limit it evicts keys, or with noeviction refuses new values. Raise maxmemory, or store less. `pannier doctor --config /etc/pannier/pannier.yaml` names the server.

      # The sidecars count these themselves, so it also fires where Redis refuses INFO.
      - alert: PannierRedisRefusingWrites
        expr: |
          sum by (namespace, pannier_fleet) (rate(cache_redis_full_total{$FLEET}[3m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The Redis of {{ $labels.pannier_fleet }} is full, and refuses {{ $value | humanize }} values a second."
          description: Pods share no new values, and writes of sessions and counters fail. Raise maxmemory, and set maxmemory-policy to volatile-lru or volatile-lfu.

      # A burst that is shed is the protection at work. Minutes of it are an outage.
      - alert: PannierOriginShedding
        expr: |
          sum by (namespace, pannier_fleet, cache_namespace) (rate(cache_origin_shed_total{$FLEET}[3m]))
          > 0.01 * sum by (namespace, pannier_fleet, cache_namespace) (
            rate(cache_origin_request_total{$FLEET}[3m])
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanize }} loads and writes a second are kept from the origin of {{ $labels.cache_namespace }}."
          description: Those calls fail or get stale values. The fleet dashboard shows the cause, and the origin's concurrency limit.

      - alert: PannierCallsRefused
        expr: |
          sum by (namespace, pannier_fleet, cache_namespace, limit) (rate(cache_limit_refused_total{$FLEET}[3m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Calls to {{ $labels.cache_namespace }} keep being refused at limits.{{ $labels.limit }}."
          description: Too much waits at once. Look for a slow origin or Redis before you raise the limit.

      - alert: PannierTransportShedding
        expr: |
          sum by (namespace, pannier_fleet, pod, cause) (rate(cache_transport_shed_total{$FLEET}[3m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }}'s sidecar keeps dropping calls to bound its memory: {{ $labels.cause }}."
          description: A client on that pod sends too much at once, or does not read its replies.

      # Each loss may be too short for PannierTrustLost, and each sends that pod's reads past L1.
      - alert: PannierTrustFlapping
        expr: |
          count by (namespace, pannier_fleet) (increase(cache_trust_lost_total{$FLEET}[15m]) > 4)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecars of {{ $labels.pannier_fleet }} keep losing track of the fleet's invalidations."
          description: Look for a slow Redis or a throttled CPU. If neither can be cured, raise max_invalidation_delay.

      # Being at the budget is healthy. Staying past it means that trimming cannot keep up.
      - alert: PannierRedisBookkeepingFull
        expr: |
          max by (namespace, pannier_fleet) (
            cache_redis_bookkeeping_bytes{$FLEET} / cache_redis_bookkeeping_max_bytes{$FLEET}
          ) > 1.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The log and tag marks of {{ $labels.pannier_fleet }} take {{ $value | humanizePercentage }} of their budget in Redis."
          description: Redis evicts values to make room for them. Invalidate less, or raise maxmemory and redis.max_bookkeeping_bytes.

      - alert: PannierTrustLost
        expr: |
          count by (namespace, pannier_fleet) (cache_trusted{$FLEET} == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} sidecars of {{ $labels.pannier_fleet }} cannot follow the fleet's invalidations."
          description: Their reads go to the origins or are marked stale, and their invalidations fail. Run `pannier doctor --config /etc/pannier/pannier.yaml` in one of them.

      # Every pod reports the whole fleet's queue, hence max.
      - alert: PannierWriteBehindBacklog
        expr: |
          max by (namespace, pannier_fleet, cache_namespace) (cache_write_behind_oldest_seconds{$FLEET})
          > $MAX_WRITE_BEHIND_SECONDS
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A write to {{ $labels.cache_namespace }} has waited {{ $value | humanizeDuration }} for its origin."
          description: The origin is down, refuses writes or is too slow. Set fails once the queue is full.

      - alert: PannierWriteBehindDeadLetters
        expr: |
          max by (namespace, pannier_fleet, cache_namespace) (cache_write_behind_dead_letters{$FLEET}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} acknowledged writes to {{ $labels.cache_namespace }} never reached its origin."
          description: See them with `pannier dead-letters`.

      - alert: PannierWriteBehindUnreachable
        expr: |
          min by (namespace, pannier_fleet, cache_namespace) (cache_write_behind_reachable{$FLEET}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A sidecar cannot reach the write-behind queue of {{ $labels.cache_namespace }}."
          description: Its Sets and loads fail, and its backlog figures stand still. Run `pannier doctor --config /etc/pannier/pannier.yaml` in it.

      - alert: PannierOutboxStalled
        expr: |
          max by (namespace, pannier_fleet, cache_namespace) (cache_outbox_draining{$FLEET}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No sidecar follows the commits of {{ $labels.cache_namespace }}."
          description: Old values are served until their TTL. Run `pannier doctor --config /etc/pannier/pannier.yaml` in one of them.

      - alert: PannierSettingsOutdated
        expr: |
          count by (namespace, pannier_fleet) (cache_settings_outdated{$FLEET} == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sidecars of {{ $labels.pannier_fleet }} do not run the settings in their file."
          description: Their logs say why. If they refused the file, no new pod can start with it. If it needs a restart, roll the pods.
