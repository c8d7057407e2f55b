import multiprocessing
import multiprocessing.forkserver
import os

import pytest

# A laptop's proof: the suite runs on CPU ranks unless asked, whatever the machine has.
if os.environ.get("BRIDGE_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["WANDB_MODE"] = "offline"


def pytest_configure():
    from bridge.runtime.megatron import import_quietly

    import_quietly()


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Ranks fork from a process that has the slow imports done."""
    multiprocessing.set_forkserver_preload(["tests.preload"])
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a small random model."""
    from tests.tiny_models import save_tiny_model

    folders = {}

    def folder(family="llama", **edits):
        if (key := repr((family, edits))) not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(family), family, **edits)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    from tests.tiny_pipeline import save_tiny_pipeline

    return save_tiny_pipeline(tmp_path_factory.mktemp("wan"))


@pytest.fixture
def _forget_families():
    from bridge.models.families import FAMILIES

    known = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(known)
