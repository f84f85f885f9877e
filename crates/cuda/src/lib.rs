//! Bindings to NVIDIA's libraries, which are loaded at run time. A missing library, a missing
//! function and a failed call are all returned as errors, since each one is evidence.
//!
//! Any of these calls can hang on a faulty machine, so make them in a child process.
#![allow(unsafe_code, reason = "this crate calls C libraries")]

mod driver;
mod gpm;
mod math;
mod nvml;
mod pointers;
mod streams;
mod test_context;
pub mod test_kernels;

use std::ffi::{CStr, c_uint, c_void};
use std::mem::ManuallyDrop;

pub use driver::{Attribute, Context, Driver};
pub use gpm::{GpmMetric, GpmSample};
pub use math::{Create, MathLibrary};
pub use nvml::{Device, Memory, Nvml, Reading, uuid_text};
pub use pointers::{Owner, Pointers};
pub use streams::{Allocation, Direction, Event, Rows, Stream};
pub use test_context::{Buffer, Precision, TestContext};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// With the dynamic loader's message.
    #[error("{0}")]
    NotLoaded(String),
    #[error("the library is too old")]
    NoSuchFunction,
    #[error("status {0}")]
    Status(u32),
}

/// `CUDA_ERROR_OUT_OF_MEMORY`, which the driver also returns when address space runs out.
pub const OUT_OF_MEMORY: u32 = 2;

pub type Result<T> = std::result::Result<T, Error>;

type Handle = *mut c_void;

/// Never unloaded: the driver leaves threads and exit handlers behind.
struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    fn open(name: impl AsRef<std::ffi::OsStr>) -> Result<Self> {
        // SAFETY: loading runs the library's initialisers, as it would in the user's own job.
        let library = unsafe { libloading::Library::new(name.as_ref()) }.map_err(|error| {
            Error::NotLoaded(std::error::Error::source(&error).unwrap_or(&error).to_string())
        })?;
        Ok(Self(ManuallyDrop::new(library)))
    }

    /// The first of `names` that exists; NVIDIA renames a function when its meaning changes.
    ///
    /// # Safety
    /// `F` must be the C signature of every one of them.
    unsafe fn function<F: Copy>(&self, names: &[&str]) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let found = names.iter().find_map(|name| unsafe { self.0.get::<F>(*name) }.ok());
        found.map(|symbol| *symbol).ok_or(Error::NoSuchFunction)
    }
}

fn check(status: c_uint) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Status(status)) }
}

/// Runs a call that returns its result through a pointer, and gives that result.
fn output<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Runs a call that writes a C string into a buffer of a given length, and gives that string.
fn output_text(call: impl FnOnce(*mut u8, c_uint) -> Result<()>) -> Result<String> {
    let mut buffer = [0; 256];
    call(buffer.as_mut_ptr(), buffer.len() as c_uint)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}

/// Looks up a function that returns a status code, and calls it. Each argument is `value => C type`.
macro_rules! call {
    ($library:expr, $names:expr $(, $value:expr => $type:ty)*) => {
        $library
            .function::<unsafe extern "C" fn($($type),*) -> std::ffi::c_uint>($names)
            .and_then(|function| $crate::check(function($($value),*)))
    };
}
pub(crate) use call;
