"""The oracles that the search asks, and what they keep: verdicts, costs and confirmed files."""
