"""The guard's rules, and the NRI wire that carries them."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuallot.guard import Adjustment, ContainerView, adjust, exposure
from gpuallot.model.config import GuardConfig, Visibility
from gpuallot.nri import wire_pb2 as wire
from gpuallot.nri.creation import read_creation, takes_cdi_names, write_adjustment
from gpuallot.nri.framing import Channel, Decoder, FramingError, Message, encode
from gpuallot.nri.plugin import registration

VISIBLE = "NVIDIA_VISIBLE_DEVICES"
MOUNTS = "/var/run/nvidia-container-devices"
CONFIG = GuardConfig(exempt_namespaces=("ops",), device_variables=("MY_GPUS",))


def view(namespace="default", **fields):
    return ContainerView(namespace, "pod", "uid", "main", **fields)


WAYS_IN = [
    {"env": ((VISIBLE, "all"),)},
    {"env": ((VISIBLE, "void"), (VISIBLE, " 0, 1"))},
    {"env": (("CUDA_VERSION", "9.0"),)},
    {"env": ((VISIBLE, "void"), ("DOCKER_RESOURCE_GPU", "0"))},
    {"env": (("MY_GPUS", "GPU-1"),)},
    {"mounts": (f"{MOUNTS}/0",)},
    {"mounts": (f"/{MOUNTS}all", "/var/lib/../run/nvidia-container-devices/imex/0")},
    {"annotations": {"cdi.k8s.io/x": "nvidia.com/gpu=0"}},
    {"annotations": {"cdi.k8s.io/x": "gpuallot.io/grant=another"}},
]


@pytest.mark.parametrize("granted", [False, True])
@pytest.mark.parametrize("fields", WAYS_IN)
def test_each_way_in_is_seen_and_closed(fields, granted):
    before = view(**fields)
    changes = adjust(before, CONFIG, granted=granted)
    after = view(
        env=(*before.env, *changes.env.items()),
        mounts=tuple(m for m in before.mounts if m not in changes.drop_mounts),
        annotations={
            k: v for k, v in before.annotations.items() if k not in changes.drop_annotations
        },
    )
    assert exposure(before, CONFIG, granted=granted)
    assert exposure(after, CONFIG, granted=granted) is None
    assert adjust(view("ops", **fields), CONFIG, granted=granted) == Adjustment()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"env": ((VISIBLE, "none"),)},
        {"env": ((VISIBLE, "none,="),)},
        {"env": ((VISIBLE, " , "), ("CUDA_VERSION", "9"))},
        {"env": (("CUDA_VERSION", "12"), ("NVIDIA_REQUIRE_CUDA", "cuda>=12"))},
        {"annotations": {"cdi.k8s.io/nic": "intel.com/nic=0"}, "mounts": ("/var/run/secrets",)},
        {"pod_annotations": {"nvidia.cdi.k8s.io/container.other": "nvidia.com/gpu=0"}},
    ],
)
def test_what_is_harmless_is_left_alone(fields):
    assert exposure(view(**fields), CONFIG, granted=False) is None
    assert adjust(view(**fields), CONFIG, granted=False) == Adjustment({VISIBLE: "void"})


def test_visibility_all_opens_only_containers_with_no_grant():
    config, sly = GuardConfig(Visibility.ALL), view(mounts=(f"{MOUNTS}/0",))
    assert adjust(sly, config, granted=False) == Adjustment({VISIBLE: "all"})
    assert adjust(sly, config, granted=True) == Adjustment({VISIBLE: "void"}, sly.mounts)


def test_registration_matches_the_bytes_that_a_real_runtime_accepted():
    assert registration("demo", "10") == bytes.fromhex(
        "00000002 00000044 0000003a 00000001 01 00"
        "0a1c6e72692e706b672e6170692e7631616c706861312e52756e74696d65"
        "120e5265676973746572506c7567696e 1a0a0a0464656d6f12023130"
    )


bodies = st.binary(max_size=20) | st.integers(4080, 9000).map(bytes)
messages = st.builds(
    Message, st.sampled_from(Channel), st.integers(0, 2**32 - 1), st.integers(1, 2), bodies
)


@given(st.lists(messages, max_size=4), st.integers(1, 5000))
def test_messages_survive_any_split_of_the_stream(sent, size):
    stream, decoder = b"".join(map(encode, sent)), Decoder()
    assert [
        m for at in range(0, len(stream), size) for m in decoder.feed(stream[at : at + size])
    ] == sent


def test_no_frame_is_larger_than_the_runtimes_buffer():
    stream, sizes = encode(Message(Channel.PLUGIN, 1, 2, bytes(9000))), []
    while stream:
        sizes.append(struct.unpack_from(">II", stream)[1])
        stream = stream[8 + sizes[-1] :]
    assert sizes == [4096, 4096, 818]


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">II", 3, 0),
        struct.pack(">II", 1, 2**31),
        struct.pack(">IIIIBB", 1, 10, 2**31, 1, 1, 0),
    ],
)
def test_a_broken_peer_is_an_error_and_not_a_growing_buffer(data):
    with pytest.raises(FramingError):
        Decoder().feed(data)


def test_text_that_is_not_utf_8_does_not_get_past_the_guard():
    container = {"env": [b"X=\xff"], "mounts": [{"target": MOUNTS.encode() + b"/\xff"}]}
    seen = read_creation(wire.Creation(container=container).SerializeToString())
    answer = write_adjustment(seen, adjust(seen, CONFIG, granted=False), {})
    (removal,) = wire.CreationAnswer.FromString(answer).changes.mounts
    assert removal.target == f"-{MOUNTS}/".encode() + b"\xff"


@pytest.mark.parametrize(
    ("runtime", "version", "takes"),
    [
        ("containerd", "1.7.24~ds1", False),
        ("containerd", "v1.7.30", True),
        ("containerd", "v2.0.5", False),
        ("v2", "2.1.9+ds1", True),
        ("cri-o", "1.33.1", False),
        ("cri-o", "1.34.0", True),
        ("containerd", "unknown", False),
    ],
)
def test_which_runtimes_take_cdi_devices_from_nri(runtime, version, takes):
    assert takes_cdi_names(runtime, version) is takes


@pytest.mark.parametrize("granted", [False, True])
def test_what_a_compute_domain_gives_its_daemon_and_its_users_passes(granted):
    channel = "/dev/nvidia-caps-imex-channels/channel0"
    container = view(env=((VISIBLE, "void"),), mounts=("/imexd",), devices=(channel,))
    assert adjust(container, CONFIG, granted=granted) == Adjustment({VISIBLE: "void"})
    assert exposure(container, CONFIG, granted=granted) is None
