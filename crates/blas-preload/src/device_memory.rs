//! Runs a level-3 call whose matrices the program has put on a GPU itself, as NVBLAS does. Neither
//! the CPU nor the GPU process can reach those, so this calls cuBLAS in the program's own context.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use gpuwhy_blas_core::protocol::Gpu;
use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::{A, B, C, Call, cublas, loader, settings};
use gpuwhy_cuda::{Context, Create, MathLibrary, Owner, Pointers};
use once_cell::race::OnceBox;

use crate::arguments::{Arguments, Matrix};

/// A program that used NVBLAS has one of these on its library path.
const CUBLAS_FILES: [&str; 3] = ["libcublas.so.13", "libcublas.so.12", "libcublas.so.11"];

static POINTERS: OnceBox<Option<Pointers>> = OnceBox::new();
/// The loader's count when the driver was last looked for.
static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);
static CUBLAS: OnceBox<Result<MathLibrary, String>> = OnceBox::new();

pub(crate) fn has_seen_driver() -> bool {
    POINTERS.get().is_some()
}

/// `None` until the program has loaded the driver.
fn pointers() -> Option<&'static Pointers> {
    if !has_seen_driver() {
        let count = loader::load_count();
        if SEARCHED_AT.load(Relaxed) != count {
            if crate::loaded(&["libcuda.so"]).next().is_some() {
                drop(POINTERS.set(Box::new(Pointers::load().ok())));
            }
            SEARCHED_AT.store(count, Relaxed);
        }
    }
    POINTERS.get()?.as_ref()
}

/// The owner of the first matrix that is on a GPU, starting with the result.
pub(crate) fn owner(arguments: &Arguments) -> Option<Owner> {
    let pointers = pointers()?;
    let addresses = [C, A, B].map(|matrix| arguments.address(matrix));
    addresses.into_iter().filter(|at| *at != 0).find_map(|address| pointers.owner(address))
}

/// Also tells the report which GPU and library compute.
fn load_cublas(pointers: &Pointers, device: u32) -> Result<MathLibrary, String> {
    let started = Instant::now();
    let named = settings::path(settings::CUDA).map(|it| settings::cuda_library_folders(&it));
    // Without a folder, the loader searches its path.
    let folders = named.into_iter().flatten().chain([PathBuf::new()]);
    let files = folders.flat_map(|folder| CUBLAS_FILES.map(|name| folder.join(name)));
    let load = |file: PathBuf| Some((MathLibrary::load(&file).ok()?, file));
    let (library, file) = (crate::loaded(&["libcublas.so"]).chain(files).find_map(load))
        .ok_or(format!("cuBLAS was not found; set {} or LD_LIBRARY_PATH", settings::CUDA))?;
    crate::record_event(|| {
        let name = pointers.driver.device_name(device).unwrap_or_default();
        let (cublas, start_seconds) = (file.display().to_string(), started.elapsed().as_secs_f64());
        Event::Started(Gpu { name, device, cublas, start_seconds, ..Gpu::default() })
    });
    Ok(library)
}

pub(crate) fn run(owner: Owner, call: &Call, matrices: &[Matrix]) -> Result<(), String> {
    let pointers = pointers().ok_or("the driver is gone")?;
    let library = CUBLAS.get_or_init(|| Box::new(load_cublas(pointers, owner.device))).as_ref()?;
    let is_there = |matrix: &Matrix| {
        pointers.owner(matrix.address).is_some_and(|it| it.device == owner.device)
    };
    let computed =
        pointers.within(owner, |context| compute(context, library, call, matrices, is_there));
    computed.flatten().map_err(|error| format!("CUDA failed: {error}"))
}

fn compute(
    context: &Context,
    library: &MathLibrary,
    call: &Call,
    matrices: &[Matrix],
    is_there: impl Fn(&Matrix) -> bool,
) -> gpuwhy_cuda::Result<()> {
    // The program may still be producing the inputs, on any stream.
    context.synchronize()?;
    let (element, extents) = (call.routine.scalar.bytes(), call.extents());
    let (mut places, mut copies) = ([A, B, C].map(|index| matrices[index]), Vec::new());
    let copy = |index: usize, ends: [Matrix; 2]| {
        let (rows, columns) = extents[index].map_or((0, 0), |used| (used.rows, used.columns));
        let ends = ends.map(|Matrix { address, stride }| [address, stride * element]);
        // SAFETY: both ends hold a matrix of that extent.
        unsafe { context.copy_anywhere(ends, rows * element, columns) }
    };
    for (index, place) in places.iter_mut().enumerate() {
        let used = extents[index].filter(|used| used.rows * used.columns > 0);
        // With alpha = 0, A and B need not exist.
        if let Some(used) =
            used.filter(|_| !is_there(place) && (index == C || call.alpha != Call::ZERO))
        {
            let memory = context.allocate(used.rows * used.columns * element)?;
            *place = Matrix { address: memory.address as usize, stride: used.rows };
            copies.push(memory);
            copy(index, [matrices[index], *place])?;
        }
    }
    // A handle is not kept, since the program may reset the device between calls.
    let handle = library.create(Create::Cublas)?;
    let locate = |index: usize| [places[index].address, places[index].stride];
    // SAFETY: the call is valid, its matrices are in this context, and the handle is live.
    let launched = cublas::with_arguments(call, handle, locate, |name, words| unsafe {
        library.call(name, words)
    });
    let finished = launched.and(context.synchronize());
    // SAFETY: the handle is not used again.
    finished.and(unsafe { library.call("cublasDestroy_v2", &[handle]) })?;
    if places[C].address == matrices[C].address {
        Ok(())
    } else {
        copy(C, [places[C], matrices[C]])
    }
}
