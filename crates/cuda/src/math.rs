//! cuBLAS, cuDNN, cuRAND and cuSOLVER. The functions used here take only integers and addresses.

use std::path::Path;

use crate::{Library, Result, call, output};

/// The functions that make a handle.
#[derive(Clone, Copy, strum::IntoStaticStr)]
pub enum Create {
    #[strum(serialize = "cublasCreate_v2")]
    Cublas,
    #[strum(serialize = "cudnnCreate")]
    Cudnn,
    #[strum(serialize = "cusolverDnCreate")]
    Cusolver,
    #[strum(serialize = "cusolverDnCreateParams")]
    CusolverParameters,
}

pub struct MathLibrary(Library);

impl MathLibrary {
    pub fn load(file: &Path) -> Result<Self> {
        Library::open(file).map(Self)
    }

    pub fn create(&self, what: Create) -> Result<usize> {
        // SAFETY: the only argument of each of those functions is a handle to write.
        output(|handle| unsafe { self.call(what.into(), &[handle as usize]) })
    }

    /// cuRAND touches the GPU only when a generator is seeded.
    pub fn seed_generator(&self) -> Result<()> {
        const DEFAULT_KIND: usize = 100;
        let mut generator = 0;
        // SAFETY: the first writes one handle, and the second is given it.
        unsafe {
            self.call("curandCreateGenerator", &[&raw mut generator as usize, DEFAULT_KIND])?;
            self.call("curandGenerateSeeds", &[generator])
        }
    }

    /// # Safety
    /// `arguments` must be valid for the function. It may take up to 24.
    pub unsafe fn call(&self, function: &str, arguments: &[usize]) -> Result<()> {
        let word = |at: usize| arguments.get(at).copied().unwrap_or(0);
        macro_rules! call_with {
            ($($at:literal)*) => { call!(self.0, &[function] $(, word($at) => usize)*) };
        }
        // SAFETY: the caller guarantees the arguments. On x86-64 and aarch64 each takes one word,
        // and a function ignores surplus ones.
        unsafe { call_with!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23) }
    }
}
