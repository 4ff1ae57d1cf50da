"""The small language models that `dsir mix` trains."""
