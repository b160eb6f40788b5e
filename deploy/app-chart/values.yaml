image: shop:1.0
replicas: 3
# The application listens here, on 0.0.0.0, and the Service has the same port.
port: 8000
# A command to run before each install and upgrade, such as [python, manage.py, migrate].
migrate: []
# By name, such as reprice: {schedule: "0 3 * * *", command: [python, reprice.py]}.
cronJobs: {}

pannier:
  redis:
    existingSecret: redis
    urlKey: url
  settings:
    l1:
      max_bytes: 64MiB
    namespaces:
      links:
        ttl: 10m
        origin:
          type: http
          url: http://127.0.0.1:8080/links/{key}
