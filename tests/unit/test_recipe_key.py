"""A recipe's key follows what the recipe does, and nothing else."""

import os
import subprocess
import sys

import pytest

from nox_tiers.models.recipe_key import recipe_key

PROJECT = {
    "noxfile.py": "",
    "shapes.py": """
DEPTH = 2
UNUSED = "old"
def depth(): return DEPTH
""",
    "heavy/__init__.py": "",
    "heavy/writer.py": """
raise ImportError("only a build may import this")
from .layers import COUNT
def write(folder): return "weights"
""",
    "heavy/layers.py": "COUNT = 12",
    "recipes.py": """
import contextlib, dataclasses, enum, functools, json, logging, re, threading
from os import environ
from pathlib import Path
from random import choice
import shapes

HERE = Path(__file__).parent
WIDTH = 64
NAMES = {"query", "key", "value"}
PATTERN = re.compile("proj")
LOCK = threading.Lock()
LOG = logging.getLogger(__name__)
UNRELATED = 1

class Kind(enum.Enum):
    DENSE = "dense"
    SPARSE = "sparse"

class Base:
    def scale(self): return 0.5

@dataclasses.dataclass
class Config(Base):
    heads: int = 4
    extras: list = dataclasses.field(default_factory=lambda: ["bias"])
    @property
    def size(self): return self.heads * 16
    @staticmethod
    def family(): return "llama"
    def __call__(self, folder): return self.size

CONFIG = Config(heads=8)

@functools.cache
def vocabulary(): return 512

@contextlib.contextmanager
def seeded(): yield 1234

def even(n): return n == 0 or odd(n - 1)
def odd(n): return n != 0 and even(n - 1)
CHECKS = {even, odd}

def unrelated(): return "before"

def make(dtype):
    def build(folder, layers, seed=7, *, tied=True):
        "Write the model."
        from heavy.writer import write
        class Local:
            rank = 3
        sizes = [WIDTH * 2 for name in NAMES if name in {"query", "gate"}]
        with LOCK, seeded():
            LOG.info(environ.get("USER"), choice([1]), HERE / "data", __file__)
        return json.dumps([dtype, sizes, CONFIG, Kind.DENSE, PATTERN, CHECKS, shapes.depth(),
                           vocabulary()])
    return build

recipe = functools.partial(make("bf16"), layers=5)
""",
}
KEY = "from nox_tiers.models.recipe_key import recipe_key as key; import recipes; "


def write_project(folder, old="", new=""):
    assert any(old in text for text in PROJECT.values())
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if old else text)
    return folder


@pytest.fixture
def key(tmp_path_factory):
    """The key of the recipe after an edit, each time in a checkout of its own."""

    def key(old="", new="", recipe="recipe"):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(write_project(tmp_path_factory.mktemp("checkout"), old, new))
            try:
                return recipe_key(eval(recipe, vars(__import__("recipes"))), None)
            finally:
                del sys.modules["recipes"], sys.modules["shapes"]

    return key


CHANGES = {
    "code": ("WIDTH * 2", "WIDTH + 2"),
    "library call": ("json.dumps", "json.loads"),
    "default": ("seed=7", "seed=8"),
    "keyword default": ("tied=True", "tied=1"),
    "closure": ("bf16", "fp8"),
    "partial": ("layers=5", "layers=6"),
    "constant": ("WIDTH = 64", "WIDTH = 32"),
    "set": ('"key", ', ""),
    "literal set": ('"gate"', '"up"'),
    "pattern": ("proj", "norm"),
    "path": (".parent", ".parent / 'sub'"),
    "enum": ('"dense"', '"full"'),
    "instance": ("heads=8", "heads=2"),
    "field default": ("int = 4", "int = 6"),
    "field factory": ('"bias"', '"scale"'),
    "property": ("* 16", "* 32"),
    "static method": ("llama", "qwen"),
    "base class": ("0.5", "0.25"),
    "local class": ("rank = 3", "rank = 4"),
    "cached helper": ("512", "256"),
    "decorated helper": ("1234", "4321"),
    "recursive helper": ("n != 0", "n > 0"),
    "another module": ("DEPTH = 2", "DEPTH = 3"),
    "inner import": ('"weights"', '"tensors"'),
    "what that imports": ("COUNT = 12", "COUNT = 24"),
}
NO_CHANGES = {
    "another checkout": ("", ""),
    "moved lines": ("import shapes\n", "import shapes\n\n# a note\nNEW = 1\n"),
    "comment within": ("        class Local", "        # a note\n\n        class Local"),
    "docstring": ("Write the model.", "Save it."),
    "unrelated constant": ("UNRELATED = 1", "UNRELATED = 2"),
    "unrelated function": ("before", "after"),
    "unused member of a module": ('"old"', '"new"'),
    "comment in an inner import": ("COUNT = 12", "# a note\nCOUNT = 12"),
}


@pytest.mark.parametrize("edit", CHANGES.values(), ids=CHANGES)
def test_the_key_changes_with(key, edit):
    assert key(*edit) != key()


@pytest.mark.parametrize("edit", NO_CHANGES.values(), ids=NO_CHANGES)
def test_the_key_stays_with(key, edit):
    assert key(*edit) == key()


@pytest.mark.parametrize("recipe", ["CONFIG", "CONFIG.__call__"])
def test_objects_and_methods_are_recipes_too(key, recipe):
    assert key(recipe=recipe) == key(recipe=recipe) != key("heads=8", "heads=2", recipe)


def test_the_revision_counts():
    assert len({recipe_key(print, revision) for revision in (None, "1", "2")}) == 3


def test_the_key_is_the_same_in_other_processes(key, tmp_path):
    for seed in "123":
        printed = subprocess.check_output(
            [sys.executable, "-c", KEY + "print(key(recipes.recipe, None))"],
            cwd=write_project(tmp_path / seed),
            env=os.environ | {"PYTHONHASHSEED": seed, "USER": seed},
            text=True,
        )
        assert printed.strip() == key()
