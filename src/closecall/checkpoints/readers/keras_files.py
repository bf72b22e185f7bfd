"""HDF5 files such as Keras writes, and .keras archives. No layer is built, so no code runs."""

import json
from typing import Any

from closecall.checkpoints.readers.archive import open_memory
from closecall.checkpoints.readers.contents import Contents, Keys, Unreadable, natural_order
from closecall.checkpoints.readers.raw import parse_json
from closecall.checkpoints.readers.source import Format, Source, optional_import
from closecall.checkpoints.readers.walk import Walk

_WEIGHTS = "model.weights.h5"
# Deflate packs at most 1,032 to 1. A dataset that claims more is damaged, or was never written.
_LARGEST_RATIO = 1100


def _read_hdf5(source: Source) -> Contents:
    walk = Walk(in_file=True)
    _visit_hdf5(source.data, walk)
    return walk.contents


def _read_keras(source: Source) -> Contents:
    walk = Walk(in_file=True)
    for name in source.members:
        if name == _WEIGHTS:
            _visit_hdf5(source.archive.read_checked(name), walk)
        elif name == "config.json":
            config = parse_json(source.archive.read_checked(name), name)
            walk.visit(_without_names(config), ("config",))
        elif name != "metadata.json":
            walk.visit(bytes(source.archive.read_checked(name)), (name,))
    return walk.contents


def _visit_hdf5(data: memoryview, walk: Walk) -> None:
    h5py = optional_import("h5py", "keras")
    with h5py.File(open_memory(data), "r") as file:
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        for name in sorted(links, key=natural_order):
            if isinstance(links[name], h5py.ExternalLink):
                raise _elsewhere(name)
            if isinstance(item := file[name], h5py.Dataset):
                _visit_dataset(item, tuple(name.split("/")), walk)
        if "model_config" in file.attrs:
            walk.visit(_without_names(json.loads(file.attrs["model_config"])), ("config",))


def _visit_dataset(dataset: Any, keys: Keys, walk: Walk) -> None:
    if dataset.is_virtual or dataset.external:
        raise _elsewhere(dataset.name)
    if dataset.nbytes > _LARGEST_RATIO * (dataset.file.id.get_filesize() + 1):
        raise Unreadable(f"it is damaged: {dataset.name} claims {dataset.nbytes:,} bytes")
    if dataset.shape is not None:
        walk.visit(dataset[...], keys)


def _elsewhere(name: str) -> Unreadable:
    return Unreadable(f"its dataset {name} lies in another file", "Save it as one file.")


def _without_names(config: Any) -> Any:
    """Keras numbers layers as they are made, so two builds of one model differ in their names.

    Each name becomes its place in the order of appearance, which keeps how layers are connected.
    """
    places: dict[str, str] = {}

    def collect(entry: dict[str, Any]) -> dict[str, Any]:
        # Only layers and models have `trainable`. Elsewhere a name can be a setting.
        if "trainable" in entry or "inbound_nodes" in entry:
            places.setdefault(entry.get("name", ""), f"layer {len(places)}")
        elif "batch_shape" in entry or "batch_input_shape" in entry:
            places.setdefault(entry.get("name", ""), f"input {len(places)}")
        return {key: value for key, value in entry.items() if key != "shared_object_id"}

    def rename(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {key: rename(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [rename(item, "name") for item in value]
        return places.get(value, value) if key == "name" else value

    return rename(json.loads(json.dumps(config), object_hook=collect), "")


HDF5 = Format("HDF5", (".h5", ".hdf5"), lambda source: source.head[:4] == b"\x89HDF", _read_hdf5)
KERAS = Format("Keras", (".keras",), lambda source: _WEIGHTS in source.members, _read_keras)
