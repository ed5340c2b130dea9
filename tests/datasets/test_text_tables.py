"""Tables as people, spreadsheets and Windows save them: the same numbers, or a message that names the cause."""

from pathlib import Path

import footage
import numpy as np
import pytest

from benchmarks.datasets.formats.lenses import read_lenses
from benchmarks.datasets.formats.poses import PoseOptions, read_poses
from benchmarks.importing.one_clip import read_actions
from memops import MemopsError

C2W = footage.stroll(3)
KEYS = [[1, 0, 0, 2], [0, 2, 1, 0]]
POSE = [[1, 0, 0, 1], [0, 0.28, -0.96, 2], [0, 0.96, 0.28, 3], [0, 0, 0, 1]]
"""Of the quaternion (x, y, z, w) = (0.6, 0, 0, 0.8)."""


@pytest.fixture
def file(tmp_path):
    def file(text, encoding="utf-8", newline="\n"):
        (tmp_path / "table.csv").write_text(text, encoding, newline=newline)
        return tmp_path / "table.csv"

    return file


def read_intrinsics(path, size):
    return read_lenses(path, size).intrinsics


def poses(path, form, **options):
    return read_poses(path, PoseOptions(format=form, **options), footage.SIZE).c2w


def matrices(path):
    return poses(path, "matrices", axes="opencv", units="m")


QUATERNIONS = footage.quaternion_rows(C2W)
IN_NED = C2W[:, [2, 0, 1, 3]][:, :, [2, 0, 1, 3]]
W2C = np.linalg.inv(C2W)[:, :3].reshape(3, 12)
TABLES = {
    "tum": (np.column_stack([[0, 0.1, 0.2], QUATERNIONS]), lambda path: poses(path, "tum"), C2W),
    "tartanair": (footage.quaternion_rows(IN_NED), lambda path: poses(path, "tartanair"), C2W),
    "realestate10k": (
        np.column_stack([[0, 1e5, 2e5], [[0.5, 0.9, 0.5, 0.5, 0, 0]] * 3, W2C]),
        lambda path: poses(path, "realestate10k"),
        C2W,
    ),
    "matrices": (C2W.reshape(3, 16), matrices, C2W),
    "rows of matrices": (C2W.reshape(12, 4), matrices, C2W),
    "intrinsics": (footage.K, lambda path: read_intrinsics(path, (10, 100)), [[0.26, 2.65, 0.156, 1.22]]),
    "actions": (KEYS, read_actions, KEYS),
}


@pytest.mark.parametrize("table", TABLES)
def test_each_table_as_editors_and_spreadsheets_save_it(table, file):
    values, read, expected = TABLES[table]
    for separator, cell, above, after, newline, encoding in [
        (" ", "{point}", "", "", "\r\n", "utf-8-sig"),
        ("\t", "{comma}", "", "\t", "\r\n", "utf-16"),
        (" ", "{comma}", "# 位姿\n\n", " ", "\r", "utf-8"),
        (";", "{comma}", "Büro;;\n;;\n", ";;", "\r\n", "cp1252"),
        (",", '"{comma}"', "sep=,\nExported,2024-01-02\n", "\n,,,", "\r\n", "utf-8"),
        (", ", "{point}", "```\n", ",", "\n", "utf-8"),
    ]:
        texts = [[f"{value:.9f}" for value in row] for row in values]
        cells = [[cell.format(point=text, comma=text.replace(".", ",")) for text in row] for row in texts]
        text = above + "".join(separator.join(row) + after + "\n" for row in cells)
        np.testing.assert_allclose(read(file(text, encoding, newline)), expected, atol=1e-7, err_msg=text)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_colmap_and_transforms_as_windows_saves_them(encoding, newline, tmp_path):
    footage.save_colmap(tmp_path, C2W, names=["客厅 1.png", "客厅 2.png", "客厅 3.png"])
    footage.save_transforms(tmp_path / "transforms.json", C2W)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    for form in ("transforms", "colmap"):
        found = read_poses(tmp_path, PoseOptions(format=form, units="m"), footage.SIZE)
        np.testing.assert_allclose(found.c2w, C2W, atol=1e-9)
        np.testing.assert_allclose(found.intrinsics, footage.cameras(C2W).intrinsics[0])
    assert found.names[0] == "客厅 1.png"


@pytest.mark.parametrize(
    "text",
    [
        "0 1 2 3 0.6 0 0 0.8",
        "# timestamp tx ty tz qw qx qy qz\n# exported by a tracker\n0 1 2 3 0.8 0.6 0 0",
        "# format: time x y z qw qx qy qz\n0 1 2 3 0.8 0.6 0 0",
        "# poses at each time step of the walk\n0 1 2 3 0.6 0 0 0.8",
        "file,QW,QX,QY,QZ,time,x,y,z,note\na b.png,0.8,0.6,0,0,0,1,2,3,",
        "Zeit,x,y,Höhe,qx,qy,qz,qw\n0,1,2,3,0.6,0,0,0.8",
        "#timestamp, p_RS_R_x [m], p_RS_R_y [m], p_RS_R_z [m], q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z []\n"
        "1000000000000000000,1,2,3,0.8,0.6,0,0",
        "%time,field.pose.position.x,field.pose.position.y,field.pose.position.z,field.pose.orientation.w,"
        "field.pose.orientation.x,field.pose.orientation.y,field.pose.orientation.z\n0,1,2,3,0.8,0.6,0,0",
        "t (s) x (cm) y (cm) z (cm) qx qy qz qw\n0 100 200 300 0.6 0 0 0.8",
        "t,x_mm,y_mm,z_mm,qx,qy,qz,qw\n0,1000,2000,3000,0.6,0,0,0.8",
        ",position,,,rotation,,,\nt,x,y,z,qx,qy,qz,qw\ns,cm,cm,cm,,,,\n0,100,200,300,0.6,0,0,0.8",
        ",0,1,2,3,4,5,6,7\n0,0,1,2,3,0.6,0,0,0.8",
    ],
)
def test_a_header_of_poses_is_obeyed(text, file):
    np.testing.assert_allclose(poses(file(text), "tum", camera_to_body=Path("identity")), [POSE], atol=1e-12)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le"])
@pytest.mark.parametrize(
    "header", ["t [µs],x,y,z,qx,qy,qz,qw", "t_µs,x,y,z,qx,qy,qz,qw", "t,x,y,z,qx,qy,qz,qw\nµs,m,m,m"]
)
def test_microseconds_are_read_in_any_encoding(header, encoding, file):
    path = file(f"{header}\n0,1,2,3,0,0,0,1\n50000,1,2,3,0,0,0,1", encoding)
    assert read_poses(path, PoseOptions(format="tum"), footage.SIZE).times.tolist() == pytest.approx([0, 0.05])


@pytest.mark.parametrize(
    "text",
    [
        ",ws,ad,ud,lr\n0,1,0,0,2\n1,0,2,1,0",
        "\tws\tad\tud\tlr\n0\t1\t0\t0\t2\n1\t0\t2\t1\t0",
        "Unnamed: 0,ws,ad,ud,lr\n0,1,0,0,2\n1,0,2,1,0",
        '"ws" "ad" "ud" "lr"\n"1" 1 0 0 2\n"2" 0 2 1 0',
        "sep=,\nKeys of walk 3\nws,ad,ud,lr\n1,0,0,2\n0,2,1,0",
        "LR;UD;AD;WS;frame\n2;0;0;1;0\n0;1;2;0;1",
        "# keys pressed each frame\n1 0 0 2\n0 2 1 0",
        "0,1,2,3\n1,0,0,2\n0,2,1,0",
    ],
)
def test_a_header_of_keys_is_obeyed(text, file):
    assert read_actions(file(text)).tolist() == KEYS


def test_a_header_of_matrix_elements_is_obeyed(file):
    by_column = [(row, column) for column in range(4) for row in range(4)]
    titles, cells = ([*form] for form in zip(*((f"m{i}{j}", str(POSE[i][j])) for i, j in by_column)))
    text = f"image,{','.join(titles)}\na.png,{','.join(cells)}"
    np.testing.assert_allclose(matrices(file(text)), [POSE], atol=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "fx fy cx cy\n50 60 20 10",
        "cx,cy,fx,fy,k1\n20,10,50,60,0",
        "Camera matrix K\n[[50, 0, 20],\n [0, 60, 10],\n [0, 0, 1]]",
        "50 0 20 0\n0 60 10 0\n0 0 1 0\n0 0 0 1",
        "50 0 20 0 60 10 0 0 1",
        "1.25 3 0.5 0.5",
    ],
)
def test_intrinsics_in_their_usual_forms(text, file):
    assert read_intrinsics(file(text), (20, 40)).tolist() == [[1.25, 3, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("table", "text", "cause"),
    [
        ("actions", "w,a,s,d\n1,0,0,0", "'w a s d' does not name ws, ad, ud, lr"),
        ("actions", "# w a s d\n1 0 0 0", "does not name ws"),
        ("actions", "forward left up turn\n1 0 0 0", "does not name ws"),
        ("actions", "frame,ws,ad,ud,lr\n1,1,0,0,0\n0,0,0,0,0", "line 3: frame 0 is out of order"),
        ("actions", "1,0,0,0\n0,0,-1,0", "frame 1: action ud is -1"),
        ("actions", "0.5,0,0,0", "frame 0: action ws is 0.5"),
        ("actions", "ws,ad,ud,lr\n1,,0,0", "line 2: has an empty cell"),
        ("tum", "when,a,b,c,qw,qx,qy,qz\n0,1,2,3,0.8,0.6,0,0", "does not name timestamp, tx, ty, tz"),
        ("tum", "t,x,y,z,q0,q1,q2,q3\n0,1,2,3,0.8,0.6,0,0", "does not name qw"),
        ("tum", "t,x [cm],y [cm],z [m],qx,qy,qz,qw\n0,1,2,3,0,0,0,1", "positions in cm and m"),
        ("tum", "0,1,2,3,0,0,0,1\n#N/A,1,2,3,0,0,0,1", "line 2: '#N/A' is not a finite number"),
        ("tum", "nan nan nan nan nan nan nan nan\n0 1 2 3 0 0 0 1", "line 1: 'nan' is not a finite number"),
        ("tum", '0.5,"1,234",2,3,0,0,0,1', "may part thousands"),
        ("tum", "1 1 2 3 0 0 0 1\n0 1 2 3 0 0 0 1", "timestamp of pose 1 is before"),
        ("tartanair", "t,x,y,z,roll,pitch,yaw\n0,1,2,3,0,0,1", "does not name qw"),
        ("matrices", "r11,r21,r31,tx,r12,r22,r32,ty,r13,r23,r33,tz\n1,0,0,0,0,1,0,0,0,0,1,0", "row by row"),
        ("intrinsics", "f,cx,cy,k\n50,20,10,0", "does not name fx, fy"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(table, text, cause, file):
    with pytest.raises(MemopsError, match=f"table.csv.*{cause}"):
        TABLES[table][1](file(text))


def test_a_header_s_unit_and_the_user_s_must_agree(file):
    with pytest.raises(MemopsError, match=r"header gives a unit of 0\.01 m"):
        poses(file("t,x_cm,y_cm,z_cm,qx,qy,qz,qw\n0,1,2,3,0,0,0,1"), "tum", units="m")
