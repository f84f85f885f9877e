//! From a file's list of containers to the evidence about it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use gpuwhy_evidence::{Arch, Binary, Modules, Place, Ptx, Version};
use gpuwhy_fatbin::{self as fatbin, FileKind, Input, Kind, Listing};
use gpuwhy_jit::arch_of as arch;

use super::Contents;
use super::member::Context;

/// Real libraries have a few dozen different sets of architectures.
const MAX_KINDS_OF_MODULE: usize = 4096;

/// A larger library with no sign of CUDA is not read whole, which would take longer than all the rest.
const MAX_SEARCHED_ON_CHANCE_BYTES: u64 = 64 << 20;

impl Context<'_> {
    pub(crate) fn code(
        self,
        input: &mut dyn Input,
        length: u64,
        kind: FileKind,
        name: &str,
    ) -> Contents {
        let keeper = self.scanner.spool.map(|spool| spool as _);
        let mut read = |everywhere| fatbin::list_keeping(input, length, everywhere, keeper);
        let mut listing = read(false);
        if let Ok(first) = &listing
            && !first.searched_everywhere
        {
            let is_candidate = self.is_named
                || !first.containers.is_empty()
                || length <= MAX_SEARCHED_ON_CHANCE_BYTES;
            if is_candidate && (self.scanner.worth_searching)(&describe(first, kind, name)) {
                listing = read(true);
            }
        }
        match listing {
            Err(error) => Contents::problem(name, error),
            Ok(listing) if kind == FileKind::ThinArchive => {
                self.thin_members(&listing.members, name)
            }
            Ok(listing) if listing.containers.is_empty() => Contents::default(),
            Ok(listing) => match describe(&listing, kind, name) {
                binary if binary.modules.len() > MAX_KINDS_OF_MODULE => Contents::problem(
                    name,
                    "its modules differ in more than the limit of 4,096 ways",
                ),
                binary => {
                    let kept_as = self.scanner.spool.map(|own| own.remember(&listing.containers));
                    Contents { binaries: vec![Binary { kept_as, ..binary }], ..Contents::default() }
                }
            },
        }
    }

    /// In a folder or an archive, the members are found as files of their own.
    fn thin_members(self, members: &[String], name: &str) -> Contents {
        let folder = Path::new(name).parent().filter(|_| self.is_named && self.depth == 0);
        let paths =
            folder.into_iter().flat_map(|folder| members.iter().map(|member| folder.join(member)));
        let each = paths.map(|path| match path.display().to_string() {
            shown if path.is_file() => self.scanner.file(&path, &shown, false),
            shown => Contents::problem(&shown, format!("{name} names it, but it is no file")),
        });
        each.fold(Contents::default(), Contents::joined)
    }
}

/// By kernel, the architectures for which any module has its machine code.
fn archs_by_kernel(listing: &Listing) -> HashMap<u64, BTreeSet<Arch>> {
    let mut archs: HashMap<u64, BTreeSet<Arch>> = HashMap::new();
    for container in &listing.containers {
        let cubins = container.entries.iter().filter(|entry| entry.kind == Kind::Cubin);
        let cubins: BTreeSet<Arch> = cubins.map(arch).collect();
        container
            .kernels
            .iter()
            .for_each(|kernel| archs.entry(*kernel).or_default().extend(&cubins));
    }
    archs
}

fn describe(listing: &Listing, kind: FileKind, name: &str) -> Binary {
    let mut binary = Binary {
        path: name.to_owned(),
        loadable: kind == FileKind::Loadable,
        searched_everywhere: listing.searched_everywhere,
        toolkit: listing.toolkit.map(|(major, minor)| Version::new(&[major, minor])),
        ..Binary::default()
    };
    let (mut alike, by_kernel) = (BTreeMap::new(), archs_by_kernel(listing));
    let has_objects = listing.containers.iter().any(|own| own.place == fatbin::Place::Relocatable);
    for container in &listing.containers {
        let (place, cubin_counts, ptx_counts) = match container.place {
            fatbin::Place::Loadable => (Place::Loadable, &mut binary.cubin, &mut binary.ptx),
            fatbin::Place::Relocatable => {
                (Place::Relocatable, &mut binary.other_cubin, &mut binary.other_ptx)
            }
            fatbin::Place::Elsewhere | fatbin::Place::Superseded => {
                (Place::Elsewhere, &mut binary.other_cubin, &mut binary.other_ptx)
            }
        };
        let of_kind = |kind| container.entries.iter().filter(move |entry| entry.kind == kind);
        of_kind(Kind::Cubin).for_each(|entry| *cubin_counts.entry(arch(entry)).or_default() += 1);
        of_kind(Kind::Ptx).for_each(|entry| *ptx_counts.entry(arch(entry)).or_default() += 1);
        // Linking objects that have nothing but PTX gives a container without entries.
        let is_bare_link = has_objects && place == Place::Loadable && container.entries.is_empty();
        if container.is_empty && !is_bare_link {
            continue;
        }
        let mut cubin: Vec<Arch> = of_kind(Kind::Cubin).map(arch).collect();
        cubin.sort();
        cubin.dedup();
        let ptx: BTreeMap<_, u64> =
            of_kind(Kind::Ptx).map(|entry| ((arch(entry), entry.version), entry.bytes)).collect();
        let opaque = of_kind(Kind::Unknown).next().is_some()
            || cubin.is_empty() && ptx.is_empty() && !is_bare_link;
        let of_each = container.kernels.iter().map(|kernel| by_kernel[kernel].clone());
        let of_all = of_each.reduce(|all, one| &all & &one).unwrap_or_default();
        let same_kernels_for: Vec<Arch> =
            of_all.into_iter().filter(|arch| !cubin.contains(arch)).collect();
        let ptx_kinds: Vec<_> = ptx.keys().copied().collect();
        let key = (place, cubin.clone(), ptx_kinds, opaque, same_kernels_for.clone());
        let modules = alike.entry(key).or_insert_with(|| {
            let empty = |&(arch, (major, minor)): &(Arch, (u16, u16))| Ptx {
                arch,
                version: Version::new(&[major.into(), minor.into()]),
                bytes: 0,
            };
            Modules {
                place,
                count: 0,
                cubin,
                ptx: ptx.keys().map(empty).collect(),
                opaque,
                same_kernels_for,
            }
        });
        modules.count += 1;
        modules
            .ptx
            .iter_mut()
            .zip(ptx.values())
            .for_each(|(total, bytes)| total.bytes = total.bytes.saturating_add(*bytes));
        if alike.len() > MAX_KINDS_OF_MODULE {
            break;
        }
    }
    binary.modules = alike.into_values().collect();
    binary
}
