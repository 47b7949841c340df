"""The agent's readings against `nvidia-smi -q -x`. Needs an NVIDIA GPU whose load is steady."""

import subprocess
from xml.etree import ElementTree

import pytest

from gpuallot.agent.hardware.nvml_watch import CardWatch
from gpuallot.model.config import Config
from gpuallot.nvml.fields import FIELDS
from gpuallot.nvml.looks import CardReading, Looker

# Field: the elements that drivers have shown it in, and how far it may move between two readings.
ELEMENTS = {
    "FB_TOTAL": ("fb_memory_usage/total", 1),
    "FB_RESERVED": ("fb_memory_usage/reserved", 2),
    "FB_USED": ("fb_memory_usage/used", 64),
    "FB_FREE": ("fb_memory_usage/free", 64),
    "GPU_TEMP": ("temperature/gpu_temp", 3),
    "MEMORY_TEMP": ("temperature/memory_temp", 3),
    "GPU_UTIL": ("utilization/gpu_util", 15),
    "ENC_UTIL": ("utilization/encoder_util", 15),
    "MEM_CLOCK": ("clocks/mem_clock", 1),
    "POWER_USAGE": ("*/average_power_draw */power_draw */instant_power_draw", 25),
    "PCIE_REPLAY_COUNTER": ("pci/replay_counter", 0),
    "PCIE_LINK_WIDTH": ("pci/pci_gpu_link_info/link_widths/current_link_width", 0),
    "PCIE_MAX_LINK_GEN": ("pci/pci_gpu_link_info/pcie_gen/max_link_gen", 0),
    "PCIE_MAX_LINK_WIDTH": ("pci/pci_gpu_link_info/link_widths/max_link_width", 0),
    "PCIE_TX_THROUGHPUT": ("pci/tx_util", 20000),
    "PCIE_RX_THROUGHPUT": ("pci/rx_util", 20000),
    "BAR1_TOTAL": ("bar1_memory_usage/total", 1),
    "BAR1_USED": ("bar1_memory_usage/used", 16),
    "MAX_SM_CLOCK": ("max_clocks/sm_clock", 0),
    "MAX_MEM_CLOCK": ("max_clocks/mem_clock", 0),
    "MAX_VIDEO_CLOCK": ("max_clocks/video_clock", 0),
    "MINOR_NUMBER": ("minor_number", 0),
    "POWER_USAGE_INSTANT": ("gpu_power_readings/instant_power_draw */power_draw", 50),
    "ENFORCED_POWER_LIMIT": ("*/current_power_limit */enforced_power_limit", 1),
    "POWER_MGMT_LIMIT_DEF": ("*/default_power_limit", 1),
    "POWER_MGMT_LIMIT_MIN": ("*/min_power_limit", 1),
    "POWER_MGMT_LIMIT_MAX": ("*/max_power_limit", 1),
    "CORRECTABLE_REMAPPED_ROWS": ("remapped_rows/remapped_row_corr", 0),
    "UNCORRECTABLE_REMAPPED_ROWS": ("remapped_rows/remapped_row_unc", 0),
}
# The same, with the factor to our unit, for elements that only some drivers show.
SOMETIMES = {
    "APP_SM_CLOCK": ("applications_clocks/graphics_clock", 0, 1),
    "APP_MEM_CLOCK": ("applications_clocks/mem_clock", 0, 1),
    "SLOWDOWN_TEMP": ("temperature/gpu_temp_slow_threshold", 0, 1),
    "SHUTDOWN_TEMP": ("temperature/gpu_temp_max_threshold", 0, 1),
    "GPU_TEMP_LIMIT": ("temperature/gpu_temp_tlimit", 3, 1),
    "ECC_SBE_AGG_DEV": ("ecc_errors/aggregate/dram_correctable", 0, 1),
    "ECC_DBE_VOL_DEV": ("ecc_errors/volatile/dram_uncorrectable", 0, 1),
    "BANKS_REMAP_ROWS_AVAIL_MAX": ("remapped_rows/*/row_remapper_histogram_max", 0, 1),
    "POWER_VIOLATION": ("*/clocks_event_reasons_counters_sw_power_cap", 10**10, 1000),
    "SYNC_BOOST_VIOLATION": ("*/clocks_event_reasons_counters_sync_boost", 10**10, 1000),
}
TEXTS = {
    "NAME": "product_name",
    "SERIAL": "serial",
    "VBIOS_VERSION": "vbios_version",
    "PCI_BUSID": "pci/pci_bus_id",
    "OEM_INFOROM_VER": "inforom_version/oem_object",
}


@pytest.fixture
def opened(driver):
    library, watch = driver.nvml, CardWatch(Config(), ())
    yield library, watch, watch.listing(library).cards
    watch.xids.close()
    watch.nvml.close()


def figure(gpu, paths):
    """None where nvidia-smi says N/A."""
    words = (gpu.findtext(path, "N/A").split()[0].rstrip("x") for path in paths.split())
    return next((float(word) for word in words if word[0].isdigit()), None)


def test_fields_agree_and_what_a_card_lacks_is_left_out(opened):
    _, watch, count = opened
    looks = [Looker(index, list(FIELDS), 0, watch.xids).look() for index in range(count)]
    report = ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "-q", "-x"]))
    for look, gpu in zip(looks, report.findall("gpu"), strict=True):
        assert look.card.uuid == gpu.findtext("uuid")
        assert look.card.uuid in watch.xids.heard
        assert look.fields["DCGM_FI_DRIVER_VERSION"] == report.findtext("driver_version")
        for name, (paths, slack) in ELEMENTS.items():
            ours, theirs = look.fields.get(f"DCGM_FI_DEV_{name}"), figure(gpu, paths)
            assert ours == (theirs if theirs is None else pytest.approx(theirs, abs=slack)), name
        for name, (paths, slack, factor) in SOMETIMES.items():
            if (theirs := figure(gpu, paths)) is not None:
                ours = look.fields.get(f"DCGM_FI_DEV_{name}")
                assert ours == pytest.approx(theirs * factor, abs=slack), name
        for name, path in TEXTS.items():
            assert look.fields.get(f"DCGM_FI_DEV_{name}", "N/A") == gpu.findtext(path, "N/A"), name
        assert look.fields["DCGM_FI_DEV_COUNT"] == len(report.findall("gpu"))


def test_a_card_can_be_read_from_a_brief_process(opened):
    library, _, _ = opened
    looker = Looker(0, ["DCGM_FI_DEV_GPU_TEMP"], 0)
    probed = looker.probe(library)
    assert isinstance(probed, CardReading), probed
    assert probed.card == looker.look().card
