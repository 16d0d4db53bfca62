"""Plots time against M from a scoreboard CSV of one layer. Needs matplotlib."""

import argparse
import csv

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="written by `scoreboard --cases benches/scoreboard/batch_sizes.csv --csv`")
    parser.add_argument("picture", help="such as docs/batch-sizes.svg")
    arguments = parser.parse_args()
    with open(arguments.results, newline="") as file:
        rows = list(csv.DictReader(file))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gemm-bi"})
    figure, (times, ratios) = plt.subplots(2, sharex=True, height_ratios=[3, 1], figsize=(7, 5), layout="constrained")
    tokens = [int(row["m"]) for row in rows]
    for column, label, colour in [("peer_us", "cuBLASLt", "tab:gray"), ("ours_us", "gemm-bi", "tab:blue")]:
        times.plot(tokens, [float(row[column]) for row in rows], ".-", label=label, color=colour)
    times.set(yscale="log", ylabel="µs", title=f"{rows[0]['input']} forward, N = {rows[0]['n']}, K = {rows[0]['k']}")
    times.legend()
    ratios.axhline(1, color="tab:gray")
    ratios.plot(tokens, [float(row["ratio"]) for row in rows], ".-")
    ratios.set(xscale="log", xlabel="M", ylabel="ratio")
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
