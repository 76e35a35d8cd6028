"""A pytest plugin: with EMBANK_TEST_NO_SKIPS=1, as in CI, every skip and expected failure fails.

A skip says that this machine lacks something. Two marks leave out what no set-up could give CI:
`needs_gpu`, and `not_for(name=value)` for a combination of parameters that means nothing.
"""

import os

import pytest

from harness.gpu.target import ON_GPU


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_gpu: run by `make gpu-check` alone")
    config.addinivalue_line("markers", "not_for(**parameters): this combination is no test")


def _applies(item):
    if item.get_closest_marker("needs_gpu") and not ON_GPU:
        return False
    return not any(
        all(item.callspec.params[name] == value for name, value in mark.kwargs.items())
        for mark in item.iter_markers("not_for")
    )


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item)])
    items[:] = filter(_applies, items)


def _failed_if_skipped(report):
    if report.skipped and os.environ.get("EMBANK_TEST_NO_SKIPS") == "1":
        is_expected_failure = vars(report).pop("wasxfail", None) is not None
        reason = "an expected failure" if is_expected_failure else report.longrepr[2]
        report.outcome, report.longrepr = "failed", f"nothing may be skipped here: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))
