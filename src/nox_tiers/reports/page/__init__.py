"""report.html: one file that needs no network.

Python writes all that can be read without scripts; they add the timeline and the table of tests.
"""

from nox_tiers.reports.page.document import report_html

__all__ = ["report_html"]
