//! Answers one request: finds room for it, and runs its passes.

use gpuwhy_blas_core::board::BUFFER_BYTES;
use gpuwhy_blas_core::protocol::{Reply, Request, Results};
use gpuwhy_blas_core::record::Outcome;
use gpuwhy_blas_core::{C, Call, Family, Scalar, settings};
use gpuwhy_cuda::{Allocation, Direction};

use crate::device::Device;
use crate::kernels::Memory;
use crate::op::Op;
use crate::pipeline::Pipeline;
use crate::schedule::{Grain, Schedule};
use crate::tiling::{self, ALIGNMENT};
use crate::{Failure, Named, condition};

/// For tests: a panel's width, which also makes the chunks tiny.
const PANEL_VARIABLE: &str = "GPUWHY_TEST_BLAS_PANEL";
/// For tests: the largest tile.
const TILE_VARIABLE: &str = "GPUWHY_TEST_BLAS_TILE";
const PANEL: usize = 256;
/// With smaller tiles, uploading each many times would lose to the CPU.
const LEAST_TILE: usize = 2048;
/// Left for cuBLAS's kernels and workspaces, beside a tenth for others.
const RESERVED_BYTES: usize = 256 << 20;
/// A smaller copy on the host is not worth a look at the free memory.
const LARGE_COPY_BYTES: f64 = 64e6;
/// A call is moved in at least this many chunks, unless each would cost more to start than to copy.
const CHUNKS: usize = 24;
const LEAST_CHUNK_BYTES: usize = 1 << 20;
/// So that all threads can work on one chunk.
const PIECES: usize = 16;
const LEAST_PIECE_BYTES: usize = 32 << 10;

pub(crate) struct Worker<'a> {
    device: Device<'a>,
    /// Kept from one call to the next, since allocating takes as long as a middling call.
    arena: Option<Allocation<'a>>,
    host_room: fn() -> u64,
}

/// A variable with which cuBLAS may compute in less than the type's precision.
fn lowers_precision(scalar: Scalar) -> Option<&'static str> {
    let names: &[&str] = match scalar.is_double() {
        true => &["CUBLAS_EMULATE_DOUBLE_PRECISION"],
        false => &["NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION"],
    };
    names.iter().copied().find(|name| settings::is_on(name))
}

impl<'a> Worker<'a> {
    pub(crate) fn new(device: Device<'a>, host_room: fn() -> u64) -> Self {
        Self { device, arena: None, host_room }
    }

    pub(crate) fn free_memory(&mut self) {
        self.arena = None;
    }

    pub(crate) fn answer(&mut self, request: Request) -> Result<Reply, Failure> {
        let call = request.call;
        let family = call.routine.family;
        let decline = |outcome, reason| Ok(Reply::Declined(outcome, reason));
        if let Some(name) = lowers_precision(call.routine.scalar) {
            return decline(Outcome::Precision, Some(format!("{name} could lower the precision")));
        }
        let saved = call.bytes(|matrix| family.works_in_place() && call.writes(matrix));
        if saved > LARGE_COPY_BYTES && saved > (self.host_room)() as f64 {
            return decline(Outcome::NoRoom, None);
        }
        if let Some(reason) = family.is_lapack().then(|| self.device.solver().err()).flatten() {
            return decline(Outcome::NoSolver, Some(reason));
        }
        let Some((tile, mut memory)) = self.reserve(&request)? else {
            return decline(Outcome::NoRoom, None);
        };
        if !request.pivots.is_empty() {
            let mut bytes: Vec<u8> =
                request.pivots.iter().flat_map(|row| row.to_ne_bytes()).collect();
            self.device.exchange(&mut bytes, memory.pivots, Direction::ToDevice)?;
        }
        let mut results = Results::default();
        for chain in tiling::chains(&call, tile) {
            for (number, pass) in chain.iter().enumerate() {
                let (loads, stores) =
                    (number == 0 && pass.call.reads(C), number + 1 == chain.len());
                let schedule = Schedule::new(pass.call, self.grain(&pass.call), loads, stores);
                memory.windows = tiling::windows(&pass.call).0;
                let saves = family.works_in_place();
                match Pipeline::new(&mut self.device, &schedule, (pass, &memory), saves).run()? {
                    Some(found) => results.pivots = found,
                    None => return decline(Outcome::Singular, None),
                }
            }
        }
        if family == Family::Gecon {
            match condition::reciprocal(&self.device, &call, &memory)? {
                Some(found) => results.condition = found,
                None => return decline(Outcome::Singular, None),
            }
        }
        Ok(Reply::Done(results))
    }

    fn grain(&self, call: &Call) -> Grain {
        if let Some(panel) = settings::number(PANEL_VARIABLE).filter(|panel| *panel > 0) {
            let panel = panel.min(64) as usize;
            return Grain {
                panel,
                chunk_elements: 4 * panel * panel,
                piece_elements: panel * panel,
            };
        }
        let moved = call.bytes_moved() as usize;
        let chunk = (moved / CHUNKS).clamp(LEAST_CHUNK_BYTES, BUFFER_BYTES);
        let piece = (chunk / PIECES).min(moved / (3 * PIECES)).max(LEAST_PIECE_BYTES);
        let [chunk_elements, piece_elements] =
            [chunk, piece].map(|bytes| bytes / call.routine.scalar.bytes());
        Grain { panel: PANEL, chunk_elements, piece_elements }
    }

    fn workspace_bytes(&mut self, call: &Call) -> Result<usize, Failure> {
        let (windows, whole) = (tiling::windows(call).0, Op::whole(*call));
        let factorised = match call.routine.family {
            Family::Getrf | Family::Potrf | Family::Potri => *call,
            Family::Gesv => Call { n: call.m, ..whole.as_family(Family::Getrf).call },
            Family::Gecon => return Ok(call.n * call.routine.scalar.bytes()),
            _ => return Ok(0),
        };
        self.device.solver()?.prepare(&factorised, windows[C].stride)
    }

    /// The tile's size and the memory for it; `None` if there is no room.
    fn reserve(&mut self, request: &Request) -> Result<Option<(usize, Memory)>, Failure> {
        let call = &request.call;
        let is_lapack = call.routine.family.is_lapack();
        let Some(whole) = tiling::choose_tile(call, usize::MAX, 1) else { return Ok(None) };
        let most = settings::number(TILE_VARIABLE).filter(|most| *most > 0 && !is_lapack);
        let whole = most.map_or(whole, |most| whole.min(most as usize));
        let pivot_bytes = if is_lapack { (8 * call.k).next_multiple_of(ALIGNMENT) } else { 0 };
        let workspace_bytes = self.workspace_bytes(call)?;
        let extra = ALIGNMENT + pivot_bytes + workspace_bytes;
        let needs = |tile| tiling::bytes_for(call, tile).unwrap_or(0).next_multiple_of(ALIGNMENT);
        let mut tile = whole;
        if self.arena.as_ref().is_none_or(|arena| arena.bytes < needs(whole) + extra) {
            self.arena = None;
            let free = self.device.context.free_bytes().named("cuMemGetInfo")? as usize;
            let limit =
                settings::number(settings::MEMORY_MIB).map(|mib| mib.saturating_mul(1 << 20));
            let room = (free / 10 * 9).saturating_sub(RESERVED_BYTES);
            let room = limit.map_or(room, |limit| room.min(limit as usize));
            let least = if request.is_forced { 1 } else { LEAST_TILE };
            let found = tiling::choose_tile(call, room.saturating_sub(extra + ALIGNMENT), least);
            let Some(fitting) = found else { return Ok(None) };
            tile = fitting.min(whole);
            // Another process may have been quicker.
            self.arena = self.device.context.allocate(needs(tile) + extra).ok();
        }
        let Some(arena) = &self.arena else { return Ok(None) };
        let (base, info) = (arena.address as usize, arena.address as usize + needs(tile));
        let (pivots, windows) = (info + ALIGNMENT, Default::default());
        let workspace = pivots + pivot_bytes;
        Ok(Some((tile, Memory { base, windows, info, pivots, workspace, workspace_bytes })))
    }
}
