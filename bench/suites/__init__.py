"""One module for each area. Each lists its comparisons in `COMPARISONS`."""
