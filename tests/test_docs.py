import re
import shlex

import numpy as np
import pytest
from PIL import Image

from tests.support.samples import ROOT, call_cli, load_photo
from tokencut_rt.io.sinks.video_writer import VideoWriter


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_python_blocks(page):
    namespace = {}
    for block in read_code_blocks(page, "python"):
        exec(block, namespace)
    return namespace


def run_commands(page):
    for line in re.findall(r"^tokencut (.*)", "".join(read_code_blocks(page, "sh")), re.MULTILINE):
        arguments = shlex.split(line.replace("live 0", "live clip.mp4 --port 0"), comments=True)
        process = call_cli(*arguments)
        assert process.returncode == 0, process.stderr


@pytest.fixture
def readme_files(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    desk = load_photo("coffee", (400, 600))
    for name in ("desk.jpg", "photos/desk.jpg", "parts/cup/1.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(desk).save(name)
    with VideoWriter(tmp_path / "clip.mp4") as writer:
        for index in range(4):
            writer.write(np.roll(desk[::2, ::2], index, 1), index / 10)
    return tmp_path


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_doc_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_manual_lists_every_extra():
    declared = (ROOT / "pyproject.toml").read_text().split("[project.optional-dependencies]")[1]
    extras = re.findall(r"^([\w-]+) = ", declared.split("\n[")[0], re.MULTILINE)
    section = (ROOT / "docs/hardware.md").read_text("utf-8").split("## Extras")[1].split("\n## ")[0]
    tables = section + (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    first_column = " ".join(re.findall(r"^\| (.*?) \|", tables, re.MULTILINE))
    assert set(re.findall(r"`(.*?)`", first_column)) == set(extras)


@pytest.mark.slow
def test_readme_python_example_runs(readme_files):
    namespace = run_python_blocks("README.md")
    assert (readme_files / "overlay.jpg").exists()
    assert namespace["spoon"].mask[290, 358]
    assert len(namespace["found"].ids)
    assert "cup" in namespace["names"]


@pytest.mark.slow
def test_readme_commands_run(readme_files):
    run_commands("README.md")
    for name in (
        "cutouts/desk_cutout.png",
        "result/overlay.mp4",
        "labels/instances.json",
        "model.onnx",
    ):
        assert (readme_files / name).exists()


@pytest.mark.slow
def test_tutorial_gives_the_results_that_it_states(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = run_python_blocks("docs/tutorial.md")
    assert namespace["main"].masks.shape == (1, 400, 600)
    assert (len(namespace["coins"]), len(namespace["top_row"])) == (24, 6)
    assert Image.open("spoon.png").getpixel((358, 290))[3] == 255
    assert namespace["corrected"].mask[85, 412]
    assert namespace["names"][:3] == ["coin"] * 3
    assert namespace["found"].ids.max() <= 24
    run_commands("docs/tutorial.md")
    assert (tmp_path / "results/coins_labels.png").exists()
