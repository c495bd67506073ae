"""The paper's 18 datasets: their sizes, checksums and sources, and their download."""

import csv
import hashlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from lwrdg_cli.errors import UserError, suggest_name
from lwrdg_cli.file_io import expand_path
from lwrdg_cli.resources import DATA_DIRECTORY

_MULAN_COMMIT = "43f6389095ad71984264db4387a8074b22bc7d4a"
MULAN_URL = f"https://raw.githubusercontent.com/tsoumakas/mulan/{_MULAN_COMMIT}/data/multi-target"
READ_TIMEOUT_SECONDS = 20.0


class CatalogueEntry(NamedTuple):
    name: str
    row_count: int
    input_count: int
    target_count: int  # the last columns
    sha256: str
    source: str
    has_missing_inputs: bool = False


_, *_ROWS = csv.reader((DATA_DIRECTORY / "catalogue.csv").read_text(encoding="utf-8").splitlines())
CATALOGUE = {
    name: CatalogueEntry(name, int(rows), int(inputs), int(targets), sha256, source, int(missing) > 0)
    for name, rows, inputs, targets, missing, sha256, source in _ROWS
}


def get_catalogue_entry(name: str) -> CatalogueEntry:
    """Return the entry for `name`, or raise UserError."""
    if name not in CATALOGUE:
        raise UserError(f"unknown dataset {name!r}; {suggest_name(name, CATALOGUE)}")
    return CATALOGUE[name]


def get_data_directory(data_dir: Path | str | None = None) -> Path:
    """Return `data_dir`, or else LWRDG_DATA_DIR, or else the user's cache."""
    return expand_path(data_dir or os.environ.get("LWRDG_DATA_DIR") or user_cache_path("lwrdg") / "datasets")


def get_dataset_path(name: str, data_dir: Path | str | None = None) -> Path:
    """Return the path of the dataset's file, which need not exist."""
    return get_data_directory(data_dir) / f"{get_catalogue_entry(name).name}.arff"


def is_intact(name: str, path: Path) -> bool:
    """Tell whether the file has the catalogue's checksum."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == get_catalogue_entry(name).sha256


def fetch_dataset(name: str, data_dir: Path | str | None = None) -> Path:
    """Return the dataset's file, downloading it if it is absent. A modified file is never overwritten."""
    path = get_dataset_path(name, data_dir)
    if path.exists():
        if is_intact(name, path):
            return path
        hint = "move it away to have the right one fetched, or give it in a config as your own, with `path:`"
        raise UserError(f"{path} is not the paper's {name}, by its checksum; {hint}")
    import pooch  # slow to load, and seldom needed
    import requests

    url = f"{(os.environ.get('LWRDG_DATA_URL') or MULAN_URL).rstrip('/')}/{path.name}"
    logging.getLogger(__name__).info("Fetching %s into %s", name, path.parent)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        # pooch gives the file its name only once the checksum is right.
        downloader = pooch.HTTPDownloader(timeout=READ_TIMEOUT_SECONDS, chunk_size=2**16)
        pooch.retrieve(url, get_catalogue_entry(name).sha256, path.name, path.parent, downloader=downloader)
        os.umask(umask := os.umask(0o077))  # it can be read only by setting it
        path.chmod(0o666 & ~umask)  # pooch's temporary file was its owner's alone
        return path
    except requests.HTTPError as error:
        cause = f"the server answered {str(error).partition(' for url')[0]}"
    except requests.exceptions.ChunkedEncodingError:
        cause = "the connection was cut"
    except requests.exceptions.SSLError:
        cause = "the server's certificate is not trusted, or TLS failed; for a proxy, set REQUESTS_CA_BUNDLE"
    except requests.RequestException:
        cause = "there is no connection, or it stalled"
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}; use another --data-dir") from error
    except ValueError:
        cause = "what arrived has the wrong checksum"
    raise UserError(f"could not fetch {name}: {cause}. Try again, or download {url} and save it as {path}")
