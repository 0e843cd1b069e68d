"""The routing of ids between ranks, which happens on the host wherever the rows are."""
