//! Calls cuSOLVER's functions with their workspaces, and reads their `info`.

use super::argument::{Argument, Matrix, data_type};
use super::blas::narrow_words;
use super::{Gpu, Result, Stop, singular_unless};
use crate::Transpose;

fn typed_words(arguments: &[&dyn Argument]) -> Vec<usize> {
    arguments.iter().flat_map(|argument| argument.words(true)).collect()
}

impl Gpu<'_> {
    /// `name` starts with X for a function of the 64-bit interface, and otherwise lacks the type
    /// letter. `arguments` are those between the handles and the workspaces.
    pub(crate) fn solver(&self, name: &str, arguments: &[&dyn Argument]) -> Result<()> {
        if name.starts_with('X') {
            return self.wide(name, &typed_words(arguments), &[], &[]);
        }
        let function = format!("cusolverDn{}{name}", self.scalar.letter().to_ascii_uppercase());
        let (words, mut length) = (narrow_words(arguments)?, 0u32);
        let query = [&words[..], &[&raw mut length as usize]].concat();
        self.backend.call(&format!("{function}_bufferSize"), &query)?;
        self.run(&function, length as usize * self.scalar.bytes(), |work, info| {
            [&words[..], &[work, length as usize, info]].concat()
        })
    }

    /// Returns how much it perturbed the matrix.
    pub(crate) fn gesvdp(&self, arguments: &[&dyn Argument]) -> Result<f64> {
        let mut perturbation = 0.0;
        self.wide("Xgesvdp", &typed_words(arguments), &[], &[&raw mut perturbation as usize])?;
        Ok(perturbation)
    }

    /// Validates the pivots, because LAPACK's callers use them as indices without checking.
    pub(crate) fn getrf(&self, a: Matrix) -> Result<Vec<i64>> {
        let bytes = 8 * a.rows.min(a.columns);
        let address = self.backend.allocate(bytes)?;
        self.wide("Xgetrf", &typed_words(&[&a.rows, &a.columns, &a]), &[address], &[])?;
        let bytes = self.backend.download(address, bytes)?;
        let pivots: Vec<i64> =
            bytes.as_chunks().0.iter().map(|row| i64::from_ne_bytes(*row)).collect();
        match pivots.iter().all(|row| (1..=a.rows as i64).contains(row)) {
            true => Ok(pivots),
            false => Err(Stop::Failed("cuSOLVER chose a pivot outside the matrix".to_owned())),
        }
    }

    pub(crate) fn getrs(&self, op: Transpose, a: Matrix, pivots: &[i64], b: Matrix) -> Result<()> {
        let bytes: Vec<u8> = pivots.iter().flat_map(|row| row.to_ne_bytes()).collect();
        let address = self.backend.allocate(bytes.len())?;
        self.backend.upload(&bytes, address)?;
        let words = typed_words(&[&op, &b.rows, &b.columns, &a, &address, &b]);
        self.run("cusolverDnXgetrs", 0, |_, info| [&words[..], &[info]].concat())
    }

    /// The workspace query lacks the words of `extra`, and those of `last`, which follow `info`.
    fn wide(&self, name: &str, words: &[usize], extra: &[usize], last: &[usize]) -> Result<()> {
        let (function, kind) = (format!("cusolverDn{name}"), data_type(self.scalar));
        let (mut on_device, mut on_host) = (0usize, 0usize);
        let sizes = [kind, &raw mut on_device as usize, &raw mut on_host as usize];
        self.backend.call(&format!("{function}_bufferSize"), &[words, &sizes].concat())?;
        let mut host = vec![0u128; on_host.div_ceil(16)];
        let host = host.as_mut_ptr() as usize;
        self.run(&function, on_device, |work, info| {
            [words, extra, &[kind, work, on_device, host, on_host, info], last].concat()
        })
    }

    /// `words` gets the addresses of the workspace and of `info`.
    fn run(
        &self,
        function: &str,
        work_bytes: usize,
        words: impl FnOnce(usize, usize) -> Vec<usize>,
    ) -> Result<()> {
        let success = 0i32.to_ne_bytes();
        let info = self.backend.allocate(success.len())?;
        self.backend.upload(&success, info)?;
        let work = self.backend.allocate(work_bytes)?;
        self.backend.call(function, &words(work, info))?;
        let has_succeeded = self.backend.download(info, success.len())? == success;
        self.backend.release(work);
        singular_unless(has_succeeded)
    }
}
