"""Compose ``neuro/data/brainnetome.tsv`` from the files that the atlas authors publish.

Usage: ``python tools/make_brainnetome_table.py DIRECTORY``, where DIRECTORY contains
``BN_Atlas_246_LUT.txt``, ``BN_Atlas_246_1mm.nii.gz``, ``BNA_subregions.xlsx`` and
``subregion_func_network_Yeo_updated.csv``.
"""

import re
import sys
from pathlib import Path

import pandas as pd

from neuro import Atlas

NETWORKS = {
    0: "Unassigned",
    1: "Visual",
    2: "Somatomotor",
    3: "Dorsal attention",
    4: "Ventral attention",
    5: "Limbic",
    6: "Frontoparietal",
    7: "Default",
}


def format_description(entry: str) -> str:
    """Convert 'A39c, caudal area 39(PGp)' to 'caudal area 39 (PGp)'."""
    text = entry.split(",", 1)[-1].replace(", (", " (")
    return " ".join(re.sub(r"area(?=\d)", "area ", text).replace("(", " (").split())


def read_anatomy(path: Path) -> pd.DataFrame:
    """Return the description, gyrus and lobe of each id; a row of the sheet has two."""
    sheet = pd.read_excel(path)
    pairs = pd.DataFrame(
        {
            "description": sheet.iloc[:, 5].map(format_description),
            "gyrus": sheet["Left and Right Hemisphere"].str.split("_").str[0].str.strip(),
            "lobe": sheet["Lobe"].ffill().str.split().str[0],
        }
    )
    return pd.concat([pairs.set_index(sheet[f"Label ID.{side}"]) for side in "LR"]).sort_index()


def compose_table(directory: Path) -> pd.DataFrame:
    atlas = Atlas.from_files(
        directory / "BN_Atlas_246_1mm.nii.gz", directory / "BN_Atlas_246_LUT.txt"
    )
    table = atlas.regions.join(read_anatomy(directory / "BNA_subregions.xlsx")).round(1)
    yeo = pd.read_csv(directory / "subregion_func_network_Yeo_updated.csv", index_col="Label")
    table["network"] = yeo["Yeo_7network"].map(NETWORKS)
    table.loc[table["lobe"] == "Subcortical", "network"] = "Subcortical"
    table["code"] = yeo["region"].str.replace(" ", "")
    return table


if __name__ == "__main__":
    output_path = Path(__file__).parents[1] / "neuro" / "data" / "brainnetome.tsv"
    compose_table(Path(sys.argv[1])).to_csv(output_path, sep="\t", lineterminator="\n")
