"""A history checker: real sidecars and Redis under seeded faults, judged against P1 to P9.

`history` is what gets recorded, `judge` and `atomic_judge` the promises, and `faults` the trouble,
which works on a `rig`. The traffic is in `workloads`, `absences`, `writes`, `atomics` and `probes`.
`trial` runs them together at random, and `python -m tests.chaos` is the long run. `matrix` forces
the orders that chance seldom finds. The Redis port has promises and traffic of its own, in
`port_judge` and `port_trial`.
"""
