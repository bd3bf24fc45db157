"""Group the copies of an image: byte-identical, saved again, recompressed or resized."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# Of 256 bits. A recompressed or resized copy rarely differs in over 20, and two digits rarely in under 40.
_MAX_DISTANCE = 32
# In 8-bit levels. The perceptual hash ignores color and brightness.
_MAX_COLOR_DIFFERENCE = 6
# More look-alikes than this come from a fixed camera or a template, not from copying.
_MAX_GROUP_SIZE = 32
_NEIGHBOR_COUNT = 16


def get_file_digest(identity: str) -> str:
    """Return the SHA-256 prefix of the file that `identity` describes, which is all that released runs recorded."""
    return identity.partition(":")[0]


def get_pixel_digest(identity: str) -> str:
    """Return the SHA-256 prefix of the decoded pixels that `identity` describes."""
    return identity.split(":")[1]


def _count_differing_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    counts: np.ndarray = np.einsum("...i->...", np.bitwise_count(first ^ second), dtype=np.int16)
    return counts


def _find_close_pairs(hashes: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return index pairs, shape `(2, count)`, in O(n log n).

    Close hashes almost surely share a long run of bits. Sorting from each byte in turn makes them neighbors once.
    """
    count, words = len(hashes), hashes.view(np.uint64)
    # A hash is thresholded at its median. If far from half of its bits are set, the image is flat and they tie.
    candidates = np.flatnonzero(np.bitwise_count(words).sum(1) >= 96)
    wrapped = np.concatenate([hashes, hashes[:, :8]], axis=1)[candidates]
    encoded_pairs = np.empty(0, np.int64)
    for start in range(hashes.shape[1]):
        order = candidates[np.argsort(wrapped[:, start : start + 8].copy().view(">u8")[:, 0], kind="stable")]
        ordered, found = words[order], [encoded_pairs]
        for offset in range(1, _NEIGHBOR_COUNT + 1):
            close = np.flatnonzero(_count_differing_bits(ordered[:-offset], ordered[offset:]) <= _MAX_DISTANCE)
            first, second = np.sort([order[close], order[close + offset]], axis=0)
            is_same_color = np.abs(colors[first].astype(int) - colors[second]).max(1) <= _MAX_COLOR_DIFFERENCE
            found.append((first * count + second)[is_same_color])
        encoded_pairs = np.unique(np.concatenate(found))
    return np.array(np.divmod(encoded_pairs, count))


def _cluster_hashes(hashes: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return a cluster id for each hash. A chain or a crowd is linked again at half the distance, repeatedly."""
    count, words, pairs = len(hashes), hashes.view(np.uint64), _find_close_pairs(hashes, colors)
    distances, max_distance = _count_differing_bits(words[pairs[0]], words[pairs[1]]), _MAX_DISTANCE
    while True:
        graph = coo_array((np.ones(len(distances)), tuple(pairs)), shape=(count, count))
        clusters: np.ndarray = connected_components(graph, directed=False)[1]
        sizes = np.bincount(clusters)
        is_invalid, order, ends = sizes > _MAX_GROUP_SIZE, np.argsort(clusters), np.cumsum(sizes)
        for cluster in np.flatnonzero((sizes > 2) & ~is_invalid):
            members = words[order[ends[cluster] - sizes[cluster] : ends[cluster]]]
            is_invalid[cluster] = _count_differing_bits(members[:, None], members).max() > 1.5 * _MAX_DISTANCE
        if not is_invalid.any():
            return clusters
        max_distance = max_distance // 2 if max_distance else -1
        is_kept = ~is_invalid[clusters[pairs[0]]] | (distances <= max_distance)
        pairs, distances = pairs[:, is_kept], distances[is_kept]


def group_copies(identities: Sequence[str]) -> np.ndarray:
    """Group images that are copies of each other. The groups do not depend on the order of `identities`.

    Args:
        identities: The `ImageSignature.identity` of each image.

    Returns:
        A group id for each image, from 0 without gaps.
    """
    if not identities:
        return np.empty(0, np.int64)
    contents = [identity.partition(":")[2] for identity in identities]
    indices = {content: index for index, content in enumerate(sorted(set(contents)))}
    fields = np.frombuffer(bytes.fromhex("".join(indices).replace(":", "")), np.uint8).reshape(len(indices), -1)
    clusters = _cluster_hashes(fields[:, 8:-3].copy(), fields[:, -3:])
    return clusters[[indices[content] for content in contents]]


def find_copies(identities: Sequence[str], recorded: Iterable[str]) -> list[bool]:
    """Find the images that are, or are copies of, recorded ones.

    Args:
        identities: The `ImageDataset.identities` of the images.
        recorded: Other identities, or entries of any `split.json`. A released run's entry matches its own file, and
            that file's copies if the file is among the images.

    Returns:
        For each image, whether it has a recorded copy.
    """
    entries: Collection[str] = set(recorded)
    if not entries:
        return [False] * len(identities)
    file_digests = {get_file_digest(entry) for entry in entries}
    combined = [*identities, *(entry for entry in entries if ":" in entry)]
    groups = group_copies(combined)
    is_recorded = np.array([get_file_digest(identity) in file_digests for identity in combined], dtype=bool)
    return [bool(value) for value in np.isin(groups[: len(identities)], groups[is_recorded])]
