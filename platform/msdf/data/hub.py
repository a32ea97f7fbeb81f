"""Data sets that the `datasets` library opens: hub ids and its own folders."""

from pathlib import Path
from typing import Any

from msdf.errors import UserError, first_line


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


def load_splits(source: str, config: str | None) -> dict[str, Any]:
    """Datasets by the name of their split."""
    import datasets

    try:
        if is_saved_dataset(Path(source)):
            loaded = datasets.load_from_disk(source)
        else:
            # Its CSV reader would turn the texts null, NA and None into missing values.
            is_csv = datasets.load_dataset_builder(source, config).name == "csv"
            loaded = datasets.load_dataset(source, config, **({"na_filter": False} if is_csv else {}))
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
    return {str(name): split for name, split in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}
