"""Writes demo.arff: made-up greenhouse beds, whose three targets depend on the inputs and on each other."""

from pathlib import Path

import numpy as np

ROWS = 150
SOILS = ("sand", "loam", "clay")
HEADER = """\
% Made-up data from make_demo.py. The last three columns are the targets.
@relation greenhouse

@attribute temperature numeric
@attribute light numeric
@attribute water numeric
@attribute fertiliser numeric
@attribute soil {sand,loam,clay}
@attribute height numeric
@attribute harvest numeric
@attribute sugar numeric

@data
"""


def main() -> None:
    random = np.random.default_rng(1)
    temperature, light, water, fertiliser = random.uniform((12, 4, 1, 0), (34, 16, 9, 50), (ROWS, 4)).T
    soil = random.integers(len(SOILS), size=ROWS)
    warmth = np.exp(-(((temperature - 24) / 7) ** 2))
    moisture = np.exp(-(((water - 7 + 2 * soil) / 4) ** 2))
    height = 30 + 60 * warmth * moisture + 0.3 * fertiliser + random.normal(0, 3, ROWS)
    harvest = height * light / 200 + random.normal(0, 0.25, ROWS)
    sugar = 4 + 0.4 * light - 0.3 * water + 0.2 * harvest + random.normal(0, 0.3, ROWS)

    cells = np.char.mod("%.2f", [temperature, light, water, fertiliser, soil, height, harvest, sugar]).T
    cells[:, 4] = np.take(SOILS, soil)
    cells[random.choice(ROWS, 6, replace=False), 3] = "?"
    rows = "".join(",".join(row) + "\n" for row in cells)
    Path(__file__).with_name("demo.arff").write_bytes((HEADER + rows).encode())


if __name__ == "__main__":
    main()
