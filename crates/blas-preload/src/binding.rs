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
use crate::model::Model;
use crate::settings::{Mode, Settings};

/// For a program that has no BLAS of its own: it found ours by `dlsym`, or was linked to NVBLAS.
const SYSTEM_LIBRARIES: [&str; 3] = ["libblas.so.3", "liblapack.so.3", "libopenblas.so.0"];

/// A list for each symbol, since one process can hold several libraries that define it. There is
/// no lock that a fork could leave held.
static BINDINGS: [AtomicPtr<Binding>; SYMBOLS] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; SYMBOLS];

pub(crate) struct Binding {
    callers: Range<usize>,
    next: *const Binding,
    pub target: usize,
    pub symbol: Symbol,
    pub routine_index: usize,
    /// `None` for a function that only shares a routine's name.
    pub layout: Option<Layout>,
    /// Small calls can be passed on without a look.
    pub ignores_small_calls: bool,
    pub has_run_small: AtomicBool,
    /// The target has been seen to call this library, and such calls are not to be counted.
    pub calls_back: AtomicBool,
    pub settings: &'static Settings,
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
            let name = symbol.name();
            crate::log::complain(&format!("no loaded library defines {name}; install a BLAS"));
            // SAFETY: it takes a number. The loader ends a program for a missing symbol like this.
            unsafe { libc::_exit(127) }
        };
        let object = loader::object_at(target);
        let plain = Symbol { convention: Convention::PLAIN, ..symbol }.name();
        let is_routine = symbol.convention != Convention::BARE
            || object.as_ref().is_some_and(|object| object.defines(&plain));
        object.as_ref().and_then(Scope::of).into_iter().for_each(Scope::keep_loaded);
        if let Some(record) = crate::record().filter(|_| is_routine) {
            record.add(&Event::Library(library_of(symbol, target)));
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
            has_run_small: AtomicBool::new(false),
            calls_back: AtomicBool::new(false),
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
        let load = || Model::load(self.symbol.routine, library_of(self.symbol, self.target));
        self.model.get_or_init(|| Box::new(load()))
    }
}

fn library_of(symbol: Symbol, target: usize) -> CpuLibrary {
    let describe = |object| loader::describe(&loader::implementation(object, &symbol.name()));
    loader::object_at(target).map(describe).unwrap_or_default()
}

/// The routine, and the callers for which it is the right one.
fn resolve(symbol: Symbol, caller: usize, settings: &Settings) -> Option<(usize, Range<usize>)> {
    const EVERYONE: Range<usize> = 0..usize::MAX;
    let name = symbol.name();
    // Another copy of this library, or NVBLAS, would offload behind the model's back.
    let is_on_cpu = |address: &usize| {
        let file = loader::object_at(*address).map(|object| object.path).unwrap_or_default();
        let file = file.file_name().unwrap_or_default().to_string_lossy();
        !crate::own_file().addresses.contains(address)
            && file != LIBRARY_FILE
            && !file.starts_with("libnvblas.so")
    };
    let in_object = |object: &Object| Scope::of(object)?.find(&name).filter(is_on_cpu);
    let in_file = |file: &str| {
        let scope = Scope::load(Path::new(file)).inspect_err(|reason| {
            if !SYSTEM_LIBRARIES.contains(&file) {
                crate::log::problem(&format!("NVBLAS_CPU_BLAS_LIB is not used: {reason}"));
            }
        });
        let scope = scope.ok()?;
        scope.find(&name).filter(is_on_cpu).inspect(|_| scope.keep_loaded())
    };
    let is_of_nvblas = [Convention::PLAIN, Convention::BARE].contains(&symbol.convention)
        && !symbol.routine.family.is_lapack();
    let configured = settings.cpu_library.as_deref().filter(|_| is_of_nvblas);
    let global = loader::next_definition(&name).filter(is_on_cpu);
    let objects = loader::objects();
    let position = |address| objects.iter().position(|own| own.addresses.contains(&address));
    let was_there_before = |files| global.filter(|found| position(*found) < Some(files));
    let for_all = || was_there_before(crate::FILES_AT_START.load(Relaxed));
    if let Some(target) = configured.and_then(in_file).or_else(for_all) {
        return Some((target, EVERYONE));
    }
    // Python and R load extensions privately, so their BLAS is not among the global symbols, and
    // they bind them at once, so a global one that comes later does not count.
    let object = position(caller).map(|at| &objects[at]);
    let target = (position(caller).and_then(was_there_before))
        .or_else(|| object.and_then(in_object))
        .or(global)
        .or_else(|| objects.iter().find_map(in_object))
        .or_else(|| SYSTEM_LIBRARIES.into_iter().find_map(in_file))?;
    Some((target, object.map_or(caller..caller + 1, |object| object.addresses.clone())))
}
