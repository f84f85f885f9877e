use crate::{Evidence, Skipped};

const MAX_SNAPSHOTS: usize = 32;

/// Sorts pieces of evidence into the machines, or states of one machine, that they describe.
#[derive(Default)]
pub struct Snapshots {
    /// Each names its driver, and contradicts the others.
    with_driver: Vec<Evidence>,
    /// Pieces that name no driver. They belong to the one machine, if there is only one.
    unplaced: Vec<Evidence>,
    dropped: bool,
    informative_pieces: u64,
}

impl Snapshots {
    pub fn add(&mut self, piece: Evidence) {
        if piece.is_empty() {
            return;
        }
        self.informative_pieces += u64::from(piece.is_informative());
        let list = match piece.driver.version {
            Some(_) => &mut self.with_driver,
            None => &mut self.unplaced,
        };
        self.dropped |= !place(list, piece);
    }

    /// It grows whenever something is recognised.
    pub fn informative_pieces(&self) -> u64 {
        self.informative_pieces
    }

    /// At least one snapshot, in order of first appearance.
    pub fn finish(mut self) -> Vec<Evidence> {
        let mut all = self.with_driver;
        if all.len() == 1 {
            for piece in self.unplaced {
                self.dropped |= !place(&mut all, piece);
            }
        } else {
            all.extend(self.unplaced);
        }
        if all.is_empty() {
            all.push(Evidence::default());
        }
        if self.dropped {
            let reason =
                format!("only the first {MAX_SNAPSHOTS} machines were read; split the input");
            all[0].skipped.push(Skipped::new("input", reason));
        }
        all
    }
}

/// Returns false when there was no room.
fn place(list: &mut Vec<Evidence>, piece: Evidence) -> bool {
    match list.iter().rposition(|known| !known.contradicts(&piece)) {
        Some(position) => list[position].merge(piece),
        None if list.len() < MAX_SNAPSHOTS => list.push(piece),
        None => return false,
    }
    true
}
