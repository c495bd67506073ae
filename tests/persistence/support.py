"""Small tables for the tests of model files."""

import json
import zipfile

import numpy as np
import pandas as pd

TARGETS = ["y1", "y2"]


def make_table(row_count, seed=0):
    """Return independent rows with numeric, nominal and missing inputs, and two targets."""
    generator = np.random.RandomState(seed)
    table = pd.DataFrame(generator.normal(size=(row_count, 3)).round(3), columns=["a", "b", "c"])
    table["soil"] = generator.choice(["clay", "loam", "sand"], row_count)
    table["y1"] = (
        3 * table.a + table.b**2 + (table.soil == "clay") + generator.normal(size=row_count)
    ).round(3)
    table["y2"] = np.exp(table.c / 2 + generator.normal(size=row_count) / 5).round(3)
    table.loc[generator.choice(row_count, row_count // 8), "c"] = np.nan
    return table


def make_new_rows():
    """Return new rows with an unseen category, and with a missing value in a column that had none."""
    table = make_table(12, seed=1).drop(columns=TARGETS)
    table.loc[0, "soil"] = "peat"
    table.loc[1, "a"] = np.nan
    return table


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def replace_member(path, name, content):
    members = read_members(path) | {name: content}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for member_name, member_content in members.items():
            archive.writestr(member_name, member_content)


def list_stored_fields(path):
    """Return the field names of each stored type in a model file."""
    fields = {}

    def record_fields(values):
        if "$type" in values:
            fields.setdefault(values.pop("$type"), set()).update(values)

    json.loads(read_members(path)["model.json"], object_hook=record_fields)
    return fields
