"""Make the published tables: `python -m benchmarks.published`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from filelock import FileLock, Timeout

from memops import MemopsError

from ..support.messages import log
from . import frozen, pages, running
from .running import Runner
from .store import Store
from .studies import STUDIES, Study

CLONE = Path(__file__).resolve().parents[2]
STORE = Path("docs/results.jsonl")
LOCK = Path("runs/published.lock")
TOLERANCE = 0.05
"""How far a row that is run again may be from its published score. Another CPU rounds differently."""
_BAD_INPUT, _STOPPED = 2, 130


def parser() -> ArgumentParser:
    result = ArgumentParser(
        prog="python -m benchmarks.published",
        description=f"Run the rows that {STORE} lacks, and write the manual's tables and figures from that file.",
        allow_abbrev=False,
    )
    result.add_argument("--study", action="append", choices=STUDIES, help="only this study; may be repeated")
    result.add_argument("--footage", type=Path, help="the folder of Freedoom's clips, for the study on footage")
    result.add_argument("--cores", type=int, default=psutil.cpu_count(), help="how many to use (default: all)")
    result.add_argument("--out", type=Path, default=Path("runs/published"), help="where videos and reports go")
    mode = result.add_mutually_exclusive_group()
    mode.add_argument("--draw", action="store_true", help="drop every row, and draw new worlds from the last commit")
    mode.add_argument("--again", metavar="ROW", help="run one row of a study with today's code, and compare its score")
    mode.add_argument("--write-only", action="store_true", help="run nothing, and write the tables as they stand")
    return result


def _runnable(studies: Sequence[Study], footage: Path | None) -> list[Study]:
    if footage is not None:
        return list(studies)
    for study in studies:
        if study.on_footage:
            log.warning(f"{study.name} is left unfinished. Give its clips with --footage.")
    return [study for study in studies if not study.on_footage]


def _finish(store: Store, args: Namespace, clone: Path) -> bool:
    """Make the missing rows with the frozen commit's code. Tell whether none is missing then."""
    asked = [STUDIES[name] for name in dict.fromkeys(args.study or STUDIES)]
    unfinished = [study for study in asked if running.missing(study, store)]
    studies = _runnable(unfinished, args.footage)
    minutes = sum(running.core_minutes(study, store) for study in studies)
    log.info(f"commit {store.draw.short_hash} gives world.seed={store.draw.world_seed}")
    log.info(f"{len(store.rows)} rows are stored. The rest take about {minutes / args.cores:.0f} minutes.")
    if not studies:
        return not unfinished
    out = args.out.resolve() / store.draw.short_hash
    frozen.unpack(clone, store.draw.commit, out / "source")
    runner = Runner(store=store, source=out / "source", out=out, footage=args.footage)
    return runner.finish(studies, args.cores) and studies == unfinished


def _publish(args: Namespace, clone: Path) -> bool:
    """Draw if asked, make the missing rows, and write the pages. Tell whether no row is missing."""
    try:
        held = FileLock(clone / LOCK).acquire(timeout=0)  # two commands would each write over the other's rows
    except Timeout:
        raise MemopsError(f"another command is adding rows to {STORE}. Wait for it, or stop it.") from None
    with held:
        if args.draw:
            Store(clone / STORE, frozen.draw(clone)).save()
        store = Store.load(clone / STORE)
        is_complete = _finish(store, args, clone)
        pages.write(clone, store)
    return is_complete


def _again(store: Store, args: Namespace, clone: Path) -> bool:
    """Make a row's first seed from nothing, with the clone's own code. Tell whether it gives the published score."""
    if len(args.study or ()) != 1:
        raise MemopsError("--again needs one --study, such as: --study suite --again gim")
    study = STUDIES[args.study[0]]
    key = (study.name, args.again, 0)
    if key not in store.rows:
        names = dict.fromkeys(row.name for row in store.rows.values() if row.study == study.name)
        raise MemopsError(f"{study.name} has no stored row '{args.again}'. It has: {', '.join(names) or 'none'}.")
    if study.on_footage and args.footage is None:
        raise MemopsError(f"{study.name} needs its clips. Give their folder with --footage.")
    minutes = study.minutes + running.control_minutes(study)
    log.info(f"An average row of this study takes about {minutes:.0f} minutes of one core, once its clips are made.")
    with TemporaryDirectory(prefix="memops-") as scratch:
        fresh = Store(Path(scratch) / STORE.name, store.draw)
        runner = Runner(store=fresh, source=clone, out=Path(scratch), footage=args.footage)
        if not runner.run(study, [args.again], seed=0, jobs=args.cores):
            raise MemopsError(runner.log_file(study).read_text(encoding="utf-8"))
    published, today = store.rows[key].mean(study.score), fresh.rows[key].mean(study.score)
    print(f"{args.again}, seed 0, {study.score}: published {published:.3f}, today {today:.3f}")
    return abs(today - published) <= TOLERANCE


def main(argv: Sequence[str] | None = None, clone: Path = CLONE) -> int:
    """Return 0; 1 if a row is missing, or differs from its published score; 2 for bad input; 130 if stopped."""
    args = parser().parse_args(argv)
    args.footage = args.footage and args.footage.resolve()
    try:
        if args.cores < 1:
            raise MemopsError(f"--cores must be at least 1, not {args.cores}")
        if args.again:
            return 0 if _again(Store.load(clone / STORE), args, clone) else 1
        if args.write_only:
            pages.write(clone, Store.load(clone / STORE))
            return 0
        return 0 if _publish(args, clone) else 1
    except (MemopsError, OSError) as error:
        log.error(f"{error}")
        return _BAD_INPUT
    except KeyboardInterrupt:
        log.info("stopped. Run the command again, without --draw, to continue.")
        return _STOPPED


if __name__ == "__main__":
    sys.exit(main())
