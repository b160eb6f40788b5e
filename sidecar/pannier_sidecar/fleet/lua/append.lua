#!lua flags=allow-oom
-- Logs a change. It changes no value.
return {log_change(9)}
