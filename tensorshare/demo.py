"""The demo, `python -m tensorshare.demo`, which profiles, pairs and runs four jobs in a temporary lab."""

import sys
import tempfile

import tensorshare as ts


def main() -> int:
    """Run the bundled jobs on one device and print each result. Return 0 if all are done, and else 1."""
    jobs = ts.workloads.examples()
    with tempfile.TemporaryDirectory(prefix="tensorshare-demo-", ignore_cleanup_errors=True) as folder:
        lab = ts.Lab(folder)
        lab = ts.Lab(folder, lab.devices[:1])
        print(lab, "Profiling each job alone...", sep="\n\n", end="\n\n", flush=True)
        print(lab.profile(jobs, seconds=2), lab.predict(jobs), lab.select_pairs(jobs), sep="\n\n")
        print("\nRunning...\n", flush=True)
        run = lab.run(jobs)
        try:
            report = run.wait()
        finally:
            run.cancel()
        coruns = report.coruns().drop(columns="device").round(2)
        print(report, "\nPredicted against measured slowdown, while both ran", sep="\n")
        print(coruns.to_string(index=False) if len(coruns) else "No jobs shared the device.")
        return 0 if (report.to_frame().state == "done").all() else 1


if __name__ == "__main__":
    sys.exit(main())
