import os
import signal
from unittest import mock

import pytest
import torch
from tensorboard.summary.writer import event_file_writer


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow checks, as CI does")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and the processes to which tests send it would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--slow") or os.environ.get("CI")):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))


@pytest.fixture(autouse=True)
def seeded_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def only_the_device_tests_see_a_gpu(request, monkeypatch):
    if request.path.name != "test_devices.py":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the processes that a test starts


@pytest.fixture(autouse=True, scope="session")
def event_files_sort_in_the_order_of_their_making():
    """Within one second, only a counter tells their names apart, and 10 would sort before 9."""
    for _ in range(100_000):
        event_file_writer._global_uid.get()
