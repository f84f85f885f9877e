//! Executes one request: allocates GPU memory for it, chooses a tile size, and runs its passes.

use gpuwhy_blas_core::protocol::{Reply, Request, Results};
use gpuwhy_blas_core::queue::BUFFER_BYTES;
use gpuwhy_blas_core::record::Outcome;
use gpuwhy_blas_core::{C, Call, Family, Scalar, settings};
use gpuwhy_cuda::{Allocation, Direction};

use crate::device::Device;
use crate::kernels::Memory;
use crate::op::Op;
use crate::pipeline::Pipeline;
use crate::schedule::{Granularity, Schedule};
use crate::tiling::{self, ALIGNMENT};
use crate::{Check, Result, condition};

/// For tests: a panel's width, which also makes the chunks tiny.
const PANEL_VARIABLE: &str = "GPUWHY_TEST_BLAS_PANEL";
/// For tests: the largest tile.
const TILE_VARIABLE: &str = "GPUWHY_TEST_BLAS_TILE";
const PANEL: usize = 256;
/// Smaller tiles would be uploaded so many times that the CPU would be faster.
const MIN_TILE: usize = 2048;
/// Left free for cuBLAS's kernels and workspaces, on top of a tenth for other processes.
const RESERVED_BYTES: usize = 256 << 20;
/// For a backup larger than this, the host's free memory is checked first.
const LARGE_BACKUP_BYTES: f64 = 64e6;
/// A call's data is moved in at least this many chunks, unless they would be too small to pay off.
const CHUNKS: usize = 24;
const MIN_CHUNK_BYTES: usize = 1 << 20;
/// A chunk is split into this many pieces, so that all threads can work on it.
const PIECES: usize = 16;
const MIN_PIECE_BYTES: usize = 32 << 10;

pub(crate) struct Executor<'a> {
    pub(crate) device: Device<'a>,
    /// Kept from one call to the next, since allocating takes as long as a medium-sized call.
    arena: Option<Allocation<'a>>,
    host_free_bytes: fn() -> u64,
}

/// An environment variable that is set, and lets cuBLAS compute in lower precision.
fn lowers_precision(scalar: Scalar) -> Option<&'static str> {
    let names: &[&str] = match scalar.is_double() {
        true => &["CUBLAS_EMULATE_DOUBLE_PRECISION"],
        false => &["NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION"],
    };
    names.iter().copied().find(|name| settings::is_on(name))
}

fn granularity(call: &Call) -> Granularity {
    if let Some(panel) = settings::number(PANEL_VARIABLE).filter(|panel| *panel > 0) {
        let panel = panel.min(64) as usize;
        let piece_elements = panel * panel;
        return Granularity { panel, chunk_elements: 4 * piece_elements, piece_elements };
    }
    let (moved, element) = (call.bytes_moved() as usize, call.routine.scalar.bytes());
    let chunk = (moved / CHUNKS).clamp(MIN_CHUNK_BYTES, BUFFER_BYTES);
    let piece = (chunk / PIECES).min(moved / (3 * PIECES)).max(MIN_PIECE_BYTES);
    Granularity { panel: PANEL, chunk_elements: chunk / element, piece_elements: piece / element }
}

impl<'a> Executor<'a> {
    pub(crate) fn new(device: Device<'a>, host_free_bytes: fn() -> u64) -> Self {
        Self { device, arena: None, host_free_bytes }
    }

    pub(crate) fn free_memory(&mut self) {
        self.arena = None;
    }

    pub(crate) fn execute(&mut self, request: Request) -> Result<Reply> {
        let call = request.call;
        let family = call.routine.family;
        let decline = |outcome, reason| Ok(Reply::Declined(outcome, reason));
        if let Some(name) = lowers_precision(call.routine.scalar) {
            return decline(Outcome::Precision, Some(format!("{name} could lower the precision")));
        }
        let backup = call.bytes(|matrix| family.works_in_place() && call.writes(matrix));
        if backup > LARGE_BACKUP_BYTES && backup > (self.host_free_bytes)() as f64 {
            return decline(Outcome::NoRoom, None);
        }
        if let Some(Err(reason)) = family.is_lapack().then(|| self.device.solver()) {
            return decline(Outcome::NoCusolver, Some(reason));
        }
        let Some((tile, mut memory)) = self.reserve(&request)? else {
            return decline(Outcome::NoRoom, None);
        };
        if !request.pivots.is_empty() {
            let mut pivots: Vec<_> = request.pivots.iter().map(|row| row.to_ne_bytes()).collect();
            self.device.copy_sync(pivots.as_flattened_mut(), memory.pivots, Direction::ToDevice)?;
        }
        let mut results = Results::default();
        for chain in tiling::chains(&call, tile) {
            for (index, pass) in chain.iter().enumerate() {
                let (loads, stores) = (index == 0 && pass.call.reads(C), index + 1 == chain.len());
                let schedule = Schedule::new(pass.call, granularity(&pass.call), loads, stores);
                memory.placements = tiling::placements(&pass.call).0;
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

    fn workspace_bytes(&mut self, call: &Call) -> Result<usize> {
        let (placements, whole) = (tiling::placements(call).0, Op::whole(*call));
        let factorised = match call.routine.family {
            Family::Getrf | Family::Potrf | Family::Potri => *call,
            Family::Gesv => Call { n: call.m, ..whole.as_family(Family::Getrf).call },
            Family::Gecon => return Ok(call.n * call.routine.scalar.bytes()),
            _ => return Ok(0),
        };
        self.device.solver()?.prepare(&factorised, placements[C].stride)
    }

    /// Returns the tile size and the memory, which holds the matrices, `info`, the pivots and the
    /// workspace in that order. `None` if there is no room.
    fn reserve(&mut self, request: &Request) -> Result<Option<(usize, Memory)>> {
        let call = &request.call;
        let is_lapack = call.routine.family.is_lapack();
        let Some(whole) = tiling::choose_tile(call, usize::MAX, 1) else { return Ok(None) };
        let test_tile = settings::number(TILE_VARIABLE).filter(|tile| *tile > 0 && !is_lapack);
        let whole = test_tile.map_or(whole, |tile| whole.min(tile as usize));
        let pivot_bytes = if is_lapack { (8 * call.k).next_multiple_of(ALIGNMENT) } else { 0 };
        let workspace_bytes = self.workspace_bytes(call)?;
        let extra = ALIGNMENT + pivot_bytes + workspace_bytes;
        let needs = |tile| tiling::bytes_for(call, tile).unwrap_or(0).next_multiple_of(ALIGNMENT);
        let mut tile = whole;
        if self.arena.as_ref().is_none_or(|arena| arena.bytes < needs(whole) + extra) {
            self.arena = None;
            let free = self.device.context.free_bytes().check("cuMemGetInfo")? as usize;
            let limit_mib = settings::number(settings::MEMORY_MIB).unwrap_or(u64::MAX) as usize;
            let room = (free / 10 * 9).saturating_sub(RESERVED_BYTES);
            let room = room.min(limit_mib.saturating_mul(1 << 20));
            let min_tile = if request.is_forced { 1 } else { MIN_TILE };
            let found = tiling::choose_tile(call, room.saturating_sub(extra + ALIGNMENT), min_tile);
            let Some(fitting) = found else { return Ok(None) };
            tile = fitting.min(whole);
            // This can still fail if another process has just taken the memory.
            self.arena = self.device.context.allocate(needs(tile) + extra).ok();
        }
        let Some(arena) = &self.arena else { return Ok(None) };
        let (base, info) = (arena.address as usize, arena.address as usize + needs(tile));
        let (pivots, placements) = (info + ALIGNMENT, Default::default());
        let workspace = pivots + pivot_bytes;
        Ok(Some((tile, Memory { base, placements, info, pivots, workspace, workspace_bytes })))
    }
}
