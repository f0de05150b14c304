"""The peers' side of the benchmark, for scripts/peers.py. A module holds related families."""
