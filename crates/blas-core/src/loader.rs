//! Asks the dynamic loader about the libraries of this process.
#![allow(unsafe_code, reason = "the loader has no safe interface")]

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::{ManuallyDrop, transmute};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use libloading::os::unix::Library;

use crate::calibration::{CpuLibrary, build_of};

/// A loaded file. The program itself has an empty path.
#[derive(Default)]
pub struct Object {
    pub path: PathBuf,
    pub addresses: Range<usize>,
    /// What was added to the addresses in the file.
    pub bias: usize,
    pub dynamic_section: Range<usize>,
    /// What the loader made read-only after relocating it.
    pub relro: Range<usize>,
}

impl Object {
    /// Whether the file's name starts with one of `prefixes`.
    pub fn is_named(&self, prefixes: &[&str]) -> bool {
        let name = self.path.file_name().unwrap_or_default().as_encoded_bytes();
        prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    }

    /// Whether the file itself defines the symbol, rather than one of its dependencies.
    pub fn defines(&self, name: &str) -> bool {
        let found = Scope::of(self).and_then(|scope| scope.find(name));
        found.is_some_and(|address| self.addresses.contains(&address))
    }
}

/// A child that is forked during `dl_iterate_phdr` (a "walk") inherits the loader's lock, which
/// nobody then releases. So walks and forks wait for each other; these count those in progress.
static WALKS: AtomicUsize = AtomicUsize::new(0);
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Gives up after a second, since the other thread may be waiting for a lock that this one holds.
fn wait_until(condition: impl Fn() -> bool) {
    let mut started = None;
    while !condition()
        && started.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(1)
    {
        std::thread::yield_now();
    }
}

pub fn make_walks_fork_safe() {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        wait_until(|| WALKS.load(SeqCst) == 0);
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKS.store(0, SeqCst);
        WALKS.store(0, SeqCst);
    }
    // SAFETY: the handlers take no lock and allocate nothing, and their library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// The loaded files, in load order.
pub fn objects() -> Vec<Object> {
    /// # Safety
    /// Only for `dl_iterate_phdr`, with a vector of objects as its data.
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `all` is the vector below.
        let (info, all) = unsafe { (&*info, &mut *all.cast::<Vec<Object>>()) };
        // SAFETY: the description holds that many headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let loads = || headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let start = loads().map(|header| header.p_vaddr).min().unwrap_or(0);
        let end = loads().map(|header| header.p_vaddr + header.p_memsz).max().unwrap_or(0);
        let [start, end] = [start, end].map(|offset| info.dlpi_addr.wrapping_add(offset) as usize);
        // SAFETY: its name is null or a C string.
        let path = OsStr::from_bytes(unsafe { bytes_at(info.dlpi_name) }).into();
        let bias = info.dlpi_addr as usize;
        let segment = |kind| {
            let found = headers.iter().find(|header| header.p_type == kind)?;
            let start = bias.wrapping_add(found.p_vaddr as usize);
            Some(start..start + found.p_memsz as usize)
        };
        let [dynamic_section, relro] =
            [libc::PT_DYNAMIC, libc::PT_GNU_RELRO].map(|kind| segment(kind).unwrap_or_default());
        all.push(Object { path, addresses: start..end, bias, dynamic_section, relro });
        0
    }
    let mut all = Vec::new();
    // SAFETY: the callback takes a vector of objects.
    unsafe { walk(visit, (&raw mut all).cast()) };
    all
}

/// How many files have ever been loaded. It costs about as much as taking a lock.
pub fn load_count() -> u64 {
    /// # Safety
    /// Only for `dl_iterate_phdr`, with a count as its data.
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        count: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `count` is the one below.
        unsafe { *count.cast() = (*info).dlpi_adds };
        1
    }
    let mut count = 0u64;
    // SAFETY: the callback takes a count.
    unsafe { walk(visit, (&raw mut count).cast()) };
    count
}

/// # Safety
/// `data` must be what `visit` expects.
unsafe fn walk(
    visit: unsafe extern "C" fn(*mut libc::dl_phdr_info, usize, *mut c_void) -> c_int,
    data: *mut c_void,
) {
    WALKS.fetch_add(1, SeqCst);
    // If a fork is in progress, withdraw the walk, let the fork finish, and try again.
    wait_until(|| {
        FORKS.load(SeqCst) == 0 || {
            WALKS.fetch_sub(1, SeqCst);
            wait_until(|| FORKS.load(SeqCst) == 0);
            WALKS.fetch_add(1, SeqCst);
            false
        }
    });
    // SAFETY: the caller's promise.
    unsafe { libc::dl_iterate_phdr(Some(visit), data) };
    WALKS.fetch_sub(1, SeqCst);
}

pub fn object_at(address: usize) -> Option<Object> {
    objects().into_iter().find(|object| object.addresses.contains(&address))
}

/// # Safety
/// `text` is null, or a C string that outlives the result.
unsafe fn bytes_at<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// A `dlopen` handle. It finds symbols in a file and its dependencies, and keeps them loaded.
pub struct Scope(Library);

impl Scope {
    pub fn load(file: &Path) -> Result<Self, String> {
        Self::open(file, libc::RTLD_LAZY)
    }

    /// As if the program had been linked to it.
    pub fn load_globally(file: &Path) -> Result<Self, String> {
        Self::open(file, libc::RTLD_LAZY | libc::RTLD_GLOBAL)
    }

    pub fn of(object: &Object) -> Option<Self> {
        Self::open(&object.path, libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()
    }

    fn open(file: &Path, flags: c_int) -> Result<Self, String> {
        let file = Some(file.as_os_str()).filter(|file| !file.is_empty());
        // SAFETY: loading runs the library's initialisers, as it would in the user's own program.
        let library = unsafe { Library::open(file, flags) };
        library.map(Self).map_err(|error| error.source().unwrap_or(&error).to_string())
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        // SAFETY: the symbol is taken only as an address.
        let found = unsafe { self.0.get::<*mut c_void>(name) };
        Some(found.ok()?.into_raw() as usize).filter(|address| *address != 0)
    }

    /// Never closes the handle, so that addresses found through it stay valid.
    pub fn keep_loaded(self) {
        std::mem::forget(self);
    }

    /// Tries each prefix and suffix that builds of OpenBLAS add to a name.
    fn find_decorated(&self, name: &str) -> Option<usize> {
        let names = ["", "scipy_"].map(|start| ["", "64_"].map(|end| [start, name, end].concat()));
        names.iter().flatten().find_map(|name| self.find(name))
    }

    /// # Safety
    /// The function must take no argument, and return a `T`.
    unsafe fn call<T>(&self, name: &str) -> Option<T> {
        let address = self.find_decorated(name)?;
        // SAFETY: the caller's promise.
        Some(unsafe { transmute::<usize, extern "C" fn() -> T>(address) }())
    }
}

/// The next global definition after this library.
pub fn next_definition(name: &str) -> Option<usize> {
    // SAFETY: dlsym takes RTLD_NEXT as a handle, and it is never closed.
    ManuallyDrop::new(Scope(unsafe { Library::from_raw(libc::RTLD_NEXT) })).find(name)
}

/// The library that does the work of `name` in `object`. Debian's libblas and liblapack only
/// forward to OpenBLAS, so the three share one calibration.
pub fn implementation(object: Object, name: &str) -> Object {
    let backend = || {
        let openblas = object_at(Scope::of(&object)?.find_decorated("openblas_get_config")?)?;
        openblas.defines(name).then_some(openblas)
    };
    backend().unwrap_or(object)
}

/// Identifies the BLAS or LAPACK in `object`, for matching it to a calibration.
pub fn describe(object: &Object) -> CpuLibrary {
    let file = object.path.canonicalize().unwrap_or_else(|_| object.path.clone());
    let scope = Scope::of(object);
    let text = |name: &str| {
        // SAFETY: both of OpenBLAS's functions take nothing, and return a static C string.
        let bytes = unsafe { bytes_at(scope.as_ref()?.call(name)?) };
        Some(String::from_utf8_lossy(bytes).trim().to_owned())
    };
    let counters = ["openblas_get_num_threads", "MKL_Get_Max_Threads", "flexiblas_get_num_threads"];
    // SAFETY: each takes nothing, and returns an int.
    let threads = counters.iter().find_map(|name| unsafe { scope.as_ref()?.call::<c_int>(name) });
    CpuLibrary {
        path: file.display().to_string(),
        build: build_of(&file).unwrap_or_else(|| "unknown".to_owned()),
        configuration: text("openblas_get_config"),
        kernels: text("openblas_get_corename"),
        threads: threads.and_then(|threads| threads.try_into().ok()),
    }
}
