//! The functions of CUPTI that are alike from CUDA 11 to 13. cuptiFinalize is not among them: it
//! crashes jobs with CUDA graphs before 12.6.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use gpuwhy_profile_protocol::{self as protocol, Time};

pub(crate) type Status = u32;
pub(crate) type Pointer = *mut c_void;
pub(crate) type Callback = unsafe extern "C" fn(Pointer, u32, u32, *const u8);
pub(crate) type Requested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub(crate) type Completed = unsafe extern "C" fn(Pointer, u32, *mut u8, usize, usize);

pub(crate) const OTHER_SUBSCRIBER: Status = 39;
/// The values of CUpti_CallbackDomain.
pub(crate) const DRIVER_API: u32 = 1;
pub(crate) const RESOURCE: u32 = 3;

/// A loaded library, which is never unloaded.
#[derive(Clone, Copy)]
pub(crate) struct Library(usize);

impl Library {
    /// The program and the libraries that it shares its symbols with: RTLD_DEFAULT.
    pub(crate) const PROGRAM: Self = Self(0);

    pub(crate) fn open(file: &str) -> Option<Self> {
        Self::open_with(file, 0)
    }

    pub(crate) fn is_loaded(soname: &str) -> bool {
        Self::open_with(soname, libc::RTLD_NOLOAD).is_some()
    }

    fn open_with(file: &str, flags: i32) -> Option<Self> {
        let file = CString::new(file).ok()?;
        // SAFETY: the name is a C string, and the libraries are NVIDIA's, made to be loaded so.
        let handle =
            unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL | flags) };
        (!handle.is_null()).then(|| Self(handle.expose_provenance()))
    }

    pub(crate) fn address(self, name: &CStr) -> Option<Pointer> {
        // SAFETY: the handle is open, and the name is a C string.
        let found = unsafe { libc::dlsym(self.0 as Pointer, name.as_ptr()) };
        (!found.is_null()).then_some(found)
    }

    /// # Safety
    /// `F` must be a pointer to a function of the symbol's C signature.
    pub(crate) unsafe fn function<F: Copy>(self, name: &CStr) -> Option<F> {
        // SAFETY: the caller vouches for the type.
        self.address(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// The addresses are taken once, since `handover` later redirects some of these symbols.
pub(crate) struct Cupti {
    subscribe: unsafe extern "C" fn(*mut usize, Callback, Pointer) -> Status,
    unsubscribe: unsafe extern "C" fn(usize) -> Status,
    enable_callback: unsafe extern "C" fn(u32, usize, u32, u32) -> Status,
    callback_name: unsafe extern "C" fn(u32, u32, *mut *const c_char) -> Status,
    register_buffers: unsafe extern "C" fn(Requested, Completed) -> Status,
    enable: unsafe extern "C" fn(u32) -> Status,
    disable: unsafe extern "C" fn(u32) -> Status,
    flush: unsafe extern "C" fn(u32) -> Status,
    next_record: unsafe extern "C" fn(*const u8, usize, *mut *const u8) -> Status,
    dropped: unsafe extern "C" fn(Pointer, u32, *mut usize) -> Status,
    timestamp: unsafe extern "C" fn(*mut u64) -> Status,
    device_of: unsafe extern "C" fn(Pointer, *mut u32) -> Status,
}

pub(crate) struct Subscription {
    handle: usize,
    has_ended: AtomicBool,
}

fn check(status: Status) -> Result<(), Status> {
    if status == 0 { Ok(()) } else { Err(status) }
}

impl Cupti {
    pub(crate) fn of(library: Library) -> Option<Self> {
        // SAFETY: each field has the signature that cupti.h gives its function.
        unsafe {
            Some(Self {
                subscribe: library.function(c"cuptiSubscribe")?,
                unsubscribe: library.function(c"cuptiUnsubscribe")?,
                enable_callback: library.function(c"cuptiEnableCallback")?,
                callback_name: library.function(c"cuptiGetCallbackName")?,
                register_buffers: library.function(c"cuptiActivityRegisterCallbacks")?,
                enable: library.function(c"cuptiActivityEnable")?,
                disable: library.function(c"cuptiActivityDisable")?,
                flush: library.function(c"cuptiActivityFlushAll")?,
                next_record: library.function(c"cuptiActivityGetNextRecord")?,
                dropped: library.function(c"cuptiActivityGetNumDroppedRecords")?,
                timestamp: library.function(c"cuptiGetTimestamp")?,
                device_of: library.function(c"cuptiGetDeviceId")?,
            })
        }
    }

    pub(crate) fn subscribe(&self, callback: Callback) -> Result<Subscription, Status> {
        let mut handle = 0;
        // SAFETY: it writes one handle, and the callback lives as long as the process.
        check(unsafe { (self.subscribe)(&mut handle, callback, null_mut()) })?;
        Ok(Subscription { handle, has_ended: AtomicBool::new(false) })
    }

    pub(crate) fn unsubscribe(&self, subscription: &Subscription) {
        subscription.has_ended.store(true, SeqCst);
        // SAFETY: the handle is CUPTI's, and is not used again.
        unsafe { (self.unsubscribe)(subscription.handle) };
    }

    /// A release that is older than the callback refuses it, which is fine.
    pub(crate) fn switch_callback(
        &self,
        subscription: &Subscription,
        domain: u32,
        id: u32,
        on: bool,
    ) {
        if !subscription.has_ended.load(SeqCst) {
            // SAFETY: the handle is CUPTI's, and it checks the numbers.
            unsafe { (self.enable_callback)(on.into(), subscription.handle, domain, id) };
        }
    }

    pub(crate) fn function_name(&self, id: u32) -> Option<&'static [u8]> {
        let mut name = std::ptr::null();
        // SAFETY: it writes the address of a constant string, in a library that is never unloaded.
        unsafe {
            check((self.callback_name)(DRIVER_API, id, &mut name)).ok()?;
            (!name.is_null()).then(|| CStr::from_ptr(name).to_bytes())
        }
    }

    pub(crate) fn register_buffers(
        &self,
        request: Requested,
        complete: Completed,
    ) -> Result<(), Status> {
        // SAFETY: both live as long as the process.
        check(unsafe { (self.register_buffers)(request, complete) })
    }

    pub(crate) fn switch(&self, kind: u32, on: bool) -> Result<(), Status> {
        // SAFETY: both take one enum, and check it.
        check(unsafe { (if on { self.enable } else { self.disable })(kind) })
    }

    /// Only a forced flush delivers buffers in which some work has not ended.
    pub(crate) fn flush(&self, forced: bool) {
        // SAFETY: it takes flags.
        unsafe { (self.flush)(forced.into()) };
    }

    /// Each record of a completed buffer, with all that follows it.
    pub(crate) fn records<'a>(&'a self, buffer: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let mut record = std::ptr::null();
        std::iter::from_fn(move || {
            // SAFETY: the buffer is readable, and `record` is null or CUPTI's own last answer.
            check(unsafe { (self.next_record)(buffer.as_ptr(), buffer.len(), &mut record) })
                .ok()?;
            buffer.get(record.addr().checked_sub(buffer.as_ptr().addr())?..)
        })
    }

    /// How many records CUPTI has had no buffer for since the last call.
    pub(crate) fn take_dropped(&self) -> u64 {
        let mut count = 0;
        // SAFETY: a null context means the global queue, and it writes one size.
        unsafe { (self.dropped)(null_mut(), 0, &mut count) };
        count as u64
    }

    /// What to add, wrapping, to CUPTI's timestamps to get ours.
    pub(crate) fn clock_offset(&self) -> Option<Time> {
        let mut theirs = 0;
        // SAFETY: it writes one 64-bit number.
        check(unsafe { (self.timestamp)(&mut theirs) }).ok()?;
        Some(protocol::now().wrapping_sub(theirs))
    }

    /// # Safety
    /// The context must be alive.
    pub(crate) unsafe fn device_of(&self, context: Pointer) -> Option<u32> {
        let mut device = 0;
        // SAFETY: the caller vouches for the context, and it writes one 32-bit number.
        check(unsafe { (self.device_of)(context, &mut device) }).ok().map(|()| device)
    }
}
