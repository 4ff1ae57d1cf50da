"""The `dsir` command: each module parses flags, calls one job and prints."""
