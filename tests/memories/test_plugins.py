"""Outside components, and living inside other projects."""

import ast
import shutil
import subprocess
import sys

import pytest
import warm
from helpers import BRIEF, ENV, QUICK, ROOT, errors, mind, results, rows, sets

EXAMPLE = ROOT / "examples/nearest_views.py"
OUTSIDERS = """
import torch, memops
from einops import rearrange

class Grey(memops.Teacher):
    grid, width = (1, 1), 3
    def forward(self, pixels, cameras, depth=None):
        return pixels.mean((3, 4))[:, :, None, None] - 0.5

class Small(memops.Objective):
    def forward(self, evidence):
        return evidence.memory.values.square().mean()

class Mixer(memops.Backbone):
    width = 32
    def __init__(self, config, *, latent_shape, base=None):
        super().__init__(config, latent_shape=latent_shape, base=base)
        self.embed, self.out = memops.PatchEmbed(32, latent_shape, 4), torch.nn.Linear(32, 48)
    def patches(self, latents):
        return self.embed.patches(latents)
    def cameras(self, cameras, origin):
        return self.embed.cameras(cameras, origin)
    def prepare(self, tokens, text, chunk):
        return tokens.values.mean(1)[:, None, None, None]
    def denoise(self, prepared, noisy, timestep, taps=None):
        return rearrange(self.out(self.patches(noisy) + prepared), "b t h w (c p q) -> b t c (h p) (w q)", p=4, q=4)

@memops.hookimpl
def memops_teachers(): return {"grey": Grey}
@memops.hookimpl
def memops_objectives(): return {"small": Small}
@memops.hookimpl
def memops_backbones(): return {"mixer": Mixer}
"""
FAULTY = """
import memops

class Greedy(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        return self.select(state, [0] * 5, embed)

class Rotten(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        tokens = self.select(state, [-1], embed)
        return memops.Tokens(tokens.values / ((~state.observed).sum() != 4) * 0, tokens.positions)

@memops.hookimpl
def memops_operators(): return {"greedy": Greedy, "rotten": Rotten, "recent": Greedy}
"""


def test_a_loose_file_of_15_lines_reaches_the_table(tmp_path, capsys):
    assert len(EXAMPLE.read_text().splitlines()) <= 15
    assert mind("--plugin", EXAMPLE, "--memory", "nearest-views", *QUICK, "--out", tmp_path) == 0
    assert "| nearest-views |" in (tmp_path / "tables.md").read_text()
    assert mind("list", "--plugin", EXAMPLE) == 0
    listed = capsys.readouterr().out
    assert f"nearest-views ({EXAMPLE})" in listed and "gim (built-in)" in listed and "stride=2" in listed


def test_an_outside_teacher_objective_and_backbone_and_an_edit_to_them(tmp_path):
    scores = []
    for name, source in (("first", OUTSIDERS), ("edited", OUTSIDERS.replace("- 0.5", "- 0.9"))):
        (plugin := tmp_path / f"{name}.py").write_text(source)
        words = [
            "--plugin",
            plugin,
            "--teacher",
            "grey",
            "--backbone",
            "mixer",
            *sets(objective__name="geometry+small"),
        ]
        assert mind(*words, *BRIEF, "--out", tmp_path) == 0
        row = results(tmp_path)["rows"][0]
        assert row["teacher"] == "grey" and set(row["curve"][0]) == {"step", "flow", "geometry", "small"}
        scores.append(row["curve"][0]["geometry"])
    assert results(tmp_path)["protocol"]["model"]["backbone"]["name"] == "mixer"
    assert scores[0] != scores[1] and list(tmp_path.glob("rows/*/old-1-seed-0/checkpoint"))


@pytest.mark.usefixtures("with_controls")
def test_faulty_plugins_cost_the_rest_nothing(tmp_path, capsys):
    (faulty := tmp_path / "faulty.py").write_text(FAULTY)
    (broken := tmp_path / "broken.py").write_text("import absent_module")
    words = ["--plugin", faulty, "--plugin", broken, "--memory", "greedy,rotten,lost,recent"]
    assert mind(*words, *QUICK, *sets(world__future=6), "--out", tmp_path) == 1
    said = "\n".join(errors(capsys))
    assert f"plugin {faulty}: the operator name 'recent' is taken by built-in" in said
    assert f"plugin {broken}: failed to load: ModuleNotFoundError" in said
    assert "memory 'greedy', step 0: read returned 120 tokens, over the budget of 96" in said
    assert "memory 'rotten', clip 'not-mind-mem-test-0000', chunk 2: read returned NaN" in said
    assert set(rows(tmp_path)) == {"recent", "frozen", "mean", "nearest", "warp", "codec"}
    assert [failure["name"] for failure in results(tmp_path)["failures"]] == ["lost", "greedy", "rotten"]


def test_the_example_package_registers_when_installed(tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source")
    install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    script = """
import memops, sys
memops.testing.check_operator("fading", ratio=2)
memops.load_plugin(sys.argv[1])
memops.testing.check_operator("nearest-views")
print(memops.list_operators())
"""
    assert "'fading'" in warm.run("-c", script, EXAMPLE, env={"PYTHONPATH": str(tmp_path / "site")})


def test_a_host_model_learns_with_gim_and_no_operator_loads_a_large_library():
    script = """
import memops, runpy, sys
for name in memops.list_operators():
    memops.create_operator(name, width=32, latent_shape=(3, 8, 8), budget=64)
runpy.run_path("examples/own_world_model.py")["main"](150)
assert not {"diffusers", "transformers", "xformers"} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=ENV, text=True)
    own, other = (float(part.split(":")[1]) for part in printed.split(";"))
    assert own < 0.25 * other


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level < len(path.relative_to(ROOT).parts), f"{path} imports from above its package"
            is_an_error = [alias.name for alias in node.names] == ["UnpicklingError"]  # which torch.load raises
            yield from [] if node.level or is_an_error else [node.module.partition(".")[0]]


@pytest.mark.parametrize("package", ["memops", "backbones", "teachers", "benchmarks"])
def test_the_import_rules(package):
    """The outer packages import memops, and themselves only by relative imports. memops imports none of them."""
    files = [path for path in (ROOT / package).rglob("*.py") if not path.name.startswith("test_")]
    script = ROOT / "benchmarks/speed/cpu_times.py"  # it runs on another checkout's code
    found = {name for path in files if path != script for name in imports(path)}
    assert "torch" in found and not found & {"backbones", "teachers", "benchmarks", "pickle"}
    assert (ROOT / package / "__init__.py").exists() == (package == "memops")
