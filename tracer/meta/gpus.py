"""The card that a trace describes. ``docs/cuda.md`` gives the source of each card's figures."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from shapetrace.meta.amounts import GIB, MIB, bytes_in
from shapetrace.meta.context import active


@dataclass(frozen=True, init=False)
class Gpu:
    """Describe an NVIDIA card, for ``trace(gpu=)``.

    >>> Gpu(memory="24GiB", capability=(8, 9)).memory
    25769803776

    Args:
        memory: The total that CUDA reports, as bytes or text. That is a little less than the card is sold as.
        capability: The compute capability, as a major and a minor number.
        name: The name to show, and to give a model that asks.
        multiprocessors: Their number, which sets the allowance for the CUDA context.
        bandwidth: In GB/s, or 0 if unknown. It only serves to answer a model that asks.
    """

    memory: int
    capability: tuple[int, int]
    name: str
    multiprocessors: int = field(repr=False)
    bandwidth: int = field(repr=False)

    def __init__(
        self,
        memory: int | str,
        capability: tuple[int, int],
        *,
        name: str = "GPU",
        multiprocessors: int = 108,
        bandwidth: int = 0,
    ) -> None:
        pair = tuple(capability) if isinstance(capability, (tuple, list)) else ()
        if len(pair) != 2 or not all(type(part) is int and part >= 0 for part in pair):
            raise ValueError(f"capability must be a major and a minor number, such as (8, 9), got {capability!r}")
        vars(self).update(
            memory=bytes_in(memory), capability=pair, name=name, multiprocessors=multiprocessors, bandwidth=bandwidth
        )
        if self.memory <= self.context_bytes:
            raise ValueError(f'memory={memory!r} leaves no room beside the CUDA context; write it as in "24GiB"')

    @property
    def context_bytes(self) -> int:
        """An allowance for the CUDA context, which keeps a stack for each thread that the card can run."""
        return 6 * MIB * self.multiprocessors

    @property
    def workspace_bytes(self) -> int:
        """What cuBLAS takes from the allocator for each thread that calls it."""
        return 32 * MIB if self.capability >= (9, 0) else 8 * MIB + 128 * 1024


# The memory in GiB, the capability, the multiprocessors, the bandwidth, and the driver's name for the card.
_FIGURES = {
    "B300": (267.67, (10, 3), 148, 7672, "NVIDIA B300 SXM6 AC"),
    "B200": (178.35, (10, 0), 148, 7672, "NVIDIA B200"),
    "H200": (139.80, (9, 0), 132, 4800, "NVIDIA H200"),
    "H100": (79.10, (9, 0), 132, 3352, "NVIDIA H100 80GB HBM3"),
    "H100 PCIe": (79.10, (9, 0), 114, 2039, "NVIDIA H100 PCIe"),
    "H20": (95.00, (9, 0), 78, 0, "NVIDIA H20"),
    "A100-80GB": (79.25, (8, 0), 108, 2039, "NVIDIA A100-SXM4-80GB"),
    "A100-40GB": (39.39, (8, 0), 108, 1555, "NVIDIA A100-SXM4-40GB"),
    "L40S": (44.52, (8, 9), 142, 864, "NVIDIA L40S"),
    "L4": (21.95, (8, 9), 58, 300, "NVIDIA L4"),
    "A40": (44.33, (8, 6), 84, 696, "NVIDIA A40"),
    "A10G": (22.05, (8, 6), 80, 0, "NVIDIA A10G"),
    "RTX PRO 6000": (94.97, (12, 0), 188, 1792, "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
    "RTX A6000": (47.53, (8, 6), 84, 768, "NVIDIA RTX A6000"),
    "RTX 5090": (31.36, (12, 0), 170, 1792, "NVIDIA GeForce RTX 5090"),
    "RTX 4090": (23.52, (8, 9), 128, 1008, "NVIDIA GeForce RTX 4090"),
    "RTX 3090": (23.55, (8, 6), 82, 936, "NVIDIA GeForce RTX 3090"),
    "T4": (14.75, (7, 5), 40, 320, "Tesla T4"),
    "V100-16GB": (15.77, (7, 0), 80, 898, "Tesla V100-SXM2-16GB"),
}
# The smaller GeForce cards, by the gigabytes that they are sold with, their capability and their multiprocessors.
_GEFORCE = {
    "RTX 5080": (16, (12, 0), 84),
    "RTX 5070 Ti": (16, (12, 0), 70),
    "RTX 5070": (12, (12, 0), 48),
    "RTX 5060 Ti 16GB": (16, (12, 0), 36),
    "RTX 5060 Ti 8GB": (8, (12, 0), 36),
    "RTX 5060": (8, (12, 0), 30),
    "RTX 4080": (16, (8, 9), 76),
    "RTX 4070 Ti": (12, (8, 9), 60),
    "RTX 4070": (12, (8, 9), 46),
    "RTX 4060 Ti 16GB": (16, (8, 9), 34),
    "RTX 4060 Ti 8GB": (8, (8, 9), 34),
    "RTX 4060": (8, (8, 9), 24),
    "RTX 3080": (10, (8, 6), 68),
    "RTX 3070": (8, (8, 6), 46),
    "RTX 3060": (12, (8, 6), 28),
}
_KEPT_BACK = 0.38  # GiB of such a card that CUDA does not report
_FIGURES |= {
    short: (sold - _KEPT_BACK, capability, multiprocessors, 0, f"NVIDIA GeForce {short}")
    for short, (sold, capability, multiprocessors) in _GEFORCE.items()
}
CARDS = {
    short: Gpu(int(memory * GIB), capability, name=name, multiprocessors=multiprocessors, bandwidth=bandwidth)
    for short, (memory, capability, multiprocessors, bandwidth, name) in _FIGURES.items()
}
DEFAULT_GPU = CARDS["A100-80GB"]


# The gigabytes that a card is sold with, which may follow its name.
_SOLD_WITH = {
    "B300": 288,
    "B200": 180,
    "H200": 141,
    "H100": 80,
    "H100 PCIe": 80,
    "H20": 96,
    "A40": 48,
    "A10G": 24,
    "RTX PRO 6000": 96,
    "L40S": 48,
    "L4": 24,
    "T4": 16,
    "RTX A6000": 48,
    "RTX 5090": 32,
    "RTX 4090": 24,
    "RTX 3090": 24,
} | {short: sold for short, (sold, _, _) in _GEFORCE.items() if not short.endswith("GB")}
_ALIASES = {"A100": "A100-80GB", "V100": "V100-16GB", "H100 80GB PCIe": "H100 PCIe"}
_ALIASES |= {f"RTX PRO 6000 Blackwell {kind}": "RTX PRO 6000" for kind in ("", "Workstation Edition")}
_ALIASES |= {f"{name} {size}": name for name, size in _SOLD_WITH.items()}
_DESCRIBED = re.compile(
    r"\s*(?P<memory>[0-9][0-9.]*\s*[kmgt]i?b?)\s*(?:[,; ]\s*(?:sm_?)?(?P<major>[0-9]{1,2})\.?(?P<minor>[0-9])\s*)?",
    re.IGNORECASE,
)


def _key(name: str) -> str:
    """Drop what does not tell our cards apart. "PCIe" and "Laptop" stay, as those are other cards."""
    key = re.sub(r"nvidia|geforce|tesla|rtx|gpu|hbm[23]e?|sxm(?:[2-6](?![0-9]g))?|[\s_()-]", "", name.lower())
    return re.sub(r"(?<=[0-9])(?<!^a10)gi?b?$", "", key)  # the G of A10G is no unit


_BY_KEY = {_key(name): card for short, card in CARDS.items() for name in (short, card.name)}
_BY_KEY |= {_key(alias): CARDS[short] for alias, short in _ALIASES.items()}


def find_gpu(gpu: str | Gpu, advice: str = '. Describe another with Gpu(memory="24GiB", capability=(8, 9))') -> Gpu:
    """Return the card that a ``gpu=`` argument names, or describes as in "16GiB,8.9"."""
    if isinstance(gpu, Gpu):
        return gpu
    if isinstance(gpu, str) and _key(gpu) in _BY_KEY:
        return _BY_KEY[_key(gpu)]
    if isinstance(gpu, str) and (match := _DESCRIBED.fullmatch(gpu)):
        if not match["major"] or int(match["major"]) < 3:  # "10" is no 1.0
            raise ValueError(f"{gpu!r} needs a compute capability after the memory, as in {match['memory']},8.9")
        capability = int(match["major"]), int(match["minor"])
        name = "a card of {} and capability {}.{}".format(match["memory"], *capability)
        return Gpu(match["memory"], capability, name=name)
    if isinstance(gpu, str) and re.search(r"^\s*[0-9]{1,3}\s*[x*\u00d7]|[x*\u00d7:]\s*[0-9]{1,3}\s*$", gpu):
        raise ValueError(f"{gpu!r} counts cards; name one card, and spread the job over several with a mesh")
    raise ValueError(f"unknown GPU {gpu!r}; the known ones are {', '.join(CARDS)}{advice}")


def spelling_of(gpu: Gpu) -> str:
    """Return what ``find_gpu`` takes for this card."""
    amount = f"{gpu.memory // MIB}MiB" if gpu.memory % GIB else f"{gpu.memory // GIB}GiB"
    return next((short for short, card in CARDS.items() if card == gpu), "{},{}.{}".format(amount, *gpu.capability))


def traced_gpu() -> Gpu:
    """The card that the running trace describes."""
    return getattr(active.oracle, "gpu", None) or DEFAULT_GPU
