"""How much memory a site's GPUs have, from their name and from what their jobs held."""

import re
from collections.abc import Sequence
from itertools import pairwise

# In GiB, by a word of the name that Slurm or NVML gives. Some models come in several sizes.
_SIZES = {
    name: sizes
    for sizes, names in {
        (8,): "p4 m60 2080 3070 rtx4000",
        (11,): "1080ti 2080ti",
        (12,): "k40 k80 titanv titanx titanxp 3080ti 4070",
        (12, 16): "p100",
        (16,): "t4 a2 a16 a4000 4080 5080",
        (16, 32): "v100 rtx5000",
        (20,): "a4500",
        (24,): "p40 a10 a10g a30 l4 a5000 a5500 3090 4090 titanrtx",
        (24, 48): "rtx6000",
        (32,): "v100s 5090",
        (40, 80): "a100 a800",
        (48,): "a40 l20 l40 l40s a6000 rtx8000 6000ada",
        (80, 94): "h100 h800",
        (96,): "h20 pro6000",
        (96, 141): "gh200",
        (141,): "h200",
        (180,): "b200 gb200",
        (288,): "b300 gb300",
    }.items()
    for name in names.split()
}
_USUAL_GIB = 11, 16, 24, 32, 40, 48, 80, 96, 141, 180, 288
_NAMED_SIZE = re.compile(r"(?<!\d)(\d{1,3})_?gb?(?![a-z\d])")
_ODD_PCT = 0.5  # of the jobs: their figures may be wrong, and must not make the GPUs seem large


def sizes_mib(model: str) -> list[int]:
    """Those in which it is made, or none if the name does not tell."""
    name = model.lower()
    if named := _NAMED_SIZE.search(name):  # a100_80gb, or a MIG slice such as 1g.10gb
        return [1024 * int(size) for size in _NAMED_SIZE.findall(name, named.start())[-1:]]
    words = re.findall(r"[a-z\d]+", name)
    pairs = [first + second for first, second in pairwise(words)]
    found = (
        word.removeprefix(prefix) for word in pairs[::-1] + words for prefix in ("", "rtx", "gtx")
    )
    return next(([1024 * size for size in _SIZES[word]] for word in found if word in _SIZES), [])


def smallest_mib(model: str, peaks_mib: Sequence[int]) -> int:
    """Of the model's sizes, or else the usual ones, the smallest that holds its jobs."""
    sizes = sizes_mib(model) or [1024 * size for size in _USUAL_GIB]
    possible = sorted(peak for peak in peaks_mib if peak <= sizes[-1]) or [0]
    need_mib = possible[-1 - int(len(possible) * _ODD_PCT / 100)]
    return next(size for size in sizes if size >= need_mib)
