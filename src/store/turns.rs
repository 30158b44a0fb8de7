//! Who made the earlier roots. A mirror learns from this whether its source follows on from it.
//!
//! A *turn* is an unbroken series of commits by one handle, under a random id. A copy of the folder
//! is written by another handle, so two copies that go their own ways never share a turn after that.

/// How many turns a root remembers. If each commit comes from a new process, that is as many
/// commits.
const MOST_TURNS: usize = 256;

/// The id of roots whose writer is not known, because they were damaged or are long past.
pub(super) const UNKNOWN: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Turn {
    pub id: u64,
    /// The number of the last root that was committed in this turn.
    pub end: u64,
}

/// A root's turns, the oldest first. The first one reaches back to root 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Turns(pub Vec<Turn>);

impl Turns {
    /// Records that the roots after the last recorded one, up to `end`, are of the turn `id`.
    pub fn extend_to(&mut self, end: u64, id: u64) {
        match self.0.last_mut() {
            Some(last) if last.id == id => last.end = end,
            _ => self.0.push(Turn { id, end }),
        }
        if self.0.len() > MOST_TURNS {
            self.0.drain(..self.0.len() - MOST_TURNS);
            self.0[0].id = UNKNOWN;
        }
    }

    /// The turn that made the root of this number.
    pub fn id_at(&self, number: u64) -> u64 {
        self.0.iter().find(|turn| turn.end >= number).map_or(UNKNOWN, |turn| turn.id)
    }
}
