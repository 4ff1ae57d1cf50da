"""Running work safely: executors, the ledger, locks, output folders and atomic writes."""
