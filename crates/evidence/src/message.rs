use std::collections::BTreeMap;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::Quote;

/// A known log message, with the values that it carried.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Message {
    pub kind: MessageKind,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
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

/// What a message says, whoever worded it. It is an observation: several are harmless alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum MessageKind {
    // The setting.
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
    Unknown,
}

impl FromStr for MessageKind {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let parsed: Result<Self, serde::de::value::Error> =
            Self::deserialize(name.into_deserializer());
        parsed.ok().filter(|sign| *sign != Self::Unknown).ok_or(())
    }
}
