"""Races Sardonyx against its peers. `python -m benchmarks --help` lists the commands."""
