//! Groups evidence into snapshots. A snapshot is one machine at one time, and is diagnosed alone.

use crate::{Evidence, Skipped};

const MAX_SNAPSHOTS: usize = 32;

#[derive(Default)]
pub struct Snapshots {
    /// Each names its driver, and contradicts the others.
    with_driver: Vec<Evidence>,
    /// These join the snapshot with a driver if there is exactly one, and otherwise stay apart.
    without_driver: Vec<Evidence>,
    has_dropped: bool,
    /// How many of the added pieces held something to diagnose.
    pub informative_pieces: u64,
}

impl Snapshots {
    pub fn add(&mut self, piece: Evidence) {
        if piece.is_empty() {
            return;
        }
        self.informative_pieces += u64::from(piece.is_informative());
        let list = match piece.driver.version {
            Some(_) => &mut self.with_driver,
            None => &mut self.without_driver,
        };
        self.has_dropped |= !merge_or_push(list, piece);
    }

    /// At least one snapshot, in order of first appearance.
    pub fn finish(mut self) -> Vec<Evidence> {
        let mut all = self.with_driver;
        if all.len() == 1 {
            for piece in self.without_driver {
                self.has_dropped |= !merge_or_push(&mut all, piece);
            }
        } else {
            all.extend(self.without_driver);
        }
        if all.is_empty() {
            all.push(Evidence::default());
        }
        if self.has_dropped {
            let reason =
                format!("only the first {MAX_SNAPSHOTS} machines were read; split the input");
            all[0].skipped.push(Skipped::new("input", reason));
        }
        all
    }
}

/// Returns false when there was no room.
fn merge_or_push(list: &mut Vec<Evidence>, piece: Evidence) -> bool {
    match list.iter().rposition(|known| !known.contradicts(&piece)) {
        Some(position) => list[position].merge(piece),
        None if list.len() < MAX_SNAPSHOTS => list.push(piece),
        None => return false,
    }
    true
}
