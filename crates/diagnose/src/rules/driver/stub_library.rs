use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::StubLibrary,
    title: "A link-time stub is loaded in place of the driver",
    detects: "CUDA error 34, the warning that NVML's stub prints, or a loader that picks libcuda or NVML from a stubs folder.",
    matters: "The toolkit's stubs exist so that programs can be linked on a machine with no driver. A program that loads one sees no GPU.",
    example: Pasted("CUDA error: CUDA driver is a stub library"),
    fix: "Take the toolkit's stubs folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d, and remove any libcuda.so.1 link to a stub. At build time, name that folder in LIBRARY_PATH instead.",
    sources: &[sources::STUB_CASE],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let error = evidence.error(&["cudaErrorStubLibrary"]).map(|error| &error.quote);
    let reported =
        error.or(evidence.message(MessageKind::StubLoaded).map(|message| &message.quote));
    let stubs = || evidence.libraries.iter().filter(|library| library.stub);
    let on_path = evidence.variable("LD_LIBRARY_PATH").filter(|path| {
        path.value.split(':').any(|folder| folder.trim_end_matches('/').ends_with("/stubs"))
    });

    let draft = if let Some(stub) = stubs().next() {
        let (name, path) = (&stub.name, stub.path.as_deref().unwrap_or_default());
        let draft = if reported.is_some() || !name.ends_with(".so") {
            let summary = format!(
                "{name} resolves to the stub {path}, not to the real library, so programs see no GPU"
            );
            Draft::new(Error, Certain, summary)
        } else {
            let summary = format!(
                "programs that ask for {name} get the stub {path}; those that ask for {name}.1 do not"
            );
            Draft::new(Warning, Likely, summary)
        };
        draft.subjects(stubs().map(|stub| &stub.name)).quotes(stubs())
    } else if reported.is_some() {
        // A copy of the stub can have any name and be in any folder.
        let libcuda = evidence.libraries.iter().find(|library| library.name == "libcuda.so.1");
        let libcuda = libcuda.filter(|_| error.is_some());
        let path = libcuda.and_then(|library| library.path.as_deref());
        let summary = format!(
            "{} is one of the toolkit's stubs, not the driver's own, so the program sees no GPU",
            path.unwrap_or("the library that was loaded")
        );
        Draft::new(Error, Certain, summary).quotes(libcuda)
    } else if on_path.is_none() || evidence.is_live() {
        // On a live machine, the loader would have shown a stub that it picks.
        return None;
    } else if let Some(error) = evidence.error(&[
        "cudaErrorInitializationError",
        "cudaErrorInsufficientDriver",
        "cudaErrorNoDevice",
    ]) {
        let summary = "CUDA did not start, and a stubs folder is on LD_LIBRARY_PATH";
        Draft::new(Error, Likely, summary).quote(error)
    } else {
        let summary = "a stubs folder is on LD_LIBRARY_PATH, where a program could load it in place of the driver";
        Draft::new(Note, Possible, summary)
    };
    Some(draft.quotes(reported).quotes(on_path))
}
