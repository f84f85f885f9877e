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
    /// `arguments` must be valid for the function. It may take up to 15.
    pub unsafe fn call(&self, function: &str, arguments: &[usize]) -> Result<()> {
        let w: [usize; 15] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
        // SAFETY: the caller guarantees the arguments. On x86-64 and aarch64 each takes one word,
        // and a function ignores surplus ones.
        unsafe {
            call!(
                self.0, &[function], w[0] => usize, w[1] => usize, w[2] => usize, w[3] => usize,
                w[4] => usize, w[5] => usize, w[6] => usize, w[7] => usize, w[8] => usize,
                w[9] => usize, w[10] => usize, w[11] => usize, w[12] => usize, w[13] => usize,
                w[14] => usize
            )
        }
    }
}
