//! "Out of memory" that is the GPU's, and that is not.

use super::explain;

const PYTORCH: &str = "RuntimeError: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling NumCudaDevices() that might have already set an error? Error 2: out of memory";

#[test]
fn a_driver_that_cannot_start_is_not_a_full_gpu() {
    for log in [
        PYTORCH,
        &PYTORCH.replace(" that ", "\nthat ").replace(" an ", " an\n"),
        &format!("{PYTORCH}\ntorch.AcceleratorError: CUDA error: out of memory"),
        &format!("{PYTORCH}\nIs CUDA available: False\nGPU 0: NVIDIA A10"),
        "E cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "Call to cuInit results in CUDA_ERROR_OUT_OF_MEMORY (2)",
        "cudaGetDeviceCount returned 2\n-> out of memory\nResult = FAIL",
        "CUDA error at a.cu:9 code=2(cudaErrorMemoryAllocation) \"cudaGetDeviceCount(&n)\"",
        "ggml_cuda_init: failed to initialize CUDA: out of memory",
        "[AVHWDeviceContext @ 0x55d] cu->cuInit(0) failed -> CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "cuDeviceGetCount returned CUDA_ERROR_OUT_OF_MEMORY",
        "  File \"runtime.pyx\", line 3, in runtime.getDeviceCount\n  File \"runtime.pyx\", line 1, in runtime.check_status\nCUDARuntimeError: cudaErrorMemoryAllocation: out of memory",
        &format!(
            "CUDA failure 2: out of memory ; file={}a.cc ; expr=cudaGetDeviceCount(&n);",
            "/dir".repeat(40)
        ),
        "cuda driver library init failure: 2\nno compatible GPUs were discovered",
        &format!("CUDA_VISIBLE_DEVICES=1\n{PYTORCH}\nRuntimeError: No CUDA GPUs are available"),
        "failed call to cuInit: CUDA_ERROR_OUT_OF_MEMORY\nNo GPU/TPU found, falling back to CPU",
    ] {
        let found = explain(log);
        assert_eq!(found.alarms(), ["library-init-failed"], "{log}");
        assert!(found.says("library-init-failed", "fix", "ulimit -v"), "{log}");
    }
    let found = explain(format!("Linux 5.15.90.1-microsoft-standard-WSL2\n{PYTORCH}"));
    assert!(found.says("library-init-failed", "fix", "CUDA_VISIBLE_DEVICES. See that"));
}

#[test]
fn a_context_or_an_allocation_that_fails_is_a_full_gpu() {
    for log in [
        "cuInit: ok\ncuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY",
        "cuInit ok, cuCtxCreate: CUDA_ERROR_OUT_OF_MEMORY",
        "failed call to cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY",
        "cudaSetDevice(0): cudaErrorMemoryAllocation",
        "cudaGetDeviceCount: 1 device; cudaStreamCreate failed: cudaErrorMemoryAllocation",
        "Error: Failed to initialize CUDA: DriverError(CUDA_ERROR_OUT_OF_MEMORY)",
        "cudaMalloc failed: out of memory\nggml_cuda_init: failed to initialize CUDA: out of memory",
        "ERROR: Out of GPU memory trying to allocate 11.921 GiB",
    ] {
        assert_eq!(explain(log).alarms(), ["out-of-memory"], "{log}");
    }
}

fn refusal(request: &str, free: &str) -> String {
    format!(
        "CUDA out of memory. Tried to allocate {request} GiB. GPU 0 has a total capacity of 80.00 GiB of which {free} GiB is free. Including non-PyTorch memory, this process has 48.00 GiB memory in use. "
    )
}

#[test]
fn pytorchs_numbers_can_show_that_the_gpu_had_room() {
    let old = "CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 12.00 GiB total capacity; 9.00 MiB already allocated; 9.50 GiB free;";
    for (log, words) in [
        (refusal("4.00", "30.00"), "another limit"),
        (refusal("4.00", "30.00").replace("48.00", "9.00"), "another limit"),
        (format!("{old} 4.00 MiB cached)"), "another limit"),
        (
            format!("{old} 24.00 MiB allowed; 20.00 MiB reserved in total by PyTorch)"),
            "itself only 24 MiB",
        ),
        (
            refusal("4.00", "30.00") + "50.00 GiB allowed; Of the allocated memory",
            "itself only 50 GiB",
        ),
        (refusal("4.00", "4.50").replace("48.00", "75.00"), "GPU memory ran out"),
        (refusal("4.00", "9000.00"), "no room for another 4 GiB"),
        (refusal("4.00", "30.00") + &refusal("40.00", "30.00"), "GPU memory ran out"),
        (
            format!(
                "CUDA out of memory. Tried to allocate 2.00 MiB. GPU\n{}",
                refusal("40.00", "30.00")
            ),
            "asked for 40 GiB with 30 GiB",
        ),
    ] {
        let found = explain(&log);
        assert_eq!(found.alarms(), ["out-of-memory"], "{log}");
        assert!(found.says("out-of-memory", "summary", words), "{log}");
    }
}
