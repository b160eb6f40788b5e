-- Reads fields of KEYS[1] along with the clock of the shard that holds it.
return {{redis.call('HMGET', KEYS[1], unpack(ARGV)), now_us}}
