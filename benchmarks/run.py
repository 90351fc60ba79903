"""Runs the benchmark suites and prints their tables. `--write` puts them, and the chart, into docs/."""

import argparse
import re

import suites
from launch import HERE
from workloads import WORKLOADS

DOCS = HERE.parent / "docs"


def markdown(header, *rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def write_table(name, table):
    page = DOCS / "benchmarks.md"
    between_markers = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(between_markers.sub(lambda found: found[1] + table + found[2], page.read_text()))


def draw_chart(rates):
    import matplotlib.pyplot as plt

    ratios = {
        workload: [found["ours"] / found[peer] for peer in ("torch", "best", "in-process")]
        for workload, found in rates.items()
    }
    peers = (
        "torch with workers, as usually called",
        "the best prefetching peer, tuned",
        "torch in-process, tuned",
    )
    figure, axes = plt.subplots(figsize=(9, 3.8), layout="constrained")
    for number, (peer, colour) in enumerate(zip(peers, ("#9db7d5", "#1f5fa8", "#e08a2e"), strict=True)):
        places = [place + (number - 1) * 0.28 for place in range(len(ratios))]
        heights = [each[number] for each in ratios.values()]
        bars = axes.bar(places, [height - 1 for height in heights], 0.26, bottom=1, label=peer, color=colour)
        axes.bar_label(
            bars, [f"{h:,.0f}x" if h >= 10 else f"{h:.1f}x" for h in heights], fontsize=9, padding=2
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(
        yscale="log",
        xticks=range(len(ratios)),
        xticklabels=list(ratios),
        ylabel="ringfeed's rate over the peer's",
    )
    axes.set_ylim(bottom=0.5, top=3 * max(map(max, ratios.values())))
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "benchmarks.png", dpi=110, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(suites.SUITES)}")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - suites.SUITES.keys():
        parser.error(f"no suite is called {unknown.pop()}")
    for workload in WORKLOADS.values():  # Makes the data, outside any timing.
        workload().for_ringfeed(), workload()[0]
    for name in arguments.suites or suites.SUITES:
        table = markdown(*suites.SUITES[name]())
        print(f"\n## {name}\n\n{table}", flush=True)
        if arguments.write:
            write_table(name, table)
            if name == "headline":
                draw_chart(suites.headline_rates)


if __name__ == "__main__":
    main()
