"""A gated fault matrix: what is under way, by what changes, by what goes wrong, on each topology.

`cells` has the first two, and `rounds` the faults. One round lets one fault meet every cell, each
on a key of its own. Gates force the order, and the judge of the chaos run decides.
`python -m tests.chaos.matrix` runs it all.
"""
