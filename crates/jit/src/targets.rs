//! Decides which of a file's modules the driver would have to compile for a GPU.

use gpuwhy_evidence::{Arch, Binary, Coverage, Suffix};
use gpuwhy_fatbin::{CodeSection, Container, Entry, Kind};

/// The GPUs to compile for. The rules come from `gpuwhy-diagnose`, which this crate may not import.
#[derive(Clone)]
pub struct Targets {
    pub gpus: Vec<Arch>,
    /// Whether a cubin for the first architecture runs on the second.
    pub machine_code_runs: fn(Arch, Arch) -> bool,
    /// Whether PTX for the first architecture compiles for the second.
    pub ptx_compiles: fn(Arch, Arch) -> bool,
    /// Whether a file with this name and coverage has much PTX that only other GPUs would use.
    pub leaves_ptx_unused: fn(&str, &Coverage) -> bool,
}

/// A container, and the PTX entry that the driver would pick from it.
pub(crate) type Module<'a> = (&'a Container, Entry);

pub(crate) const PTX_UNUSED: &str = "it is native, and its PTX seems to be for other GPUs; name the file itself to compile that too";

pub fn arch_of(entry: &Entry) -> Arch {
    let suffix = match entry.suffix {
        Some('a') => Suffix::Specific,
        Some(_) => Suffix::Family,
        None => Suffix::Plain,
    };
    Arch { number: entry.arch, suffix }
}

impl Targets {
    pub(crate) fn is_native(&self, entries: &[Entry], gpu: Arch) -> bool {
        let runs = |entry: &Entry| (self.machine_code_runs)(arch_of(entry), gpu);
        entries.iter().any(|entry| entry.kind == Kind::Cubin && runs(entry))
    }

    /// The newest architecture that fits, preferring an `a` target and then an `f` target.
    fn best_ptx(&self, entries: &[Entry], gpu: Arch) -> Option<Entry> {
        let ptx = entries.iter().filter(|entry| entry.kind == Kind::Ptx);
        let rank = |entry: &&Entry| (entry.arch, entry.suffix == Some('a'), entry.suffix.is_some());
        ptx.filter(|entry| (self.ptx_compiles)(arch_of(entry), gpu)).max_by_key(rank).copied()
    }

    pub(crate) fn count_native(&self, containers: &[Container], gpu: Arch) -> usize {
        let with_kernels = containers.iter().filter(|container| !container.is_empty);
        with_kernels.filter(|container| self.is_native(&container.entries, gpu)).count()
    }

    /// Includes modules without kernels, since the driver compiles those too.
    pub(crate) fn jit_modules<'a>(&self, all: &'a [Container], gpu: Arch) -> Vec<Module<'a>> {
        let non_native = |place: CodeSection| {
            let in_place = all.iter().filter(move |container| container.place == place);
            in_place.filter(|container| !self.is_native(&container.entries, gpu))
        };
        let with_ptx =
            |container: &'a Container| Some((container, self.best_ptx(&container.entries, gpu)?));
        let mut modules: Vec<Module> =
            non_native(CodeSection::Loadable).filter_map(with_ptx).collect();
        // The driver links the relocatable code again only if the linked code is unusable.
        if non_native(CodeSection::Loadable).count() > modules.len() {
            modules.extend(non_native(CodeSection::Relocatable).filter_map(with_ptx));
        }
        // With no usable kernels in its CUDA sections, the program must be loading the other code.
        if modules.iter().all(|(module, _)| module.is_empty) && self.count_native(all, gpu) == 0 {
            modules.extend(non_native(CodeSection::Elsewhere).filter_map(with_ptx));
        }
        modules
    }

    /// Whether compiling `modules` would take minutes for code that this GPU never runs.
    pub(crate) fn is_ptx_unused(
        &self,
        path: &str,
        all: &[Container],
        modules: &[Module],
        gpu: Arch,
    ) -> bool {
        let coverage = Coverage {
            native_modules: self.count_native(all, gpu) as u64,
            jit_modules: modules.iter().filter(|(container, _)| !container.is_empty).count() as u64,
            ptx_bytes: modules.iter().map(|(_, ptx)| ptx.bytes).sum(),
            ..Coverage::default()
        };
        (self.leaves_ptx_unused)(Binary::file_name_of(path), &coverage)
    }
}
