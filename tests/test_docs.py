"""Checks the manual's links, and runs the examples of the manual and the docstrings on small data."""

import inspect
import re
import runpy
import shlex
import shutil
import textwrap

import keras
import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, require_weights

import keras_resnet
from keras_resnet.cli import flags, main
from keras_resnet.utils.cpu import has_cpu_flag

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
PAGES_WITH_EXAMPLES = [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())]
# The named builders, such as ResNet50, are instances of the family classes.
PUBLIC_NAMES = [name for name in keras_resnet.__all__ if name.lower() not in keras_resnet.list_models()]
PUBLIC_CALLABLE_NAMES = [name for name in PUBLIC_NAMES if callable(getattr(keras_resnet, name))]
PUBLIC_FUNCTION_NAMES = [name for name in PUBLIC_NAMES if inspect.isfunction(getattr(keras_resnet, name))]


def get_page_id(page):
    return page.stem


def parse_command(line):
    """Returns the arguments for `keras-resnet`, or None if the shell `line` runs something else."""
    words = shlex.split(line, comments=True)
    if words[:1] == ["python"] and words[1].startswith("recipes/"):
        assert (REPOSITORY_ROOT / words[1]).exists()
        return ["train", "--recipe", (REPOSITORY_ROOT / words[1]).stem, *words[2:]]
    return words[1:] if words[:1] == ["keras-resnet"] else None


def run_command(line):
    """Checks the flags of a `keras-resnet` command, and runs it briefly if its data is available."""
    if not (arguments := parse_command(line)):
        return
    flags.parse_flags(flags.define_flags(main.COMMANDS[arguments[0]].flags.split()), arguments[1:])
    is_unsupported = "VNNI" in line and not has_cpu_flag("avx512_vnni")
    # The quickstart has its own test.
    if is_unsupported or any(marker in line for marker in ("not run", "DATA/", "quickstart")):
        return
    if arguments[0] in ("train", "experiment"):
        # One epoch of a segmenter has 1,000 crops.
        arguments += ["--image_size=64", "--set=iterations=2" if "roads" in line else "--epochs=1"]
    assert main.run_cli(arguments) == 0, line


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def example_directory(image_directory, detection_directory, segmentation_directory, tmp_path, monkeypatch):
    """Changes to a directory with the files that the examples name."""
    require_weights("resnet18.a1_in1k")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(image_directory)
    (tmp_path / "boxes").symlink_to(detection_directory)
    (tmp_path / "roads").symlink_to(segmentation_directory)
    shutil.copy(image_directory / "val" / "red" / "000.jpg", "photo.jpg")


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_page_id)
def test_manual_examples_run(page, example_directory):
    text = page.read_text()
    if "# needs onnx" in text:
        pytest.importorskip("tf2onnx")
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(text):
        if language == "python":
            exec(code, namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC_CALLABLE_NAMES)
def test_docstring_example_runs(name, example_directory):
    examples = CODE_BLOCK_PATTERN.findall(inspect.getdoc(getattr(keras_resnet, name)))
    assert examples
    for _, code in examples:
        exec(textwrap.dedent(code), {"keras": keras, "keras_resnet": keras_resnet, "np": np})


@pytest.mark.parametrize("name", PUBLIC_FUNCTION_NAMES)
def test_docstring_describes_every_parameter(name):
    function = getattr(keras_resnet, name)
    documented_names = re.findall(r"(?m)^    \*{0,2}(\w+): ", inspect.getdoc(function))
    assert set(inspect.signature(function).parameters) <= set(documented_names)


def test_reference_is_current():
    script = runpy.run_path(str(DOCS_DIRECTORY / "make_reference.py"))
    expected = script["render_reference"]()
    assert script["REFERENCE_PATH"].read_text() == expected, "run python docs/make_reference.py"


def test_manual_names_every_public_name_in_code():
    text = "".join((DOCS_DIRECTORY / page).read_text() for page in ("reference.md", "models.md"))
    code_spans = re.findall(r"(?m)^#### .*|`[^`\n]+`", text)
    identifiers = set(re.findall(r"\w+", " ".join(code_spans)))
    assert set(PUBLIC_NAMES) - identifiers == set()
