"""HIP through ctypes. A whole AMD host cannot be faked, since detection reads /sys."""

import ctypes
import json

import pytest
from support.fake_driver.sitecustomize import Loader

from nox_tiers.host.accelerators import amd
from nox_tiers.host.accelerators.drivers import DriverError, Hip, NoLibrary

ADDRESSES = ["0001:27:00.0", "0001:27:00.1"]  # two partitions of one card


@pytest.fixture
def cards(tmp_path, monkeypatch):
    listed = [{"uuid": f"card{at}", "address": each} for at, each in enumerate(ADDRESSES)]
    listed[0]["faults"] = {"hipMalloc": 2}
    (tmp_path / "cards.json").write_text(json.dumps(listed))
    monkeypatch.setenv("FAKE_DRIVER", str(tmp_path))
    monkeypatch.setattr(ctypes, "CDLL", Loader)
    return lambda mask: monkeypatch.setenv("HIP_VISIBLE_DEVICES", mask)


def test_detected_partitions_are_known_by_the_address_that_hip_gives(tmp_path, cards):
    files = {"dev/kfd": ""}
    for at in range(2):
        node = f"sys/devices/virtual/kfd/kfd/topology/nodes/{at + 2}"
        files[f"dev/dri/renderD{128 + at}"] = ""
        files[f"{node}/properties"] = (
            f"simd_count 152\ndomain 1\nlocation_id {0x2700 + at}\ndrm_render_minor {128 + at}\n"
        )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cards("0,1")
    gpus, _ = amd.find_gpus({}, tmp_path)
    assert [amd.pci_address_of(gpu, tmp_path) for gpu in gpus] == Hip().visible() == ADDRESSES


def test_hip_follows_the_mask_takes_memory_and_names_its_errors(tmp_path, cards):
    cards("")
    assert (Hip().visible(), Hip().version()) == ([], "HIP 6.3")
    cards("1")
    Hip().take(5 << 30)
    assert [file.name.split("_")[:2] for file in tmp_path.glob("*.taken")] == [
        ["card1", str(5 << 30)]
    ]
    cards("0")
    with pytest.raises(DriverError, match=r"hipMalloc gave OUT_OF_MEMORY \(2\)"):
        Hip().take(1)


def test_a_missing_runtime_has_a_remedy(monkeypatch):
    def absent(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", absent)
    with pytest.raises(NoLibrary, match="add its folder to LD_LIBRARY_PATH"):
        Hip()
