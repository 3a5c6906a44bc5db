"""A pytest plugin under which a skipped test fails in CI."""

import os

import pytest

NOT_IN_THE_REPOSITORY = "is absent, and is no part of the repository"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The one exception is a test that lacks other people's data, which no checkout can install. `-ra` lists it."""
    report = yield
    if report.skipped and os.environ.get("CI") and NOT_IN_THE_REPOSITORY not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr[-1]}"
    return report
