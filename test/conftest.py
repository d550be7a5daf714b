"""Adds --full, gives the run a compile cache of its own, and lets CI skip nothing."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run tests marked full")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    long = [item for item in items if item.get_closest_marker("full")]
    config.hook.pytest_deselected(items=long)
    items[:] = [item for item in items if item not in long]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = (
            "failed",
            f"CI may not skip: {report.longrepr}",
        )
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The workers of pytest-xdist have their folders side by side, and share it.
        own = tmp_path_factory.getbasetemp()
        run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
        patch.setenv("DSX_CACHE_DIR", str(run / "cache"))
        yield
