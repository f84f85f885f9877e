//! The CUDA driver API: devices, contexts, and the loading of GPU code.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::null_mut;

use crate::{Handle, Library, Result, call, output, output_text};

/// Numbered as in cuda.h.
#[derive(Clone, Copy)]
pub enum Attribute {
    ClockKilohertz = 13,
    Multiprocessors = 16,
    Integrated = 18,
    ComputeMode = 20,
    PciBus = 33,
    PciDevice = 34,
    MemoryClockKilohertz = 36,
    MemoryBusBits = 37,
    PciDomain = 50,
    Major = 75,
    Minor = 76,
    SingleToDoubleRatio = 87,
}

/// libcuda.
pub struct Driver(pub(crate) Library);

impl Driver {
    pub fn load() -> Result<Self> {
        Library::open("libcuda.so.1").map(Self)
    }

    pub fn init(&self) -> Result<()> {
        // SAFETY: the signature is cuda.h's, and 0 is the only valid flag.
        unsafe { call!(self.0, &["cuInit"], 0 => c_uint) }
    }

    /// The newest CUDA that this libcuda supports, as 1000 times the major plus 10 times the minor.
    pub fn cuda_version(&self) -> Result<u32> {
        self.integer("cuDriverGetVersion")
    }

    pub fn device_count(&self) -> Result<u32> {
        self.integer("cuDeviceGetCount")
    }

    /// The compute capability as one number: 90 for sm_90.
    pub fn architecture(&self, device: u32) -> Result<u32> {
        let attribute = |which| self.attribute(device, which);
        Ok(10 * attribute(Attribute::Major)? + attribute(Attribute::Minor)?)
    }

    pub fn attribute(&self, device: u32, which: Attribute) -> Result<u32> {
        // SAFETY: it writes one int. A device's handle is its number.
        let value = output(|value| unsafe {
            call!(self.0, &["cuDeviceGetAttribute"], value => *mut c_int, which as c_int => c_int, device => c_uint)
        });
        value.map(c_int::unsigned_abs)
    }

    pub fn device_name(&self, device: u32) -> Result<String> {
        // SAFETY: it writes at most `length` bytes.
        output_text(|name, length| unsafe {
            call!(self.0, &["cuDeviceGetName"], name => *mut u8, length => c_uint, device => c_uint)
        })
    }

    /// For a MIG instance, this is the instance's UUID and not its GPU's.
    pub fn device_uuid(&self, device: u32) -> Result<[u8; 16]> {
        // SAFETY: it writes 16 bytes.
        output(|uuid| unsafe {
            call!(self.0, &["cuDeviceGetUuid_v2"], uuid => *mut [u8; 16], device => c_uint)
        })
    }

    pub fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        // SAFETY: it writes one int.
        let flag = output(|flag| unsafe {
            call!(self.0, &["cuDeviceCanAccessPeer"], flag => *mut c_int, device => c_uint, peer => c_uint)
        });
        Ok(flag? != 0)
    }

    /// The name that cuda.h gives a status code.
    pub fn status_name(&self, status: u32) -> Option<String> {
        let mut name = std::ptr::null();
        // SAFETY: it writes the address of a constant string, in a library that is never unloaded.
        unsafe {
            call!(self.0, &["cuGetErrorName"], status => c_uint, &mut name => *mut *const c_char)
                .ok()?;
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }

    /// Makes a device's primary context current on this thread. It is never released.
    pub fn enter(&self, device: u32) -> Result<Context<'_>> {
        let mut context = null_mut();
        // SAFETY: the first writes one handle, and the second is given it.
        unsafe {
            call!(self.0, &["cuDevicePrimaryCtxRetain"], &mut context => *mut Handle, device => c_uint)?;
            call!(self.0, &["cuCtxSetCurrent"], context => Handle)?;
        }
        Ok(Context(&self.0))
    }

    fn integer(&self, function: &str) -> Result<u32> {
        // SAFETY: both callers name a function whose one argument is an int to write to.
        output(|value| unsafe { call!(self.0, &[function], value => *mut c_int) })
            .map(c_int::unsigned_abs)
    }
}

/// Makes calls in whichever CUDA context is current on this thread.
pub struct Context<'a>(pub(crate) &'a Library);

impl Context<'_> {
    pub fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        unsafe {
            call!(self.0, &["cuMemGetInfo_v2"], &mut free => *mut usize, &mut total => *mut usize)
        }?;
        Ok(free as u64)
    }

    /// Loads a fat binary or PTX as a program does, and unloads it. None of it runs.
    /// The driver trusts the sizes inside the code, so call this only in a process that may crash.
    pub fn load(&self, code: &[u8]) -> Result<()> {
        let (image, mut module) = (aligned_and_terminated(code), null_mut());
        // SAFETY: the image is aligned, ends in a zero and outlives the module.
        unsafe {
            call!(self.0, &["cuModuleLoadData"], &mut module => *mut Handle, image.as_ptr() => *const u64)?;
            call!(self.0, &["cuModuleUnload"], module => Handle)
        }
    }

    /// Compiles a relocatable fat binary, as the first step of a link that is then abandoned.
    pub fn add_to_link(&self, code: &[u8]) -> Result<()> {
        const FAT_BINARY: c_uint = 2;
        let (image, mut link) = (aligned_and_terminated(code), null_mut());
        // SAFETY: there are no options, the image has the size given, and the handle is the driver's.
        unsafe {
            call!(self.0, &["cuLinkCreate_v2"], 0 => c_uint, null_mut() => Handle, null_mut() => Handle, &mut link => *mut Handle)?;
            let added = call!(
                self.0, &["cuLinkAddData_v2"], link => Handle, FAT_BINARY => c_uint,
                image.as_ptr() => *const u64, code.len() => usize, c"module".as_ptr() => *const c_char,
                0 => c_uint, null_mut() => Handle, null_mut() => Handle
            );
            added.and(call!(self.0, &["cuLinkDestroy"], link => Handle))
        }
    }
}

fn aligned_and_terminated(code: &[u8]) -> Vec<u64> {
    let (words, rest) = code.as_chunks();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    words.iter().chain([&last]).map(|word| u64::from_ne_bytes(*word)).collect()
}
