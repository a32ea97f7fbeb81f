"""Data sets that the `datasets` library opens: hub ids and its own folders."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msdf.data.readers.byte_sources import File
from msdf.errors import UserError, first_line

_LAYOUT_KEYS = ("name", "version", "description", "data_dir", "data_files")


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def load_splits(source: str, config: str | None) -> dict[str, Any]:
    """Datasets by the name of their split."""
    import datasets

    with _explained(source):
        if is_saved_dataset(Path(source)):
            loaded = datasets.load_from_disk(source)
        else:
            # Its CSV reader would turn the texts null, NA and None into missing values.
            is_csv = datasets.load_dataset_builder(source, config).name == "csv"
            loaded = datasets.load_dataset(source, config, **({"na_filter": False} if is_csv else {}))
    return {str(name): split for name, split in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}


def saved_files(dataset: Any) -> tuple[Path, ...]:
    return tuple(Path(file["filename"]) for file in dataset.cache_files)


def folder_layout(folder: Path, config: str | None) -> tuple[dict[str, tuple[Path, ...]], bool]:
    """Each split's files, and whether they are plain: text, with no data set card that says how to read it."""
    import datasets

    with _explained(str(folder)):
        builder = datasets.load_dataset_builder(str(folder), config)
    usual = vars(type(builder.config)())
    options = {key: value for key, value in vars(builder.config).items() if value != usual.get(key)}
    told = any(key not in _LAYOUT_KEYS and (key, value) != ("sep", "\t") for key, value in options.items())
    files = {str(split): tuple(map(Path, paths)) for split, paths in builder.config.data_files.items()}
    local = all(path.is_file() for paths in files.values() for path in paths)
    return files, local and builder.name in ("csv", "json", "text") and not told and not builder.info.features


def unpacked(paths: Sequence[Path]) -> tuple[File, ...]:
    """The files, with the contents of the compressed ones in their place."""
    import datasets

    afresh = datasets.DownloadConfig(force_extract=True, disable_tqdm=True)  # its cache goes by the path alone
    manager, files = datasets.DownloadManager(download_config=afresh), []
    for path in paths:
        with _explained(str(path.parent)):
            target = Path(manager.extract(str(path)))
        if target.is_dir():
            files += [File(Path(inner), path / Path(inner).name) for inner in manager.iter_files(str(target))]
        else:
            files.append(File(target, path if target.samefile(path) else path / path.stem))
    return tuple(files)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library, the hub client and the network each have errors of their own
        cause = " ".join(str(error).split())[:400] or first_line(error)
        if Path(source).is_dir():
            raise UserError(
                f"Cannot read the folder {source} as a data set ({cause}). Name a file in it, or check data.config."
            ) from error
        raise UserError(
            f"{source}: no such file, and the hub did not give a data set of that name ({cause}). "
            "Check the name, data.config, the network, and `hf auth login` for a private set."
        ) from error
