import json
import sys

import numpy as np
import pytest
import torch
from helpers import QUICK, mind, numbered, rows, sets, shared, walk

from benchmarks.datasets.records import load_clip
from benchmarks.datasets.worlds.clips import WorldConfig, make_clip
from benchmarks.evaluation.metrics.poses import relative_pose_errors, steps
from memops import MemopsError
from memops.registry import create


def rotation_errors(clips):
    """As shares of the true turn: for the true video, a frozen one and a reversed one."""
    estimator, totals, turn = create("estimator", "direct", {}), np.zeros(3), 0.0
    for clip in clips:
        true = clip.cameras.c2w[0, clip.mark : clip.mark + 97].numpy()
        frames = list(clip.pixels(None, clip.mark, clip.mark + len(true)))
        for i, shown in enumerate((frames, frames[:1] * len(frames), frames[::-1])):
            found = estimator(shown, clip.cameras.intrinsics[0, 0]).cameras.c2w[0].numpy()
            totals[i] += relative_pose_errors(found, true).rotation.sum()
        turn += np.degrees(steps(true)[0].magnitude()).sum()
    print(f"true, frozen and reversed: {(totals / turn).round(3)} of the true turn")
    return totals / turn


def test_the_direct_estimator_on_the_built_in_world():
    true, frozen, backwards = rotation_errors(
        make_clip(WorldConfig(), "1st", "mem_test", n, (48, 64)) for n in range(8)
    )
    assert true < 0.1 and frozen == pytest.approx(1, abs=0.01) and backwards > 1


def test_the_direct_estimator_on_freedoom():
    """It misses the aim of a tenth of the turn here, but still tells the true video from the others."""
    folders = sorted(shared("data/freedoom/1st_data/test/mem_test").iterdir())
    true, frozen, backwards = rotation_errors(load_clip(folder, "1st") for folder in folders)
    assert true < 0.5 * min(frozen, backwards)


def program(path, body):
    path.write_text(f"#!{sys.executable}\nimport sys, pathlib, numpy as np\n{body}")
    path.chmod(0o755)
    return str(path)


def test_vipe_writes_camera_to_world_by_frame_index(tmp_path):
    true, order = walk(5).c2w[0].numpy(), [3, 0, 4, 1, 2]
    body = f"""
_, infer, video, flag, out, *rest = sys.argv
assert (infer, flag, rest) == ("infer", "--output", ["--pipeline", "default"]) and pathlib.Path(video).stat().st_size
for kind, data in (("pose", {true[order].tolist()}), ("intrinsics", [[24, 24, 24, 16]] * 5)):
    pathlib.Path(out, kind).mkdir()
    np.savez(pathlib.Path(out, kind, pathlib.Path(video).stem + ".npz"), data=np.float32(data), inds={order})
"""
    found = create("estimator", "vipe", {"command": program(tmp_path / "vipe", body)})(numbered(5), torch.zeros(4))
    np.testing.assert_allclose(found.cameras.c2w[0], true, atol=1e-6)
    assert found.cameras.intrinsics[0, 0].tolist() == [0.5, 0.75, 0.5, 0.5] and found.depth is None


def test_depth_anything_3_returns_world_to_camera_at_its_own_size(tmp_path, monkeypatch):
    true = walk(5).c2w[0].numpy()
    (tmp_path / "depth_anything_3").mkdir()
    (tmp_path / "depth_anything_3/api.py").write_text(f"""
import types, numpy as np
class DepthAnything3:
    from_pretrained = classmethod(lambda cls, name: cls())
    def to(self, device): return self
    def inference(self, images, ref_view_strategy):
        assert len(images) == 5 and ref_view_strategy == "first"
        k = [[[14, 0, 14], [0, 14, 7], [0, 0, 1]]] * 5
        w2c = np.float32({np.linalg.inv(true)[:, :3].tolist()})
        return types.SimpleNamespace(depth=np.ones((5, 14, 28), "f4"), extrinsics=w2c, intrinsics=np.float32(k))
""")
    (tmp_path / "torch.py").write_text("class cuda: is_available = bool")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = create("estimator", "depth-anything-3", {"python": sys.executable})(numbered(5), torch.zeros(4))
    np.testing.assert_allclose(found.cameras.c2w[0], true, atol=1e-6)
    assert found.cameras.intrinsics[0, 0].tolist() == [0.5, 1, 0.5, 0.5] and found.depth.shape == (5, 14, 28)


def test_an_absent_or_failing_tool_is_named(tmp_path):
    with pytest.raises(MemopsError, match="Install ViPE"):
        create("estimator", "vipe", {"command": str(tmp_path / "absent")})
    failing = create("estimator", "vipe", {"command": program(tmp_path / "vipe", "sys.exit('no CUDA')")})
    with pytest.raises(MemopsError, match=r"ViPE failed \(no CUDA\)"):
        failing(numbered(2), torch.zeros(4))


@pytest.mark.parametrize(("visible", "own"), [(None, "1"), ("4, 6,7", "6"), ("GPU-a1,GPU-b2", "GPU-b2")])
def test_a_child_sees_only_its_own_process_gpu_and_no_cluster(tmp_path, monkeypatch, visible, own):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "empty_cache", (tmp_path / "emptied").touch)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    body = """import json, os
seen = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK")]
sys.exit(json.dumps([*seen, pathlib.Path(__file__).with_name("emptied").exists()]))
"""
    with pytest.raises(MemopsError) as caught:
        create("estimator", "vipe", {"command": program(tmp_path / "vipe", body)})(numbered(2), torch.zeros(4))
    assert json.dumps([own, None, True]) in str(caught.value)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.usefixtures("with_controls")
def test_vipe_in_the_current_folder_runs_once_a_video_and_is_not_asked_for_depth(tmp_path, monkeypatch, fails):
    body = f"""
video, out = pathlib.Path(sys.argv[2]), sys.argv[4]
open("launches", "a").write("x")
assert not {fails}
for kind, data in (("pose", {walk(4).c2w[0].tolist()}), ("intrinsics", [[24, 24, 24, 16]] * 4)):
    pathlib.Path(out, kind).mkdir()
    np.savez(pathlib.Path(out, kind, video.stem + ".npz"), data=np.float32(data), inds=range(4))
"""
    program(tmp_path / "vipe", body)
    monkeypatch.chdir(tmp_path)
    words = ["--memory", "recent", *QUICK, "--metrics", "rpe,reprojection", "--estimator", "vipe"]
    assert mind(*words, *sets(estimator__command="./vipe", world__test_clips=1), "--out", "out") == 0
    found = rows(tmp_path / "out")["recent"]
    assert (found["metrics"]["rpe_rot"] is None) == fails and found["metrics"]["reprojection"] is not None
    moving = [name for name, row in rows(tmp_path / "out").items() if not row["clips"][0]["still"]]
    assert moving == ["recent", "nearest", "warp", "codec"]
    assert (tmp_path / "launches").read_text() == "x" * (len(moving) + 1)  # and the true video
