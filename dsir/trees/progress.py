"""Progress bars, on standard error."""

from dsir.progress import ProgressBar


def progress_bar(label: str, total: int | None, unit: str, verbose: bool, delay: float = 0) -> ProgressBar:
    """Return a bar that appears after `delay` seconds, and only if `verbose`."""
    return ProgressBar(desc=label, total=total, unit=f" {unit}", disable=not verbose, delay=delay)
