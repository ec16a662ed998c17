//! The free space in one rank's symmetric heap.
//!
//! `nvshmem_malloc` is collective over the whole job, so it is called once, and groups carve up the
//! result. Overlapping groups leave ranks with different holes; an allocation takes the first place
//! that is free on all of its members.

use std::ops::Range;

/// Of every block. NCCL's windows want this much, which also suits any vector or cache line.
const ALIGNMENT: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) struct Arena {
    capacity: usize,
    /// Ascending, and never adjacent.
    free: Vec<Range<usize>>,
}

impl Arena {
    pub fn new(bytes: usize) -> Self {
        let capacity = Self::block_size(bytes);
        Self { capacity, free: std::iter::once(0..capacity).collect() }
    }

    /// The space that an allocation of `bytes` takes.
    pub fn block_size(bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(ALIGNMENT)
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn free_ranges(&self) -> Vec<Range<usize>> {
        self.free.clone()
    }

    /// The lowest offset at which `size` bytes are free in each of `lists`.
    pub fn first_common_fit(lists: &[Vec<Range<usize>>], size: usize) -> Option<usize> {
        let mut offset = 0;
        loop {
            let mut highest = offset;
            for list in lists {
                let mut starts = list.iter().map(|hole| (hole.start.max(offset), hole.end));
                highest = highest.max(starts.find(|(start, end)| start + size <= *end)?.0);
            }
            if highest == offset {
                return Some(offset);
            }
            offset = highest;
        }
    }

    /// Marks `block` as used. False if part of it already is.
    pub fn take(&mut self, block: Range<usize>) -> bool {
        let holds = |hole: &Range<usize>| hole.start <= block.start && block.end <= hole.end;
        let Some(at) = self.free.iter().position(holds) else { return false };
        let rest = [self.free[at].start..block.start, block.end..self.free[at].end];
        self.free.splice(at..=at, rest.into_iter().filter(|hole| !hole.is_empty()));
        true
    }

    pub fn give_back(&mut self, block: Range<usize>) {
        let at = self.free.partition_point(|hole| hole.start < block.start);
        self.free.insert(at, block);
        self.free.dedup_by(|next, hole| {
            let adjacent = hole.end == next.start;
            if adjacent {
                hole.end = next.end;
            }
            adjacent
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const PAGES: usize = 24;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(40), ..Default::default() })]

        /// Three ranks allocate in random groups, beside a model that keeps one flag a page.
        #[test]
        fn groups_get_the_lowest_place_free_on_all_members(
            steps in prop::collection::vec((1..8usize, 1..6usize, any::<bool>()), 0..40),
        ) {
            let mut arenas = vec![Arena::new(PAGES * ALIGNMENT); 3];
            let mut used = [[false; PAGES]; 3];
            let mut live: Vec<(Vec<usize>, Range<usize>)> = Vec::new();
            let bytes = |pages: &Range<usize>| pages.start * ALIGNMENT..pages.end * ALIGNMENT;
            for (mask, pages, free_one) in steps {
                let group: Vec<usize> = (0..3).filter(|rank| mask >> rank & 1 == 1).collect();
                let lists: Vec<_> = group.iter().map(|&rank| arenas[rank].free_ranges()).collect();
                let is_free = |at: &usize| group.iter().all(|&r| !used[r][*at..at + pages].contains(&true));
                let expected = (0..=PAGES - pages).find(is_free);
                let found = Arena::first_common_fit(&lists, pages * ALIGNMENT);
                prop_assert_eq!(found, expected.map(|page| page * ALIGNMENT));
                if let Some(at) = expected {
                    for &rank in &group {
                        prop_assert!(arenas[rank].take(bytes(&(at..at + pages))));
                        prop_assert!(!arenas[rank].take(bytes(&(at..at + 1))));
                        used[rank][at..at + pages].fill(true);
                    }
                    live.push((group, at..at + pages));
                }
                if free_one && !live.is_empty() {
                    let (group, block) = live.swap_remove(mask % live.len());
                    for rank in group {
                        arenas[rank].give_back(bytes(&block));
                        used[rank][block.clone()].fill(false);
                    }
                }
            }
        }
    }
}
