//! Runs a level-3 call: chooses its GPUs and a tile size, and runs its passes.

use std::sync::{Mutex, PoisonError};

use gpuwhy_blas_core::gpu::{Result, Stop};
use gpuwhy_blas_core::protocol::Request;
use gpuwhy_blas_core::{C, Outcome, settings};
use gpuwhy_cuda::Driver;

use crate::Check;
use crate::device::Device;
use crate::memory::{ALIGNMENT, Memory, placements};
use crate::pipeline::{Lane, Pipeline};
use crate::schedule::{Granularity, Schedule};
use crate::tiling::{self, Share};

/// For tests: the largest tile.
const TILE_VARIABLE: &str = "GPUWHY_TEST_BLAS_TILE";
/// Smaller tiles would be uploaded so many times that the CPU would be faster.
const MIN_TILE: usize = 2048;
/// Spreading uploads one operand to every GPU, which pays only if each has this much to compute.
const VOLUME_PER_GPU: u64 = 4096u64.pow(3) / 2;

pub(crate) fn execute(driver: &Driver, devices: &mut [Device], request: &Request) -> Result<()> {
    let worthwhile = (request.call.volume() / VOLUME_PER_GPU).max(1) as usize;
    let gpus = if request.is_forced { devices.len() } else { devices.len().min(worthwhile) };
    if gpus > 1 {
        match spread(driver, &mut devices[..gpus], request) {
            // One of them is full. Nothing has been written yet.
            Err(Stop::Declined(..)) => {}
            other => return other,
        }
    }
    let device = &devices[0];
    let shares = tiling::shares(&request.call, choose_tile(device, request)?, 1);
    let base = reserve(device, &shares)?;
    shares.iter().try_for_each(|share| run((device, Lane::ONLY), base, share, request))
}

/// Each GPU has a thread, which takes the next share when it has finished its last.
fn spread(driver: &Driver, devices: &mut [Device], request: &Request) -> Result<()> {
    let (first, gpus) = (devices[0].number, devices.len());
    let within = |device: &Device| driver.enter(device.number).check("cuCtxSetCurrent").map(drop);
    let plan = || -> Result<_> {
        let mut tile = usize::MAX;
        for device in devices.iter() {
            within(device)?;
            tile = tile.min(choose_tile(device, request)?);
        }
        let shares = tiling::shares(&request.call, tile, gpus);
        let base =
            |device| within(device).map_err(Stop::from).and_then(|()| reserve(device, &shares));
        Ok((devices.iter().map(base).collect::<Result<Vec<_>>>()?, shares))
    };
    let planned = plan();
    driver.enter(first).check("cuCtxSetCurrent")?;
    let (bases, shares) = planned?;
    let (own, others) = shares.split_at(gpus.min(shares.len()));
    let others = Mutex::new(others.iter());
    let work = |index: usize, device: &mut Device| -> Result<()> {
        within(device)?;
        let next = || others.lock().unwrap_or_else(PoisonError::into_inner).next();
        let mut shares = own.get(index).into_iter().chain(std::iter::from_fn(next));
        shares.try_for_each(|share| run((device, Lane(index, gpus)), bases[index], share, request))
    };
    let work = &work;
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (index, device) in devices.iter_mut().enumerate() {
            threads.push(scope.spawn(move || work(index, device)));
        }
        let crashed = |_| Stop::Failed("an internal error".to_owned());
        threads.into_iter().try_for_each(|thread| thread.join().map_err(crashed)?)
    })
}

fn choose_tile(device: &Device, request: &Request) -> Result<usize> {
    let (call, arena) = (&request.call, &mut device.arena.borrow_mut());
    let whole = tiling::choose_tile(call, usize::MAX, 1).ok_or(Outcome::NoRoom)?;
    let test_tile = settings::number(TILE_VARIABLE).filter(|tile| *tile > 0);
    let whole = test_tile.map_or(whole, |tile| whole.min(tile as usize));
    arena.restart(tiling::bytes_for(call, whole).unwrap_or(usize::MAX));
    if arena.held_bytes() > 0 {
        return Ok(whole);
    }
    let min_tile = if request.is_forced { 1 } else { MIN_TILE };
    let fitting = tiling::choose_tile(call, arena.room()?.saturating_sub(ALIGNMENT), min_tile);
    Ok(fitting.ok_or(Outcome::NoRoom)?.min(whole))
}

/// Returns the address of memory that holds any one of the passes.
fn reserve(device: &Device, shares: &[Share]) -> Result<usize> {
    let passes = shares.iter().flatten().flatten();
    let bytes = passes.map(|pass| placements(&pass.call).1).max().unwrap_or(0);
    Ok(device.arena.borrow_mut().take(bytes)?.ok_or(Outcome::NoRoom)?)
}

fn run(on: (&Device, Lane), base: usize, share: &Share, request: &Request) -> Result<()> {
    let saves = request.call.routine.family.works_in_place();
    for chain in share {
        for (index, pass) in chain.iter().enumerate() {
            let loads = index == 0 && pass.call.operands()[C].read.is_some();
            let stores = index + 1 == chain.len();
            let schedule = Schedule::new(pass.call, Granularity::of(&pass.call), loads, stores);
            let memory = Memory { base, placements: placements(&pass.call).0 };
            Pipeline::new(on, schedule, (pass, &memory), saves).run()?;
        }
    }
    Ok(())
}
