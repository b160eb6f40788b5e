#!lua flags=allow-oom
-- Notes that the member ARGV[1] runs now, and keeps only the ARGV[2] names that ran last.
redis.call('ZADD', KEYS[1], digits(now), ARGV[1])
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, digits(-ARGV[2] - 1))
