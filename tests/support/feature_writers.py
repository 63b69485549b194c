"""Writers of region features in each format that `prepare --features` reads. Each returns the path to import."""

from base64 import b64encode

import h5py
import numpy as np


def encode_base64(array):
    return b64encode(array.astype("<f4").tobytes()).decode()


def format_six_column_rows(regions_by_id):
    return [
        f"{key}\t200\t100\t{len(vectors)}\t{encode_base64(boxes)}\t{encode_base64(vectors)}"
        for key, (vectors, boxes) in regions_by_id.items()
    ]


def save_tsv(directory, regions_by_id, lines=None):
    (directory / "features.tsv").write_text("\n".join(lines or format_six_column_rows(regions_by_id)) + "\n")
    return directory / "features.tsv"


def save_windows_tsv(directory, regions_by_id):
    lines = ["image_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures", "", *format_six_column_rows(regions_by_id)]
    quoted = ['"' + line.replace("\t", '";"') + '"' for line in ["My features", *lines]]
    (directory / "saved.txt").write_bytes("\r\n".join(quoted).encode("utf-8-sig"))
    return directory / "saved.txt"


def save_ten_column_tsv(directory, regions_by_id):
    lines = [
        f"COCO_val2014_{key:012}\t100\t200\tAA==\tAA==\tAA==\tAA==\t{len(vectors)}\tb'{encode_base64(boxes)}'\tb'{encode_base64(vectors)}'"
        for key, (vectors, boxes) in regions_by_id.items()
    ]
    return save_tsv(directory, regions_by_id, lines)


def save_tsv_shards(directory, regions_by_id):
    lines = format_six_column_rows(regions_by_id)
    (directory / "trainval.tsv.0").write_text("\n".join(lines[5:]))
    (directory / "trainval.tsv.1").write_text("\n".join(lines[:7]))
    return directory / "trainval.tsv"


def save_npz(directory, regions_by_id):
    for kind in ("att", "box"):
        (directory / f"cocobu_{kind}").mkdir()
    for key, (vectors, boxes) in regions_by_id.items():
        np.savez_compressed(directory / "cocobu_att" / f"{key}.npz", **{"feat" if key % 2 else "z": vectors})
        np.save(directory / "cocobu_box" / f"{key}.npy", boxes)
    return directory / "cocobu_att"


def save_hdf5(directory, regions_by_id):
    with h5py.File(directory / "detections.hdf5", "w") as hdf5_file:
        for key, (vectors, boxes) in regions_by_id.items():
            hdf5_file[f"{key}_features"], hdf5_file[f"{key}_boxes"], hdf5_file[f"{key}_cls_prob"] = (
                vectors,
                boxes,
                vectors[:, :2],
            )
    return directory / "detections.hdf5"
