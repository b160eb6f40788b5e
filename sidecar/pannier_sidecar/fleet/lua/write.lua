#!lua
-- In a Cluster: writes values, ahead of the entry that logs it. A full server refuses it.
-- No script here can read the log, so the sidecar has caught up with it first, to ARGV[3].
entry_nonce, entry_ms = ARGV[1], tonumber(ARGV[2])
return write_values(1, 4,
  {changed_at = {}, invalidated = {}, version = {}, set_may_land = {}, must_hear = {}, after = tonumber(ARGV[3])})
