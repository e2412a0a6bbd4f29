"""Run the pages that have figures, and save each under the name that its page shows it by."""

import doctest
import re
from pathlib import Path

from matplotlib import pyplot

HERE = Path(__file__).parent

if __name__ == "__main__":
    pyplot.switch_backend("Agg")
    for page in HERE / "guide.md", HERE / "time-series.md", *HERE.glob("jobs/*.md"):
        names = {}
        *parts, _ = re.split(r"!\[.*\]\((.*)\)", page.read_text("utf-8"))
        for text, picture in zip(parts[::2], parts[1::2], strict=True):
            for example in doctest.DocTestParser().get_examples(text):
                exec(example.source, names)
            pyplot.savefig(page.parent / picture, dpi=80)
            pyplot.close("all")
