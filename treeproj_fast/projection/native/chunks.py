"""Where a group's tokens, and each chunk's copies of them, lie among the packed rows."""

import functools

import numpy as np
from torch import Tensor

from treeproj_fast.batching import Ints, ranges, starts_of
from treeproj_fast.models.packed.workspace import Layout
from treeproj_fast.projection.plan import Group, Segments


class Packing:
    """All the bodies, then all the special tokens that are not in the shared prefix."""

    def __init__(self, group: Group) -> None:
        self.group, self.specials = group, group.specials - group.shared
        self.first_body = starts_of(group.body)
        self.first_special = group.body.sum() + starts_of(self.specials)
        sentences = np.arange(len(group))
        owner = np.repeat(sentences, self.specials)
        special = ranges(np.full_like(sentences, group.shared), self.specials)
        special += np.where(special < group.prefix[owner], 0, group.body[owner])
        self.owners = np.concatenate([np.repeat(sentences, group.body), owner])
        self.host_positions = np.concatenate([ranges(group.prefix, group.body), special])
        self.positions = group.upload(self.host_positions)

    def whole(self) -> Layout:
        """Each sentence as one segment."""
        sentences = np.arange(len(self.group))
        chunk = Chunk(self, Segments(sentences, 0 * sentences, self.group.body))
        return chunk.layout(from_group=True, with_specials=True)._replace(origins=None)

    def prefix(self) -> Layout:
        """The shared prefix alone, as one segment."""
        count, upload = self.group.shared, self.group.upload
        table = np.array([[count, 0, 0, count, 0, count, 0]])
        return Layout(upload(table), upload(np.arange(count)), count, count, count)


class Chunk:
    """Segments that go through the blocks together."""

    def __init__(self, packing: Packing, segments: Segments) -> None:
        self._packing, self._segments = packing, segments
        self._specials = packing.specials[segments.sentence]
        self.sizes = segments.count + self._specials
        self.body_rows = int(segments.count.sum())
        self.target_body = starts_of(segments.count)
        self._targets = self.target_body, self.body_rows + starts_of(self._specials)
        self._sources = (
            packing.first_body[segments.sentence] + segments.first,
            packing.first_special[segments.sentence],
        )

    @functools.cached_property
    def origins(self) -> Tensor:
        """The group's row that each of the chunk's rows starts from."""
        counts = np.concatenate([self._segments.count, self._specials])
        return self._packing.group.upload(ranges(np.concatenate(self._sources), counts))

    def queries(self, with_specials: bool) -> Ints:
        return self.sizes if with_specials else self._segments.count

    def layout(self, *, from_group: bool, with_specials: bool, heads: int = 0) -> Layout:
        packing, queries = self._packing, self.queries(with_specials)
        read = self._sources if from_group else self._targets
        weights = starts_of(queries * self.sizes * heads)
        table = np.stack([self._segments.count, self._specials, *read, *self._targets, weights], 1)
        rows = int(queries.sum())
        return Layout(
            packing.group.upload(table),
            packing.positions if from_group else packing.positions.index_select(0, self.origins),
            int(self.sizes.max()),
            rows,
            int(self.sizes.sum()),
            self.origins[:rows],
            from_group,
        )

    def runs(self) -> Ints:
        """The consecutive segments of each sentence, as ``csrc/spans/fold.h`` reads them."""
        firsts = np.flatnonzero(np.diff(self._segments.sentence, prepend=-1))
        lowest = np.minimum.reduceat(self._sources[0], firsts)
        ends = np.maximum.reduceat(self._sources[0] + self._segments.count, firsts)
        return np.stack([firsts, np.diff(firsts, append=len(self.sizes)), lowest, ends - lowest], 1)
