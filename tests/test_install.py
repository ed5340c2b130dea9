"""The main job outside the checkout, from a wheel and from a git URL. Dependencies come from this environment."""

import shutil
import subprocess
import sys

import pytest
import warm
from helpers import ENV, QUICK, ROOT, rows

PACKAGES = ("memops", "backbones", "teachers", "benchmarks")
WITHOUT_CHECKOUT = f"import sys\nsys.path[:] = [p for p in sys.path if p != {str(ROOT)!r}]\n"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def installed(requirement, site):
    """An environment in which memops is `requirement`, and not this checkout."""
    options = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, requirement)
    (site / "sitecustomize.py").write_text(WITHOUT_CHECKOUT)
    return ENV | {"PYTHONPATH": str(site)}


def run_warm(call, *words, **options):
    """Start the installed copy with that function of `runpy`. A warm process reads no `sitecustomize`."""
    script = f"{WITHOUT_CHECKOUT}import memops, runpy\n"
    script += f"assert not memops.__file__.startswith({str(ROOT / 'memops')!r})\n"
    script += f"runpy.{call}(sys.argv.pop(1), run_name='__main__')"
    warm.run("-c", script, *words, other_copy=True, **options)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url(source, tmp_path):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        run("git", *words, cwd=source)
    env = installed(f"git+{source.as_uri()}", tmp_path / "site")
    run_warm("run_module", "benchmarks.mind", "--memory", "gim", "--metrics", "psnr", *QUICK, cwd=tmp_path, env=env)
    (out,) = tmp_path.glob("runs/*")
    assert rows(out)["gim"]["metrics"]["psnr"] > 0 and (out / "report.html").exists()


def test_from_a_wheel_in_a_project_with_packages_of_the_same_names(source, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    env, host = installed(next(tmp_path.glob("*.whl")), tmp_path / "site"), tmp_path / "host"
    for name in PACKAGES[1:]:
        (host / name).mkdir(parents=True)
        (host / name / "__init__.py").write_text("OWNER = 'host'")
    (host / "mine.py").write_text(
        "import backbones, benchmarks, teachers\n"
        "assert backbones.OWNER == benchmarks.OWNER == teachers.OWNER\n"
        f"import memops; assert memops.__file__.startswith({str(tmp_path)!r})\n"
        + (ROOT / "examples/nearest_views.py").read_text()
    )
    words = ["--plugin", "mine", "--plugin", "mine", "--memory", "gim,nearest-views", *QUICK, "--out", "out"]
    run(tmp_path / "site/bin/memops-mind", *words, cwd=host, env=env)
    assert {"gim", "nearest-views"} <= set(rows(host / "out"))

    words = ["--checkpoint", "starter:gim", "--metrics", "psnr", "--set", "world.test_clips=2", "--out", "starter"]
    run_warm("run_path", tmp_path / "site/bin/memops-mind", *words, cwd=host, env=env | {"HF_HUB_OFFLINE": "1"})
    trained, blank = (rows(host / "starter")[name]["metrics"]["psnr"] for name in ("gim", "mean"))
    assert trained > blank + 2
