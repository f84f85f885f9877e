//! Summarises the fat binary listing of one file as a [`Binary`] in the evidence.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::Path;

use gpuwhy_evidence::{Arch, Binary, CodeSection, Modules, Ptx, Version};
use gpuwhy_fatbin::CodeSection as Section;
use gpuwhy_fatbin::{self as fatbin, Container, Entry, FileKind, Input, Kind, Listing};
use gpuwhy_jit::arch_of;

use crate::{Contents, Context};

/// Real libraries have a few dozen different sets of architectures.
const MAX_MODULE_GROUPS: usize = 4096;
/// A larger file without CUDA sections is not searched, as that would dominate a folder's scan.
const MAX_SEARCH_BYTES: u64 = 64 << 20;

impl Context<'_> {
    pub(crate) fn scan_binary(
        self,
        input: &mut dyn Input,
        length: u64,
        kind: FileKind,
        name: &str,
    ) -> io::Result<Contents> {
        let sink = self.scanner.spool.map(|spool| spool as _);
        let mut list = |everywhere| fatbin::list(input, length, everywhere, sink);
        let mut listing = list(false).map_err(io::Error::other)?;
        if !listing.searched_everywhere
            && (self.is_named || !listing.containers.is_empty() || length <= MAX_SEARCH_BYTES)
            && (self.scanner.worth_searching)(&summarise(&listing, kind, name))
        {
            log::debug!("searching all of {name} for GPU code");
            listing = list(true).map_err(io::Error::other)?;
        }
        if listing.containers.is_empty() {
            return Ok(self.scan_thin_members(&listing.thin_members, name));
        }
        let mut binary = summarise(&listing, kind, name);
        if binary.modules.len() > MAX_MODULE_GROUPS {
            return Err(io::Error::other("it is past the limit of 4,096 sets of architectures"));
        }
        binary.spool_id = self.scanner.spool.map(|spool| spool.add_listing(&listing.containers));
        Ok(Contents { binaries: vec![binary], ..Contents::default() })
    }

    /// Only for a named archive: in a folder or another archive, its members are found anyway.
    fn scan_thin_members(self, members: &[String], name: &str) -> Contents {
        let scan = |member| {
            let path = Path::new(name).with_file_name(member);
            match path.display().to_string() {
                shown if path.is_file() => self.scanner.file(&path, &shown, false),
                shown => Contents::error(&shown, format!("{name} lists it, but it is not a file")),
            }
        };
        members.iter().filter(|_| self.is_named && self.depth == 0).map(scan).sum()
    }
}

fn entries_of(container: &Container, kind: Kind) -> impl Iterator<Item = &Entry> {
    container.entries.iter().filter(move |entry| entry.kind == kind)
}

fn cubin_archs(container: &Container) -> BTreeSet<Arch> {
    entries_of(container, Kind::Cubin).map(arch_of).collect()
}

/// For each kernel's hash, the architectures for which any container has its machine code.
fn archs_by_kernel(listing: &Listing) -> HashMap<u64, BTreeSet<Arch>> {
    let mut archs: HashMap<u64, BTreeSet<Arch>> = HashMap::new();
    for container in &listing.containers {
        let cubins = cubin_archs(container);
        for kernel in &container.kernels {
            archs.entry(*kernel).or_default().extend(&cubins);
        }
    }
    archs
}

/// Counts the entries, and groups the containers (modules) that have code for the same targets.
fn summarise(listing: &Listing, kind: FileKind, name: &str) -> Binary {
    let mut binary = Binary {
        path: name.to_owned(),
        loadable: kind == FileKind::Loadable,
        searched_everywhere: listing.searched_everywhere,
        toolkit: listing.toolkit.map(|(major, minor)| Version::new(&[major, minor])),
        ..Binary::default()
    };
    let (mut groups, archs_by_kernel) = (BTreeMap::new(), archs_by_kernel(listing));
    let is_object = |container: &Container| container.place == Section::Relocatable;
    let has_objects = listing.containers.iter().any(is_object);
    for container in &listing.containers {
        let place = match container.place {
            Section::Loadable => CodeSection::Loadable,
            Section::Relocatable => CodeSection::Relocatable,
            Section::Elsewhere | Section::Superseded => CodeSection::Elsewhere,
        };
        for entry in container.entries.iter().filter(|entry| entry.is_code()) {
            let counts = match (place, entry.kind) {
                (CodeSection::Loadable, Kind::Cubin) => &mut binary.cubin,
                (CodeSection::Loadable, _) => &mut binary.ptx,
                (_, Kind::Cubin) => &mut binary.other_cubin,
                _ => &mut binary.other_ptx,
            };
            *counts.entry(arch_of(entry)).or_default() += 1;
        }
        // Linking objects that have only PTX gives a container without entries.
        let is_empty_link =
            has_objects && place == CodeSection::Loadable && container.entries.is_empty();
        if container.is_empty && !is_empty_link {
            continue;
        }
        let cubins = cubin_archs(container);
        let ptx_bytes: BTreeMap<_, u64> = entries_of(container, Kind::Ptx)
            .map(|entry| ((arch_of(entry), entry.version), entry.bytes))
            .collect();
        let opaque = entries_of(container, Kind::Unknown).next().is_some()
            || cubins.is_empty() && ptx_bytes.is_empty() && !is_empty_link;
        let kernel_archs = container.kernels.iter().map(|kernel| archs_by_kernel[kernel].clone());
        let common_archs = kernel_archs.reduce(|all, next| &all & &next).unwrap_or_default();
        let same_kernels_for = Vec::from_iter(&common_archs - &cubins);
        let cubin = Vec::from_iter(cubins);
        let ptx_targets = Vec::from_iter(ptx_bytes.keys().copied());
        let key = (place, cubin.clone(), ptx_targets, opaque, same_kernels_for.clone());
        let group = groups.entry(key).or_insert_with(|| {
            let ptx = ptx_bytes.keys().map(|&(arch, (major, minor))| Ptx {
                arch,
                version: Version::new(&[major.into(), minor.into()]),
                bytes: 0,
            });
            Modules { place, count: 0, cubin, ptx: ptx.collect(), opaque, same_kernels_for }
        });
        group.count += 1;
        for (total, bytes) in group.ptx.iter_mut().zip(ptx_bytes.values()) {
            total.bytes = total.bytes.saturating_add(*bytes);
        }
        if groups.len() > MAX_MODULE_GROUPS {
            break;
        }
    }
    Binary { modules: groups.into_values().collect(), ..binary }
}
