//! The log messages that gpuwhy recognises. To add one, see `crates/logs/data/messages.tsv`.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::Quote;
use crate::json::{apply, json_enum, sparse_json_struct};

/// A known log message, with the values that it carried.
#[apply(sparse_json_struct!)]
pub struct Message {
    pub kind: MessageKind,
    /// The values that were read from the message, by name.
    pub fields: BTreeMap<String, String>,
    /// The same log shows a successful start after it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub outdated: bool,
    pub quote: Quote,
}

impl Message {
    pub fn new(kind: MessageKind, quote: Quote) -> Self {
        Self { kind, fields: BTreeMap::new(), outdated: false, quote }
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.fields.get(field).map(String::as_str)
    }

    pub fn value<T: FromStr>(&self, field: &str) -> Option<T> {
        self.text(field)?.parse().ok()
    }
}

/// What a message means, whichever program printed it. Many are not faults by themselves.
#[apply(json_enum!)]
#[derive(Default, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum MessageKind {
    // Where the job runs, and failures that are harmless.
    Container,
    VirtualMachine,
    Windows,
    Wsl,
    ArmProcessor,
    Suspended,
    ProbesLibraries,
    OptionalPartFailed,

    // Architectures.
    BuiltArchs,
    BuiltRange,
    JitAnnounced,
    BuiltTooEarly,
    GpuBelowMinimum,
    NoDeviceCode,
    PtxVersionRefused,
    ArchRefused,
    ArchOption,
    CompilerFallback,

    // The driver.
    DriverBelowRequired,
    VideoApiTooOld,
    EncoderRefused,
    ForwardCompatActive,
    ModuleMismatch,
    ModuleLoaded,
    DriverUnreachable,
    DevicesAbsent,
    NoDriverFound,
    SmiNotFound,
    ModuleRefused,
    ModuleAbsent,
    OtherDriverBound,
    GpuUnsupportedByDriver,
    AdapterFailed,
    NeedsOpenModules,
    AddressesUnassigned,
    PowerCableMissing,
    NoMigDevices,
    HostLacksDriverLibrary,
    DeviceHandleFailed,
    ContainerWithoutDriver,
    ContainerRuntimeMissing,
    NoGpuFound,
    CudaAvailable,
    CudaStarted,
    CudaUnavailable,
    CudaVersionAbsent,
    FabricVersionMismatch,
    FabricServiceFailed,
    FabricNotNeeded,
    DriverStartLackedMemory,
    UvmFailed,
    UvmRegionFailed,
    PageAllocationFailure,

    // Libraries.
    LibraryLoaded,
    StubLoaded,
    LibraryVersionClash,
    CompilerClash,
    UndefinedSymbol,
    SeveralInstalls,
    ComponentMissing,
    HandleFailed,
    ForkedAfterInit,
    FreeMemory,
    NcclSharedMemoryLimit,

    // Between GPUs.
    IommuTranslating,
    IommuPassthrough,
    IommuActive,
    PeerDataWrong,
    PeerTestWaived,
    NcclUsesSockets,
    NcclSocketInterface,
    NcclSocketChannel,
    NcclUsesRdma,
    NcclNodes,
    NcclHost,
    NcclRank,
    RdmaAbsent,
    RdmaFailed,
    RdmaCompletionError,
    ShmExhausted,
    ShmSize,

    // Hardware.
    ReadingsFailed,
    Lockup,
    LinkLimited,
    BurnTestFaulty,

    // A job.
    OutOfMemory,
    OutOfSomeMemory,
    KvCacheTooSmall,
    AllocationRetried,
    KernelAssertion,
    MemoryAccount,
    RequestRefused,
    MemoryCapped,
    DuplicateGpu,
    RunsOnCpu,
    LayersOffloaded,
    BuiltWithoutCuda,
    WeightsLoaded,
    ModelCompiled,
    GraphsCaptured,
    EngineStarted,
    CompileCacheUsed,
    CompileCacheHit,

    // BLAS.
    BlasLibrary,
    BlasAbsent,
    NvblasConfigUnreadable,
    NvblasNoCpuLibrary,
    NvblasBadLine,
    NvblasNoGpu,
    NvblasCallFailed,

    #[default]
    #[serde(other)]
    #[strum(disabled)]
    Unknown,
}
