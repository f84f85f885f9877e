//! Finds the routine that the caller would have reached without this library.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use gpuwhy_blas_core::calibration::CpuLibrary;
use gpuwhy_blas_core::loader::{self, Object, Scope};
use gpuwhy_blas_core::record::Event;
use gpuwhy_blas_core::{Convention, LIBRARY_FILE, Symbol};
use once_cell::race::OnceBox;

use crate::arguments::Layout;
use crate::entry::SYMBOLS;
use crate::log::{fatal, problem};
use crate::model::Model;
use crate::settings::{Mode, Settings};
use crate::unoptimised;

/// The fallback for a program with no BLAS: it found this one by `dlsym`, or was linked to NVBLAS.
const SYSTEM_LIBRARIES: [&str; 3] = ["libblas.so.3", "liblapack.so.3", "libopenblas.so.0"];

/// A linked list for each symbol, since one process can hold several libraries that define it. It
/// is lock-free, because a fork could leave a lock held.
static BINDINGS: [AtomicPtr<Binding>; SYMBOLS] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; SYMBOLS];

/// Where a symbol leads for the callers in one address range.
pub(crate) struct Binding {
    callers: Range<usize>,
    next: *const Binding,
    /// The address of the CPU's routine.
    pub(crate) target: usize,
    pub(crate) symbol: Symbol,
    pub(crate) routine_index: usize,
    /// `None` for a function that only shares a routine's name.
    pub(crate) layout: Option<Layout>,
    /// Nothing counts, traces or offloads small calls, so they can be forwarded at once.
    pub(crate) ignores_small_calls: bool,
    /// As in NVBLAS, the matrices may be on a GPU. Those of a small call are looked at only in a
    /// program that is expected to do that, since it takes longer than forwarding the call.
    pub(crate) accepts_device_memory: bool,
    pub(crate) expects_device_memory: bool,
    /// A small call has run without calling back into this library.
    pub(crate) has_run_small: AtomicBool,
    /// The target has called back into this library. Such nested calls must not be counted.
    pub(crate) makes_nested_calls: AtomicBool,
    pub(crate) settings: &'static Settings,
    model: OnceBox<Model>,
}

impl Binding {
    #[inline]
    pub(crate) fn of(symbol: usize, caller: usize) -> &'static Self {
        let mut next = BINDINGS[symbol].load(Acquire).cast_const();
        // SAFETY: a binding is complete before it is listed, and is never freed.
        while let Some(binding) = unsafe { next.as_ref() } {
            if binding.callers.contains(&caller) {
                return binding;
            }
            next = binding.next;
        }
        Self::add(symbol, caller)
    }

    #[cold]
    fn add(index: usize, caller: usize) -> &'static Self {
        let symbol = Symbol::all().nth(index).expect("the exports are made from that list");
        let settings = Settings::get();
        let Some((target, callers)) = resolve(symbol, caller, settings) else {
            fatal(&format!("no loaded library defines {}; install a BLAS", symbol.name()))
        };
        let object = loader::object_at(target);
        let plain = Symbol { convention: Convention::PLAIN, ..symbol }.name();
        let defines = |name: &str| object.as_ref().is_some_and(|object| object.defines(name));
        let is_in_r = symbol.routine.description().is_in_r;
        let is_routine = match symbol.convention {
            _ if is_in_r => defines("R_NilValue"),
            // A name such as `dgemm` is the BLAS routine only if its library also has `dgemm_`.
            Convention::BARE => defines(&plain),
            _ => true,
        };
        object.as_ref().and_then(Scope::of).into_iter().for_each(Scope::keep_loaded);
        if is_routine && !is_in_r {
            crate::record_event(|| Event::Library(library_of(symbol, target)));
        }
        let is_watched = crate::record().is_some() || settings.traces;
        let binding = Box::into_raw(Box::new(Self {
            callers,
            next: std::ptr::null(),
            target,
            symbol,
            routine_index: symbol.routine.index(),
            layout: is_routine.then(|| Layout::of(symbol)),
            ignores_small_calls: !is_watched && settings.mode != Mode::Always,
            accepts_device_memory: symbol.is_in_nvblas(),
            expects_device_memory: settings.has_nvblas_file || crate::program_uses_cuda(),
            has_run_small: AtomicBool::new(false),
            makes_nested_calls: AtomicBool::new(false),
            settings,
            model: OnceBox::new(),
        }));
        let _ = BINDINGS[index].fetch_update(AcqRel, Acquire, |first| {
            // SAFETY: no other thread has it yet.
            unsafe { (*binding).next = first };
            Some(binding)
        });
        // SAFETY: it is never freed.
        unsafe { &*binding }
    }

    pub(crate) fn model(&self) -> &Model {
        let load = || {
            let library = library_of(self.symbol, self.target);
            // A library that can count its threads is an optimised one.
            let is_unknown = library.threads.is_none() && !self.settings.is_reproducible;
            let slow_flops = is_unknown.then(|| unoptimised::flops(self.target)).flatten();
            Model::load(self.symbol.routine, library, slow_flops)
        };
        self.model.get_or_init(|| Box::new(load()))
    }

    pub(crate) fn loaded_model(&self) -> Option<&Model> {
        self.model.get()
    }
}

fn library_of(symbol: Symbol, target: usize) -> CpuLibrary {
    let describe = |object| loader::describe(&loader::implementation(object, &symbol.name()));
    loader::object_at(target).map(describe).unwrap_or_default()
}

/// Returns the routine's address, and the range of callers for which it is the right one.
fn resolve(symbol: Symbol, caller: usize, settings: &Settings) -> Option<(usize, Range<usize>)> {
    const EVERYONE: Range<usize> = 0..usize::MAX;
    let name = symbol.name();
    // Skip NVBLAS and other copies of this library, which would offload what was meant for the CPU.
    let is_on_cpu = |address: &usize| {
        let file = loader::object_at(*address).map(|object| object.path).unwrap_or_default();
        let file = file.file_name().unwrap_or_default().to_string_lossy();
        !crate::this_library().addresses.contains(address)
            && file != LIBRARY_FILE
            && !file.starts_with("libnvblas.so")
    };
    let in_object = |object: &Object| Scope::of(object)?.find(&name).filter(is_on_cpu);
    let in_file = |file: &str| match Scope::load(Path::new(file)) {
        Ok(scope) => scope.find(&name).filter(is_on_cpu).inspect(|_| scope.keep_loaded()),
        Err(_) if SYSTEM_LIBRARIES.contains(&file) => None,
        Err(reason) => {
            problem(&format!("NVBLAS_CPU_BLAS_LIB is not used: {reason}"));
            None
        }
    };
    let configured = settings.cpu_library.as_deref().filter(|_| symbol.is_in_nvblas());
    let global = loader::next_definition(&name).filter(is_on_cpu);
    let objects = loader::objects();
    let position = |address| objects.iter().position(|file| file.addresses.contains(&address));
    let global_among_first = |files| global.filter(|found| position(*found) < Some(files));
    let global_at_start = || global_among_first(crate::LIBRARIES_AT_START.load(Relaxed));
    if let Some(target) = configured.and_then(in_file).or_else(global_at_start) {
        return Some((target, EVERYONE));
    }
    // Python and R load extensions with RTLD_LOCAL and RTLD_NOW. So an extension uses a global
    // definition only if that was loaded before it, and otherwise one of its own dependencies.
    let object = position(caller).map(|at| &objects[at]);
    let target = (position(caller).and_then(global_among_first))
        .or_else(|| object.and_then(in_object))
        .or(global)
        .or_else(|| objects.iter().find_map(in_object))
        .or_else(|| SYSTEM_LIBRARIES.into_iter().find_map(in_file))?;
    Some((target, object.map_or(caller..caller + 1, |object| object.addresses.clone())))
}
