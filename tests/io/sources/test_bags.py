import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support.footage import render_frame
from tests.support.ros_messages import (
    encode_video_packets,
    make_camera_info_fields,
    make_compressed_depth_fields,
    make_compressed_fields,
    make_image_fields,
    make_zstd_fields,
)
from tests.support.samples import ROOT, call_cli, get_data_path
from tokencut_rt import TokenCutError
from tokencut_rt.errors import SettingsError
from tokencut_rt.io.ros import storage
from tokencut_rt.io.sources.bags import Bag
from tokencut_rt.io.sources.depth_pairs import DepthSource
from tokencut_rt.io.sources.images import to_frame

START = 1_700_000_000  # seconds
IMAGE, COMPRESSED, INFO = (
    f"sensor_msgs/msg/{n}" for n in ("Image", "CompressedImage", "CameraInfo")
)
NOISE = np.random.default_rng(0).integers(0, 256, (8, 160, 200, 3), np.uint8)


def make_message(topic, seconds, fields, frame="camera", message_type=None):
    message_type = message_type or (
        COMPRESSED if "format" in fields else INFO if "k" in fields else IMAGE
    )
    return topic, message_type, round(seconds * 1e9), frame, fields


def make_noise_messages(count=8, topic="/camera/image"):
    return [
        make_message(topic, START + i / 2, make_image_fields(NOISE[i], "rgb8"))
        for i in range(count)
    ]


def write_bag(path, messages, plugin="MCAP", compression=None, empty_topics=()):
    """Write `messages` to a bag. The log time starts at 100 s, and advances 1 ms per message."""
    rosbag1, rosbag2 = (pytest.importorskip(f"rosbags.rosbag{n}") for n in (1, 2))
    ros1 = plugin == "ROS1"
    store = storage._get_type_store(ros1)
    if ros1:
        path = path.with_suffix(".bag")
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[plugin])
        if compression:
            mode = rosbag2.CompressionMode[compression]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    with writer:
        message_types = {
            topic: message_type for topic, message_type, *_ in messages
        } | dict.fromkeys(empty_topics, IMAGE)
        connections = {
            t: writer.add_connection(t, k, typestore=store) for t, k in message_types.items()
        }
        for index, (topic, message_type, stamp, frame, fields) in enumerate(messages):
            time = store.types["builtin_interfaces/msg/Time"](*divmod(stamp, 10**9))
            header = store.types["std_msgs/msg/Header"](*([0] if ros1 else []), time, frame)
            extra = (
                {"timestamp": time, "frame_id": frame}
                if "fox" in message_type
                else {"header": header}
            )
            if message_type == storage.TRANSFORMS:
                fields, extra = {"transforms": [build_transform(store, header, **fields)]}, {}
            if message_type == INFO:
                extra["roi"] = store.types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
                fields = {k.upper() if ros1 and len(k) == 1 else k: v for k, v in fields.items()}
            serialise = store.serialize_ros1 if ros1 else store.serialize_cdr
            data = serialise(store.types[message_type](**fields, **extra), message_type)
            writer.write(connections[topic], 100 * 10**9 + index * 10**6, data)
    return path


def build_transform(store, header, child, translation, rotation):
    names = "TransformStamped", "Transform", "Vector3", "Quaternion"
    stamped, transform, vector, quaternion = (store.types[f"geometry_msgs/msg/{n}"] for n in names)
    return stamped(header, child, transform(vector(*translation), quaternion(*rotation)))


def get_bag_file(bag):
    return next(p for p in bag.iterdir() if p.suffix != ".yaml") if bag.is_dir() else bag


def read_bag(bag, **options):
    """Return the RGB frames of `bag`, and the error message that ended them or None."""
    images = []
    try:
        for frame in Bag(bag, **options):
            images.append(to_frame(frame).to_rgb())
    except TokenCutError as error:
        return images, str(error)
    return images, None


STORAGES = [
    ("MCAP", None),
    ("MCAP", "STORAGE"),
    ("MCAP", "FILE"),
    ("SQLITE3", None),
    ("SQLITE3", "MESSAGE"),
    ("SQLITE3", "FILE"),
    ("ROS1", None),
    ("ROS1", "LZ4"),
]


@pytest.mark.parametrize(("plugin", "compression"), STORAGES)
def test_bag_is_read_complete_and_truncated(tmp_path, plugin, compression):
    bag = write_bag(tmp_path / "bag", make_noise_messages(), plugin, compression)
    bag = bag.rename(bag.with_stem("run #1?"))  # not a valid URI
    file = get_bag_file(bag)
    for path in (bag, file):
        images, error = read_bag(path)
        assert (error, len(Bag(path))) == (None, 8)
        assert (np.array(images) == NOISE).all()

    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 7 // 10])
    images, error = read_bag(bag)
    assert 4 <= len(images) <= 5
    assert (np.array(images) == NOISE[: len(images)]).all()
    assert f"is truncated; {len(images)} frames were read" in error

    for length in (0, 20, 300):
        file.write_bytes(content[:length])
        assert read_bag(file)[0] == []
        assert "not a readable bag" in read_bag(file)[1]


@pytest.mark.parametrize("plugin", ["MCAP", "SQLITE3", "ROS1"])
def test_truncation_at_any_offset_yields_only_valid_frames(tmp_path, plugin):
    frames = NOISE[:4, :40, :60]
    messages = [
        make_message("/image", i, make_image_fields(rgb, "rgb8")) for i, rgb in enumerate(frames)
    ]
    file = get_bag_file(write_bag(tmp_path / "bag", messages, plugin))
    content, counts = file.read_bytes(), []
    for length in range(1, len(content), 997):
        file.write_bytes(content[:length])
        images, error = read_bag(file)
        assert error
        assert all((a == b).all() for a, b in zip(images, frames, strict=False))
        counts.append(len(images))
    assert counts == sorted(counts)
    assert counts[-1] >= 3


def test_zero_filled_tail_is_reported_as_truncated(tmp_path):
    file = get_bag_file(write_bag(tmp_path / "bag", make_noise_messages()))
    file.write_bytes(file.read_bytes()[:-400] + bytes(4096))
    images, error = read_bag(file)
    assert (len(images), "truncated" in error) == (8, True)


def test_write_ahead_log_messages_are_read(tmp_path):
    file = get_bag_file(write_bag(tmp_path / "bag", make_noise_messages(2), "SQLITE3"))
    with closing(sqlite3.connect(file)) as recorder:
        recorder.executescript(
            "PRAGMA journal_mode = WAL; INSERT INTO messages (topic_id, timestamp, data) "
            "SELECT topic_id, timestamp + 5000000, data FROM messages"
        )
        killed = shutil.copytree(file.parent, tmp_path / "killed")
    images, error = read_bag(killed)
    assert (len(images), error) == (4, None)


def test_split_bag_tolerates_missing_metadata_or_file(tmp_path):
    directory = tmp_path / "split"
    directory.mkdir()
    for number, messages in zip(
        (1, 2, 10),
        (make_noise_messages()[:3], make_noise_messages()[3:6], make_noise_messages()[6:]),
        strict=True,
    ):
        get_bag_file(write_bag(tmp_path / str(number), messages)).rename(
            directory / f"run_{number}.mcap"
        )
    assert (np.array(read_bag(directory)[0]) == NOISE).all()

    metadata = {
        "relative_file_paths": [f"run_{n}.mcap" for n in (1, 2, 10)],
        "storage_identifier": "",
    }
    (directory / "metadata.yaml").write_text(json.dumps({"rosbag2_bagfile_information": metadata}))
    (directory / "run_2.mcap").unlink()
    images, error = read_bag(directory)
    assert (len(images), "run_2.mcap cannot be read: No such file" in error) == (5, True)


@pytest.mark.parametrize(
    ("stamps", "seconds"),
    [
        ([START, START + 0.5, START + 1.5], [0, 0.5, 1.5]),
        ([0, 0.5, 1.0], [0, 0.5, 1.0]),
        ([0, 0, 0], [0, 0.001, 0.002]),
        ([50, 0, 51], [0, 0.001, 1]),
        ([50, 51, 7, 7.5], [0, 1, 1.001, 1.501]),
        ([3, START, START + 1], [0, 0.001, 1.001]),
    ],
)
def test_frame_times_use_stamps_and_never_decrease(tmp_path, stamps, seconds):
    fields = make_image_fields(NOISE[0, :4, :4], "rgb8")
    lazy_frames = list(
        Bag(write_bag(tmp_path / "bag", [make_message("/image", s, fields) for s in stamps]))
    )
    assert [frame.seconds for frame in lazy_frames] == pytest.approx(seconds)
    assert [frame.stamp for frame in lazy_frames] == stamps


def test_image_topic_is_selected(tmp_path):
    colour, depth = NOISE[0, :8, :8], np.full((8, 8), 900, np.uint16)
    one_camera = [
        make_message(
            "/depth_camera/color/image_raw/compressed", 1, make_compressed_fields(colour, "png")
        ),
        make_message("/depth_camera/color/image_raw", 1, make_image_fields(colour, "rgb8")),
        make_message("/depth_camera/depth/image_raw", 1, make_image_fields(depth, "16UC1")),
    ]
    bag = write_bag(tmp_path / "one", one_camera, empty_topics=["/unplugged/image"])
    assert Bag(bag).topic == "/depth_camera/color/image_raw"
    assert len(read_bag(bag, topic="depth_camera/depth/image_raw")[0]) == 1
    with pytest.raises(SettingsError, match=r"that have frames: .*got '/unplugged/image'"):
        Bag(bag, "/unplugged/image")

    bag = write_bag(
        tmp_path / "two", make_noise_messages(1, "/left") + make_noise_messages(2, "/right")
    )
    with pytest.raises(SettingsError, match="/left, /right"):
        Bag(bag)
    assert len(Bag(bag, "/right")) == 2
    with pytest.raises(TokenCutError, match="has no frames"):
        Bag(write_bag(tmp_path / "none", [], empty_topics=["/image"]))


def test_transports_of_one_camera_are_not_other_cameras(tmp_path):
    colour, depth = NOISE[0, :8, :8], np.full((8, 8), 900, np.uint16)
    unreadable = {"format": "16UC1; jpeg compressed ", "data": np.zeros(0, np.uint8)}
    transports = {
        "/color/image_raw/zstd": make_zstd_fields(make_image_fields(colour, "rgb8")),
        "/color/image_raw/compressedDepth": unreadable | {"format": "rgb8; compressedDepth"},
        "/color/image_raw/future_codec": unreadable | {"format": "future"},
        "/depth/image_raw/compressed": unreadable,
        "/depth/image_raw/zstd": make_zstd_fields(make_image_fields(depth, "16UC1"), "gzip"),
    }
    messages = [make_message(topic, 1, fields) for topic, fields in transports.items()]
    messages += [message for message in messages if "zstd" not in message[0]]
    info = make_camera_info_fields((8, 8), (9, 9, 4, 4))
    messages.append(make_message("/color/camera_info", 1, info))
    path = write_bag(tmp_path / "compressed", messages)
    for options in ({}, {"topic": "/color/image_raw", "depth_topic": "/depth/image_raw"}):
        assert (np.array(read_bag(path, **options)[0]) == [colour]).all()
        assert read_mean_depths(Bag(path, **options)) == [0.9]

    messages.append(make_message("/color/image_raw", 1, make_image_fields(colour, "rgb8")))
    assert Bag(write_bag(tmp_path / "all", messages)).topic == "/color/image_raw"


def make_ffmpeg_packet(data):
    fields = {"width": 64, "height": 48, "pts": 0, "flags": 0, "is_bigendian": False}
    return fields | {"encoding": "libx264", "data": data}


@pytest.mark.parametrize(
    ("message_type", "fields", "options"),
    [
        (COMPRESSED, lambda data: {"format": "h264", "data": data}, {"bf": "2"}),
        ("foxglove_msgs/msg/CompressedVideo", lambda data: {"format": "h264", "data": data}, {}),
        ("ffmpeg_image_transport_msgs/msg/FFMPEGPacket", make_ffmpeg_packet, {}),
        (COMPRESSED, lambda data: {"format": "h265", "data": data}, {"codec": "libx265"}),
    ],
)
def test_video_frames_keep_message_stamps(tmp_path, message_type, fields, options):
    frames = [np.full((48, 64, 3), (30 + 20 * i, 180, 60), np.uint8) for i in range(8)]
    packets = encode_video_packets(frames, **options)
    messages = [
        make_message("/video", 5 + i, fields(data), message_type=message_type)
        for i, data in packets
    ]
    lazy_frames = list(Bag(write_bag(tmp_path / "bag", messages)))
    assert [frame.stamp for frame in lazy_frames] == list(range(5, 13))
    assert (
        np.abs(np.array([to_frame(frame).to_rgb() for frame in lazy_frames], int) - frames).max()
        < 8
    )


def test_video_may_start_between_key_frames(tmp_path, caplog):
    packets = encode_video_packets([render_frame(i)[0] for i in range(8)], g="4", sc_threshold="0")
    messages = [make_message("/video", i, {"format": "h264", "data": data}) for i, data in packets]
    assert [frame.stamp for frame in Bag(write_bag(tmp_path / "late", messages[2:]))] == [
        4,
        5,
        6,
        7,
    ]
    assert "2 of 6 video packets produced no frame" in caplog.text
    assert "no key frame" in read_bag(write_bag(tmp_path / "none", messages[1:4]))[1]


def make_rgbd_messages(
    lag=0, frame="camera", depth_hw=(24, 32), encode=lambda d: make_image_fields(d, "16UC1")
):
    """Make messages in which frame i is at (1 + i) m. Depth lags by `lag` frames; frame 3 has none."""
    info = make_camera_info_fields((24, 32), (30, 30, 16, 12), (24, 24, 15, 12))
    messages = [(-9, make_message("/camera/color/camera_info", 0, info))]
    for i in range(6):
        colour, depth = NOISE[i, :24, :32], np.full(depth_hw, 1000 + 1000 * i, np.uint16)
        messages.append(
            (i, make_message("/camera/color/image_rect", 9 + i, make_image_fields(colour, "rgb8")))
        )
        if i != 3:
            messages.append(
                (i + lag, make_message("/camera/depth/image", 8.99 + i, encode(depth), frame))
            )
    return [item for _, item in sorted(messages, key=lambda pair: pair[0])]


def read_mean_depths(bag):
    maps = [frame.load_depth and frame.load_depth() for frame in bag]
    return [depth and round(float(depth.metres.mean()), 3) for depth in maps]


@pytest.mark.parametrize(
    ("plugin", "options"),
    [
        ("MCAP", {}),
        ("MCAP", {"lag": 2.5}),
        ("ROS1", {"lag": -1.5}),
        ("SQLITE3", {"encode": lambda depth: make_compressed_depth_fields(depth, "rvl")}),
    ],
)
def test_depth_is_paired_by_stamp(tmp_path, plugin, options):
    path = write_bag(tmp_path / "bag", make_rgbd_messages(**options), plugin)
    assert read_mean_depths(Bag(path)) == [1, 2, 3, None, 5, 6]
    assert next(iter(Bag(path))).load_depth().camera.fx == 24
    assert read_mean_depths(Bag(path, depth_topic="none")) == [None] * 6


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (make_rgbd_messages(frame="depth_optical_frame"), "is not aligned"),
        (make_rgbd_messages(depth_hw=(12, 16)), "the depth is 16 x 12"),
        (make_rgbd_messages()[1:], "such as /camera/color/camera_info"),
    ],
)
def test_invalid_depth_is_skipped_with_one_warning(tmp_path, caplog, messages, cause):
    assert read_mean_depths(Bag(write_bag(tmp_path / "bag", messages))) == [None] * 6
    assert [cause in record.message for record in caplog.records] == [True]


def test_options_replace_calibration_and_unit_of_bag(tmp_path):
    bag = Bag(write_bag(tmp_path / "bag", make_rgbd_messages()[1:]))
    frames = list(DepthSource(None, "40,40,16,12", 1e-4).attach_depth(bag))
    assert read_mean_depths(frames) == [0.1, 0.2, 0.3, None, 0.5, 0.6]
    assert frames[0].load_depth().camera.fx == 40


DEPTH_TOPIC = "/camera/depth/image_raw"


def make_two_sensor_messages(frames=("colour", "depth"), exclude=(), baseline=0.0):
    """Make a card at 1 m on the axis of a depth sensor, which is 0.1 m right of the colour camera."""
    depth = np.full((21, 21), 2000, np.uint16)
    depth[8:13, 8:13] = 1000
    colour_info = make_camera_info_fields((24, 32), (40, 40, 15.5, 11.5))
    colour_info["p"][3] = -40 * baseline
    optical = -0.5, 0.5, -0.5, 0.5  # z forward, in a link whose x is forward and y is left

    def make_transform(parent, child, translation, rotation=(0, 0, 0, 1)):
        fields = {"child": child, "translation": translation, "rotation": rotation}
        return make_message("/tf_static", 0, fields, parent, storage.TRANSFORMS)

    fields = [
        ("/camera/color/image_raw", make_image_fields(NOISE[0, :24, :32], "rgb8"), frames[0]),
        (DEPTH_TOPIC, make_image_fields(depth, "16UC1"), frames[1]),
        ("/camera/color/camera_info", colour_info, frames[0]),
        (
            "/camera/depth/camera_info",
            make_camera_info_fields((21, 21), (20, 20, 10, 10)),
            frames[1],
        ),
    ]
    messages = [make_message(topic, 5, content, frame) for topic, content, frame in fields] + [
        make_transform("/link", "depth", (0, 0, 0), optical),
        make_transform("link", "colour_link", (0, 0.1, 0)),
        make_transform("colour_link", "colour", (0, 0, 0), optical),
    ]
    return [message for message in messages if message[0] not in exclude]


@pytest.mark.parametrize(
    ("plugin", "frames", "left"),
    [
        ("MCAP", ("colour", "depth"), 15),
        ("ROS1", ("colour", "/depth"), 15),
        ("MCAP", ("a", "a"), 11),
    ],
)
def test_unaligned_depth_is_registered(tmp_path, plugin, frames, left):
    (frame,) = Bag(write_bag(tmp_path / "bag", make_two_sensor_messages(frames), plugin))
    depth, expected = frame.load_depth(), np.zeros((24, 32), bool)
    expected[7:17, left : left + 10] = True
    assert depth.camera.fx == 40
    np.testing.assert_array_equal(np.isclose(depth.metres, 1), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exclude": ["/tf_static"]}, "not aligned.*'depth'.*'colour'.*/tf_static"),
        ({"exclude": ["/camera/depth/camera_info"]}, "not aligned.*/camera/depth/camera_info"),
        ({"exclude": ["/camera/color/camera_info"]}, "such as /camera/color/camera_info"),
        ({"frames": ("colour_link", "depth")}, "not aligned.*60 degrees"),
        ({"frames": ("", "")}, "not aligned.*calibrations differ"),
        ({"frames": ("left", "left"), "baseline": 0.1}, "not aligned.*stereo pair"),
    ],
)
def test_unaligned_depth_without_registration_data_is_not_used(tmp_path, caplog, options, cause):
    path = write_bag(tmp_path / "bag", make_two_sensor_messages(**options))
    assert read_mean_depths(Bag(path)) == [None]
    assert re.search(cause, caplog.text)


def test_depth_of_realsense_sdk_recording_is_not_used_unaligned(tmp_path, caplog):
    messages = []
    for stream, fx, fields in (
        ("sensor_0/Depth_0", 20, make_image_fields(np.full((24, 32), 900, np.uint16), "mono16")),
        ("sensor_1/Color_0", 30, make_image_fields(NOISE[0, :24, :32], "rgb8")),
    ):
        info = make_camera_info_fields((24, 32), (fx, fx, 16, 12))
        messages.append(make_message(f"/device_0/{stream}/info/camera_info", 0, info, ""))
        messages.append(make_message(f"/device_0/{stream}/image/data", 1, fields, "0"))
    bag = Bag(write_bag(tmp_path / "bag", messages, "ROS1"))
    assert read_mean_depths(DepthSource(None, "30,30,16,12").attach_depth(bag)) == [None]
    assert "is not aligned" in caplog.text


def test_requested_depth_topic_that_cannot_be_registered_is_rejected(tmp_path):
    path = write_bag(tmp_path / "bag", make_two_sensor_messages(exclude=["/tf_static"]))
    with pytest.raises(TokenCutError, match=f"{DEPTH_TOPIC} is not aligned"):
        Bag(path, depth_topic=DEPTH_TOPIC)


@pytest.mark.slow
def test_cli_and_api_accept_bag(tmp_path, small_cut):
    frames = [render_frame(i)[0] for i in range(3)]
    info = make_camera_info_fields((160, 224), (200, 200, 112, 80))
    messages = [make_message("/camera/camera_info", 0, info)]
    for i, rgb in enumerate(frames):
        depth = np.where(render_frame(i)[1], 1000, 1500).astype(np.uint16)
        messages.append(
            make_message("/camera/image", START + i / 2, make_image_fields(rgb, "rgb8"))
        )
        messages.append(
            make_message("/camera/depth", START + i / 2, make_image_fields(depth, "16UC1"))
        )
    bag = write_bag(tmp_path / "bag", messages)
    stamps = [START, START + 0.5, START + 1]

    for results in (list(small_cut.map(bag)), list(small_cut.video(bag))):
        assert [result.stamp for result in results] == stamps
        assert [result.placement.centre[0, 2] for result in results] == pytest.approx([1] * 3)
    assert [result.time for result in results] == [0, 0.5, 1]
    halved = next(small_cut.map(bag, intrinsics=(100, 100, 112, 80), metres_per_unit=5e-4))
    assert halved.placement.centre[0, 2] == pytest.approx(0.5)
    assert list(small_cut.stream(bag))[-1].stamp == stamps[-1]

    file = get_bag_file(bag)
    file.write_bytes(file.read_bytes()[:-150_000])
    process = call_cli("detect", file, "--json", "--size", 224)
    assert [json.loads(line)["stamp"] for line in process.stdout.splitlines()] == stamps[:2]
    assert (process.returncode, "is truncated" in " ".join(process.stderr.split())) == (1, True)


@pytest.mark.slow
def test_bag_commands_of_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fields = make_image_fields(render_frame(0)[0], "rgb8")
    write_bag(Path("my_bag"), [make_message("/left/image_raw", START, fields)])
    commands = re.findall(r"^tokencut (.*)", (ROOT / "docs/robots.md").read_text("utf-8"), re.M)
    assert commands
    for command in commands:
        process = call_cli(*command.split(), "--size", 224)
        assert process.returncode == 0, process.stderr
        assert json.loads(process.stdout)["stamp"] == START


@pytest.mark.parametrize(
    ("name", "count", "tolerance"),
    [
        ("colour-untyped", 1, 0),
        ("colour-nv", 1, 3),
        ("colour-jpeg-rgb8", 1, 3),
        ("colour-bayer", 1, 6),
        ("colour-bayer-png", 1, 6),
        ("colour-no-metadata", 8, 3),
        ("colour-reindexed", 8, 3),
        ("colour-stamps", 8, 3),
    ],
)
def test_regression_bags_match_reference(name, count, tolerance):
    pytest.importorskip("rosbags")
    images, error = read_bag(get_data_path("cases", "bags", name))
    reference = to_frame(get_data_path("cases", "images", "clean.png")).to_rgb()
    assert (len(images), error) == (count, None)
    assert np.abs(images[0].astype(int) - reference).mean() <= tolerance
