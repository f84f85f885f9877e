//! Finds the GPU code in files, folders, archives, images and processes. Nothing is unpacked to disk.

mod archives;
mod binary;
mod contents;
mod dependencies;
pub mod folder;
mod image;
mod limits;
mod member;
pub(crate) mod process;
mod zip_stream;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use gpuwhy_evidence::{Binary, Evidence, Skipped, path_text};
use gpuwhy_jit::Spool;
use gpuwhy_jit::bake::BACKUP_ENDING;
use rayon::prelude::*;

use contents::Contents;
use gpuwhy_sys::ulimit::in_parallel;
use limits::Budget;
use member::{Context, Slice};

pub enum Input {
    Path(PathBuf),
    StandardInput,
    Process(u32),
}

#[derive(Default)]
pub struct Progress {
    pub files: AtomicU64,
    pub bytes: AtomicU64,
}

pub struct Scanner<'a> {
    /// Whether code outside the usual sections could change this file's verdict.
    pub worth_searching: &'a (dyn Fn(&Binary) -> bool + Sync),
    pub progress: &'a Progress,
    /// Keeps PTX, for a command that goes on to compile it.
    pub spool: Option<&'a Spool>,
}

#[derive(Default)]
pub struct Scan {
    pub evidence: Evidence,
    /// A sentence for each input that could not be read to its end.
    pub failed_inputs: Vec<String>,
    /// Whether a file inside an input could not be read.
    pub is_partial: bool,
}

impl Scanner<'_> {
    pub fn scan(&self, inputs: &[Input]) -> Scan {
        let mut scan = Scan::default();
        let mut seen = HashSet::new();
        let read = || inputs.par_iter().map(|input| self.input(input)).collect::<Vec<_>>();
        for (name, mut contents) in in_parallel(usize::MAX, read) {
            for problem in std::mem::take(&mut contents.problems) {
                if problem.path == name && problem.may_hide_code {
                    scan.failed_inputs.push(format!("cannot read {name}: {}", problem.reason));
                }
                scan.is_partial |= problem.may_hide_code;
                scan.evidence.skipped.push(Skipped::new(problem.path, problem.reason));
            }
            for mut binary in
                contents.binaries.into_iter().filter(|binary| seen.insert(binary.path.clone()))
            {
                binary.found_in =
                    binary.found_in.or_else(|| (binary.path != name).then(|| name.clone()));
                scan.evidence.binaries.push(binary);
            }
            scan.evidence.images.extend(contents.images);
        }
        scan.evidence.binaries.sort_by(|a, b| a.path.cmp(&b.path));
        image::adopt_variables(&mut scan.evidence);
        scan
    }

    fn input(&self, input: &Input) -> (String, Contents) {
        let name = match input {
            Input::Path(path) => path_text::of(path),
            Input::StandardInput => "standard input".to_owned(),
            Input::Process(pid) => format!("process {pid}"),
        };
        let contents = match input {
            Input::Path(path) => self.path(path, &name),
            Input::StandardInput => Ok(self.stream(io::stdin(), &name)),
            Input::Process(pid) => process::mapped_files(*pid).map(|files| self.files(&files)),
        };
        let contents = contents.unwrap_or_else(|error| Contents::problem(&name, error));
        (name, contents)
    }

    fn path(&self, path: &Path, name: &str) -> io::Result<Contents> {
        let metadata = path.metadata()?;
        if name.ends_with(BACKUP_ENDING) {
            return Ok(Contents::harmless(
                name,
                "it is the backup of a baked file, and never loaded",
            ));
        }
        if metadata.is_dir() {
            return self.folder(path, name);
        }
        if !metadata.is_file() {
            // A pipe, as from `<(docker save image)`. Opening one that has no writer would never return.
            return Ok(self.stream(limits::open_pipe(path)?, name));
        }
        let mut contents = self.file(path, name, true);
        let (libraries, missing) = dependencies::of(path, contents.binaries.is_empty());
        contents.absorb(self.files(&libraries));
        for library in missing {
            let reason = format!("{name} needs it, and the loader does not find it");
            contents.absorb(Contents::problem(&library, reason));
        }
        Ok(contents)
    }

    fn folder(&self, path: &Path, name: &str) -> io::Result<Contents> {
        path.read_dir()?;
        let (files, mut contents) = folder::walk(path, &|_| true);
        if image::is_unpacked(path) {
            let member = |file: &folder::Entry| {
                let inner =
                    file.path.strip_prefix(path).unwrap_or(&file.path).display().to_string();
                let found = self.with_file(&file.path, &file.name, |context, slice| {
                    context.image_member(slice, &inner, &file.name)
                });
                (inner, found)
            };
            return Ok(image::assemble(name, files.par_iter().map(member).collect()));
        }
        for layout in files
            .iter()
            .filter(|file| file.path.ends_with("oci-layout"))
            .filter_map(|file| file.path.parent())
        {
            contents.absorb(Contents::problem(
                &layout.display().to_string(),
                "it is a container image; name it as an input of its own",
            ));
        }
        contents.absorb(self.files(&files));
        Ok(contents)
    }

    /// On all cores, the largest first, so that no core is left with it at the end.
    pub fn files(&self, files: &[folder::Entry]) -> Contents {
        let mut files: Vec<&folder::Entry> = files.iter().collect();
        files.sort_by_key(|file| std::cmp::Reverse(file.bytes));
        let read =
            |file: &&folder::Entry| self.file(&file.path, &file.name, false).without_listing();
        in_parallel(files.len(), || {
            files.iter().par_bridge().map(read).reduce(Contents::default, Contents::joined).sorted()
        })
    }

    pub fn file(&self, path: &Path, name: &str, is_named: bool) -> Contents {
        self.with_file(path, name, |context, slice| {
            Context { is_named, ..context }.slice(slice, name)
        })
    }

    fn with_file(
        &self,
        path: &Path,
        name: &str,
        read: impl FnOnce(Context, Slice) -> Contents,
    ) -> Contents {
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        match opened {
            Ok((length, file)) => {
                read(Context::new(self, &Budget::new(length)), Slice::new(&file, 0..length))
            }
            Err(error) => Contents::problem(name, error),
        }
    }

    fn stream(&self, reader: impl Read, name: &str) -> Contents {
        let budget = Budget::new(0);
        Context { is_named: true, ..Context::new(self, &budget) }.stream(
            &mut budget.earning(reader),
            u64::MAX,
            name,
        )
    }

    fn count(&self, counter: fn(&Progress) -> &AtomicU64, more: u64) {
        counter(self.progress).fetch_add(more, Ordering::Relaxed);
    }
}
