"""Running work safely: executors, the ledger, output folders and atomic writes."""
