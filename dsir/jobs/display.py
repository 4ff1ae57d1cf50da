"""A report in a notebook."""

import html
import json
from typing import Any

from dsir.jobs.assessment import PAGE, REPORT
from dsir.runtime.files import as_json, read_json
from dsir.stores.url import Place

# A frame keeps the page's style from the notebook, and the notebook's from the page.
_FRAME = '<iframe sandbox title="Report" srcdoc="{}" width="100%" height="720" style="border: 0"></iframe>'


class Displayed:
    """A base for the results that have a report."""

    out: Place
    report: dict[str, Any]

    def _repr_html_(self) -> str | None:
        """None for a dry run, and for a run whose page is gone or is now another's."""
        if not (self.out / PAGE).is_file() or read_json(self.out / REPORT) != json.loads(
            as_json(self.report)
        ):
            return None
        return _FRAME.format(html.escape((self.out / PAGE).read_bytes().decode()))
