"""What `pannier doctor`, `simulate` and `demo` do. A sidecar that serves imports none of it."""
