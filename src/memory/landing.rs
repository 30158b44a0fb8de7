//! The host memory that a background save downloads into, which is kept for the next save.

use std::collections::HashMap;

use crate::base::error::Result;
use crate::device::Pinnable;

pub(crate) struct Landing {
    pub memory: Pinnable,
    /// The length and the hash of the chunk that the last save left at each offset. A chunk that has
    /// not changed since then need not cross the bus again.
    pub chunks: HashMap<usize, (usize, u128)>,
}

impl Landing {
    pub fn new(needed: usize) -> Result<Self> {
        // A state that grows a little, as a counter's text may, then still fits.
        Ok(Self {
            memory: Pinnable::new(needed.saturating_add(needed / 64))?,
            chunks: HashMap::new(),
        })
    }

    pub fn suits(&self, needed: usize) -> bool {
        let most = needed.saturating_mul(2).max(4 << 20);
        self.memory.is_of_this_process() && (needed..=most).contains(&self.memory.len())
    }
}
