"""Complete programs, each run with `python -m hotrow.examples.NAME`. They need the `examples` extra."""
