"""The runs that are too long for `make test`. CONTRIBUTING.md has their commands."""
