"""Prints how many tests the JUnit reports in a folder hold: in all, failed, and skipped."""

import sys
from pathlib import Path
from xml.etree import ElementTree

cases = [case for report in Path(sys.argv[1]).glob("*.xml") for case in ElementTree.parse(report).iter("testcase")]
outcomes = [{part.tag for part in case} for case in cases]
failed = sum(bool(outcome & {"failure", "error"}) for outcome in outcomes)
disabled = sum(case.get("status") == "notrun" for case in cases)  # GoogleTest's DISABLED_ prefix
print(len(cases), failed, disabled + sum("skipped" in outcome for outcome in outcomes))
