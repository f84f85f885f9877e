//! Tells a program's pointers into a GPU's memory from ordinary ones.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use crate::{Context, Driver, Handle, Result, call};

type GetAttributes = unsafe extern "C" fn(c_uint, *const c_uint, *const *mut c_void, u64) -> c_uint;

/// Where memory on a GPU belongs.
#[derive(Clone, Copy)]
pub struct Owner {
    pub device: u32,
    /// Null for memory from a pool, which any context on the device may use.
    context: Handle,
}

pub struct Pointers {
    pub driver: Driver,
    /// Looked up once, since it is called for every matrix.
    get_attributes: GetAttributes,
}

impl Pointers {
    /// It does not start CUDA.
    pub fn load() -> Result<Self> {
        let driver = Driver::load()?;
        // SAFETY: the signature is cuda.h's.
        let get_attributes = unsafe { driver.0.function(&["cuPointerGetAttributes"]) }?;
        Ok(Self { driver, get_attributes })
    }

    /// `None` for all that the CPU can reach, which includes managed memory.
    pub fn owner(&self, address: usize) -> Option<Owner> {
        /// The context, the kind of memory, whether it is managed, and the device.
        const ATTRIBUTES: [c_uint; 4] = [1, 2, 8, 9];
        const ON_DEVICE: c_uint = 2;
        let (mut context, mut kind, mut is_managed, mut device) =
            (null_mut::<c_void>(), 0u32, 0u32, 0u32);
        let numbers = [&raw mut kind, &raw mut is_managed, &raw mut device].map(<*mut u32>::cast);
        let values = [(&raw mut context).cast(), numbers[0], numbers[1], numbers[2]];
        // SAFETY: each value has its attribute's size, and the address is only looked up.
        let status = unsafe {
            (self.get_attributes)(4, ATTRIBUTES.as_ptr(), values.as_ptr(), address as u64)
        };
        (status == 0 && kind == ON_DEVICE && is_managed == 0).then_some(Owner { device, context })
    }

    /// Runs `work` in the owner's context, and then makes the thread's own current again.
    pub fn within<T>(&self, owner: Owner, work: impl FnOnce(&Context) -> T) -> Result<T> {
        let (library, mut context) = (&self.driver.0, owner.context);
        // SAFETY: the signatures are cuda.h's, and the handle is the driver's own.
        unsafe {
            if context.is_null() {
                call!(library, &["cuDevicePrimaryCtxRetain"], &mut context => *mut Handle, owner.device => c_uint)?;
            }
            call!(library, &["cuCtxPushCurrent_v2"], context => Handle)?;
            let result = work(&Context(library));
            call!(library, &["cuCtxPopCurrent_v2"], &mut context => *mut Handle).map(|()| result)
        }
    }
}
