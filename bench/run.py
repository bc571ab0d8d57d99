"""Times forward plus backward through PyTorch, beside the peers, and prints Markdown tables.

A worker process measures the rows. If a contender fails, crashes or hangs, its row says so and a new worker
goes on from the next, since a fault on a GPU takes the whole process's context.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from tables import TABLES, Row, markdown


def work(args: argparse.Namespace, first: int, failures: list[str], pipe: Connection) -> None:
    """Sends the plan, then the result of each row from `first` on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    import cases  # only the worker loads PyTorch

    machine, plan = cases.plan(args)
    pipe.send(
        [dict(machine=machine, table=c.table, workload=c.workload.title, contender=c.contender) for c in plan]
    )
    for case in [] if args.list else plan[first:]:
        try:
            pipe.send(case.run() if failures.count(case.contender) < 2 else {"absent": "it has failed twice"})
        except Exception as error:
            traceback.print_exc()
            pipe.send({"failed": f"{type(error).__name__}: {error}".splitlines()[0][:100]})
            os._exit(1)


def measure(args: argparse.Namespace) -> Iterator[Row]:
    done = 0
    failures: list[str] = []  # contenders; each costs a new worker, so none gets a third chance
    while True:
        pipe, theirs = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("spawn").Process(
            target=work, args=(args, done, failures, theirs)
        )
        worker.start()
        theirs.close()
        try:
            plan: list[Row] = pipe.recv()
            for row in plan[done:]:
                result = {} if args.list else receive(pipe, args.timeout)
                done += 1
                yield row | result
                if "failed" in result:
                    failures.append(row["contender"])
                    break
        except EOFError:  # the worker has said why it has no plan
            sys.exit(2)
        finally:
            worker.kill()
            worker.join()
        if done == len(plan):
            return


def receive(pipe: Connection, timeout: float) -> Row:
    try:
        result: Row = pipe.recv() if pipe.poll(timeout) else {"failed": f"no result in {timeout:g} s"}
    except EOFError:
        return {"failed": "the process died"}
    return result


def progress(row: Row, seconds: float) -> str:
    shown = {k: f"{v:.5g}" if isinstance(v, float) else v for k, v in list(row.items())[4:] if k != "kernels"}
    line = f"[{seconds:3.0f} s] {row['workload']}: {row['contender']}" + "".join(
        f", {k} {v}" for k, v in shown.items()
    )
    if kernels := row.get("kernels"):
        line += f"\n    {sum(k[1] for k in kernels):.3f} ms in {sum(k[2] for k in kernels):.0f} launches: "
        line += ", ".join(f"{name[:32]} {ms:.3f} ({count:.0f})" for name, ms, count in kernels[:12])
    return line


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", default=["loss"], help=f"any of {', '.join(TABLES)} (default: loss)")
    add("--device", help="default: cuda where there is one, or else cpu")
    add("--shapes", type=Path, help="a CSV of frames and labels; libri is its first 30 rows")
    add("--trained", type=Path, nargs="+", help="files of capture.py, for the tables of a trained joiner")
    add("--only", nargs="+", default=[], help="workloads, as long, 'libri float32' or '*tdt*'")
    add("--contenders", nargs="+", default=[], help="as gornnt, apex or 'k2*'")
    add("--no-peers", dest="peers", action="store_false")
    add("--batch", type=int, help="utterances to keep (default: all, or 4 on a CPU)")
    add("--activation", default="relu", choices=["relu", "tanh", "sigmoid", "gelu", "silu"])
    add("--profile", action="store_true", help="also give each GPU kernel's time")
    add("--one-thread", action="store_true", help="run backward on the calling thread")
    add("--timeout", type=float, default=300, help="seconds for one row (default: %(default)s)")
    add("--json", type=Path, help="write the rows here as they come, for tables.py and chart.py")
    add("--list", action="store_true", help="name the rows, and measure nothing")
    args = parser.parse_args()
    if unknown := set(args.tables) - TABLES.keys():
        parser.error(f"no such table: {', '.join(unknown)}")
    if (needy := {"trained", "hard", "recordings"} & set(args.tables)) and not args.trained:
        parser.error(f"the {min(needy)} table needs --trained FILE, which bench/capture.py writes")
    if args.batch is not None and args.batch < 1:
        parser.error("--batch must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"{args.json}: its folder does not exist")
    return args


def main() -> None:
    args, started = arguments(), time.monotonic()
    rows: list[Row] = []
    units: dict[tuple[str, str], float] = {}
    for row in measure(args):
        if "ms" in row:
            group = row["table"], row["workload"]
            if row["contender"] == TABLES[row["table"]].unit:
                units[group] = row["ms"]
            if group in units:
                row["ratio"] = row["ms"] / units[group]
        rows.append(row)
        print(progress(row, time.monotonic() - started), file=sys.stderr, flush=True)
        if args.json and not args.list:
            args.json.write_text(json.dumps(rows, indent=1) + "\n")
    if rows and not args.list:
        print(rows[0]["machine"], *(markdown(table, rows) for table in args.tables), sep="\n\n")
    if any("failed" in row for row in rows):
        sys.exit("some rows failed")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
