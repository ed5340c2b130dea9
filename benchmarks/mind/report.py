"""Merge runs into one report."""

from argparse import Namespace

from memops import MemopsError

from ..experiment import workspace
from ..report import merge, publish, schema


def main(args: Namespace) -> int:
    folders = [path.parent if path.is_file() else path for path in args.runs]
    files = [path if path.is_file() else path / "results.json" for path in args.runs]
    out = args.out or (folders[0] if len(folders) == 1 else None)
    if out is None:
        raise MemopsError("merging several runs needs --out")
    merged = merge.merge(files)
    with workspace.locked(out):
        if [path.resolve() for path in files] != [(out / "results.json").resolve()]:
            workspace.claim(out, {"command": "report"})
            merge.copy_previews(files, out)
        with schema.reading(", ".join(map(str, files))):
            publish.publish(out, merged)
    return 0
