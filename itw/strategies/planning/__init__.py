"""What each engine would hold and send on many workers, found in one process with no weights."""
